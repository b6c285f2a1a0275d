"""A page of memory that an engine writes and its node reads, even when the engine is frozen or dead."""

import mmap
import os
import time
from array import array

from pdserve.common.runtime.memfd import make_memfd

GRACE_S = 3.0  # Any rank may be silent for this long.
IDLE_TICK_S = 0.25  # An idle rank shows that it is alive this often.

# The page holds the time by which each rank will next make progress, then a count of sequence ids, then those ids.
_DUE_BYTES = 8 * 64  # The settings allow up to 64 ranks.
_SIZE_BYTES = 1 << 17


class Vitals:
    def __init__(self, fd: int | None = None, rank: int = 0) -> None:
        if fd is None:
            fd = make_memfd("pdserve-vitals")
            os.ftruncate(fd, _SIZE_BYTES)
        self.fd = fd
        self._rank = rank
        self._memory = mmap.mmap(fd, _SIZE_BYTES)
        # Indexing these stores a word at a time, so a reader never sees half of a value.
        self._due = memoryview(self._memory)[:_DUE_BYTES].cast("d")
        self._words = memoryview(self._memory)[_DUE_BYTES:].cast("q")

    def expect_progress_within(self, duration_s: float) -> None:
        self._due[self._rank] = time.monotonic() + duration_s

    def overdue_s(self) -> float:
        return max(0.0, time.monotonic() - min(filter(None, self._due), default=0.0))

    def silent_followers(self) -> list[int]:
        now = time.monotonic()
        return [rank for rank, due in enumerate(self._due) if rank and 0 < due < now]

    def set_in_flight(self, sequence_ids: list[int]) -> None:
        self._words[: len(sequence_ids) + 1] = memoryview(array("q", [len(sequence_ids), *sequence_ids]))

    def in_flight(self) -> set[int]:
        """Returns the sequences in the steps that were running. Call this only once the engine has ended."""
        return set(self._words[1 : self._words[0] + 1])
