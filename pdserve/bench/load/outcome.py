"""The record of one request, from which every figure is computed."""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(slots=True)
class Outcome:
    """Times are seconds since the start of the run."""

    sent_s: float | None = None  # None if the request was too long to send
    late_s: float = 0.0  # delay of the generator's own making; waiting for a concurrency slot is not counted
    chunks_s: list[float] = field(default_factory=list)  # arrival of each chunk that carried tokens
    ended_s: float = 0.0  # arrival of finish_reason, or the moment of failure
    max_tokens: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    has_usage: bool = False
    error: str | None = None
    due_s: float = 0.0

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunks_s)]
