"""Limits and spaces out a stream's resumes and migrations while they keep failing. Pure."""

from dataclasses import dataclass

MAX_RESUMES_WITHOUT_PROGRESS = 16

_MAX_DOUBLINGS = 16


@dataclass(frozen=True)
class Backoff:
    """Exponential backoff."""

    immediate_tries: int = 2  # One node's failure is the usual cause, and another node can take over at once.
    first_delay_s: float = 0.1
    max_delay_s: float = 2.0

    def delay_s(self, failures: int) -> float:
        """How long to wait after this many failures in a row."""
        if failures <= self.immediate_tries:
            return 0.0
        doublings = min(failures - self.immediate_tries - 1, _MAX_DOUBLINGS)
        return min(self.max_delay_s, self.first_delay_s * 2.0**doublings)


@dataclass(slots=True)
class ResumeCounter:
    """Counts a stream's resumes since its last token."""

    backoff: Backoff
    _resumes: int = 0
    _length_at_last_resume: int = 0

    def admit(self, length: int) -> bool:
        """Counts a resume of a stream that has `length` tokens. Returns False if it is one too many."""
        if length > self._length_at_last_resume:
            self._resumes = 0
        self._length_at_last_resume = length
        if self._resumes == MAX_RESUMES_WITHOUT_PROGRESS:
            return False
        self._resumes += 1
        return True

    def delay_s(self) -> float:
        """How long the resume that was just admitted should wait."""
        return self.backoff.delay_s(self._resumes)


@dataclass(slots=True)
class MigrationBackoff:
    """Keeps a stream whose migrations fail from trying again at every review. Times are by the monotonic clock."""

    backoff: Backoff
    _failures: int = 0
    _next_try_at: float = 0.0

    def allows_try(self, now: float) -> bool:
        return now >= self._next_try_at

    def note_failure(self, now: float) -> None:
        self._failures += 1
        self._next_try_at = now + self.backoff.delay_s(self._failures)

    def note_success(self) -> None:
        self._failures = 0
