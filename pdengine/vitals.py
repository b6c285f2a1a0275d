"""A page of memory that an engine writes and its front reads, even when the engine is frozen or dead."""

import mmap
import os
import time
from array import array

# It holds the time by which the engine will next make progress, then a count of sequence ids, then those ids.
_SIZE_BYTES = 1 << 17


class Vitals:
    def __init__(self, fd: int | None = None) -> None:
        if fd is None:
            fd = os.memfd_create("pdserve-vitals")
            os.ftruncate(fd, _SIZE_BYTES)
        self.fd = fd
        self._memory = mmap.mmap(fd, _SIZE_BYTES)
        # Indexing these stores a word at a time, so a reader never sees half of a value.
        self._due = memoryview(self._memory)[:8].cast("d")
        self._words = memoryview(self._memory)[8:].cast("q")

    def expect_progress_within(self, duration_s: float) -> None:
        self._due[0] = time.monotonic() + duration_s

    def overdue_s(self) -> float:
        return max(0.0, time.monotonic() - self._due[0])

    def set_in_flight(self, sequence_ids: list[int]) -> None:
        self._words[: len(sequence_ids) + 1] = memoryview(array("q", [len(sequence_ids), *sequence_ids]))

    def in_flight(self) -> set[int]:
        """The sequences in the steps that were running; to be read once the engine has ended."""
        return set(self._words[1 : self._words[0] + 1])
