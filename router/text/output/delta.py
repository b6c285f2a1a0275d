"""A stretch of one sequence's output, as its client is shown it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from pdserve.common.sampling import Logprobs

Ending = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class CallPiece:
    index: int
    arguments: str  # the next piece of their JSON text
    id: str | None = None  # these two, in a call's first piece only
    name: str | None = None


@dataclass(slots=True)
class Delta:
    text: str
    token_ids: list[int]
    finish_reason: Ending | None
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()  # at most one piece for each call
    # If logprobs were asked for, both have an entry for each token.
    logprobs: Sequence[Logprobs] = ()
    offsets: Sequence[int] = ()  # how many characters the sequence had written before it


def join_calls(pieces: Iterable[CallPiece]) -> tuple[CallPiece, ...]:
    calls = [list(call) for _, call in groupby(pieces, key=lambda piece: piece.index)]
    return tuple(replace(call[0], arguments="".join(piece.arguments for piece in call)) for call in calls)
