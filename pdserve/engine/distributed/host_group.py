"""Collectives among a node's ranks over shared memory. A rank that waits sleeps in the kernel."""

import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.distributed.rank_info import RankInfo

Floats = NDArray[np.float32]

_SLOT_BYTES = 1 << 20  # stays in the CPU's cache; a larger array takes several turns


class HostGroup:
    """Every rank makes the same calls in the same order, one at a time."""

    def __init__(self, seat: RankInfo) -> None:
        self.rank = seat.rank
        self.size = seat.size
        self._seat = seat
        self._turn = 0
        if self.size > 1:
            os.ftruncate(seat.memory[0], 2 * self.size * _SLOT_BYTES)
            self._slots = np.frombuffer(mmap.mmap(seat.memory[0], 0), np.uint8).reshape(2, self.size, _SLOT_BYTES)

    @property
    def rendezvous_path(self) -> str:
        """A file that is the same for all ranks, and at first empty."""
        return f"/proc/self/fd/{self._seat.memory[1]}"

    def all_reduce(self, x: Floats) -> Floats:
        """All ranks add in one order, so all get the same bits."""
        total = np.empty(x.size, x.dtype)
        for span, parts in self._in_turns(x):
            parts.sum(axis=0, out=total[span])
        return total.reshape(x.shape)

    def all_gather(self, x: Floats) -> Floats:
        """[row, width] -> [row, size * width]"""
        gathered = np.empty((self.size, x.size), x.dtype)
        for span, parts in self._in_turns(x):
            gathered[:, span] = parts
        return np.concatenate(gathered.reshape(self.size, *x.shape), axis=1)

    def least(self, number: int) -> int:
        return number if self.size == 1 else int(self._exchange(np.array([number], np.int64)).min())

    def _in_turns(self, x: Floats) -> Iterator[tuple[slice, Floats]]:
        values = x.reshape(-1)
        count = _SLOT_BYTES // x.itemsize
        for start in range(0, len(values), count):
            span = slice(start, start + count)
            yield span, self._exchange(values[span])

    def _exchange(self, values: NDArray[Any]) -> NDArray[Any]:
        """-> [rank, value], good until the next call."""
        # Slots and bells alternate. No rank can be two turns ahead of another, so one wait in each turn is enough.
        self._turn = turn = 1 - self._turn
        slots = self._slots[turn, :, : values.nbytes].view(values.dtype)
        bells = self._seat.bells[turn::2]
        slots[self.rank] = values
        for rank, bell in enumerate(bells):
            if rank != self.rank:
                os.eventfd_write(bell, 1)
        missing = self.size - 1
        while missing:
            missing -= os.eventfd_read(bells[self.rank])
        return slots


ALONE = HostGroup(RankInfo())
