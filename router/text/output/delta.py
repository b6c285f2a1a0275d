"""The next part of one sequence's output, in the form that every protocol builds its answer from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from pdserve.common.sampling import Logprobs

ClientFinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    index: int
    arguments: str  # The next piece of the arguments' JSON text.
    # Only a call's first delta has the id and the name.
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Delta:
    text: str
    token_ids: list[int]
    finish_reason: ClientFinishReason | None
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()  # There is at most one delta for each call.
    # If logprobs were requested, `logprobs` and `offsets` have an entry for each token.
    logprobs: Sequence[Logprobs] = ()
    offsets: Sequence[int] = ()  # The number of characters that the sequence had written before the token.


def join_call_deltas(deltas: Iterable[ToolCallDelta]) -> tuple[ToolCallDelta, ...]:
    """Joins consecutive deltas of the same call into one."""
    joined = []
    for _, group in groupby(deltas, key=lambda delta: delta.index):
        same_call = list(group)
        arguments = "".join(delta.arguments for delta in same_call)
        joined.append(replace(same_call[0], arguments=arguments))
    return tuple(joined)
