"""The record of one request, from which every figure is computed."""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(slots=True)
class Outcome:
    """Times are seconds since the start of the run."""

    sent_s: float | None = None  # None if the request was too long to send.
    late_s: float = 0.0  # How late the load generator sent the request. A wait for --max-concurrency does not count.
    chunks_s: list[float] = field(default_factory=list)  # When each chunk that carried tokens arrived.
    ended_s: float = 0.0  # When the finish_reason arrived, or when the request failed.
    max_tokens: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    has_usage: bool = False
    error: str | None = None
    due_s: float = 0.0  # When the request was scheduled to be sent.

    @property
    def itls_s(self) -> list[float]:
        """The inter-token latencies, measured between consecutive chunks."""
        return [later - earlier for earlier, later in pairwise(self.chunks_s)]
