"""Collectives among a node's ranks over shared memory. A rank that waits sleeps in the kernel and does not spin."""

import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.distributed.rank_info import RankInfo

Floats = NDArray[np.float32]

# Each rank has a slot of this size, which stays in the CPU's cache. A larger array is exchanged in chunks.
_SLOT_BYTES = 1 << 20
_NUM_BUFFERS = 2


class HostGroup:
    """Every rank must make the same calls in the same order, one at a time."""

    def __init__(self, rank_info: RankInfo) -> None:
        self.rank = rank_info.rank
        self.size = rank_info.size
        self._rank_info = rank_info
        self._buffer_index = 0
        if rank_info.buffers_fd is not None:
            os.ftruncate(rank_info.buffers_fd, _NUM_BUFFERS * self.size * _SLOT_BYTES)
            memory = np.frombuffer(mmap.mmap(rank_info.buffers_fd, 0), np.uint8)
            self._buffers = memory.reshape(_NUM_BUFFERS, self.size, _SLOT_BYTES)

    @property
    def rendezvous_path(self) -> str:
        """The path of a file that all ranks share, and that is empty at first."""
        return f"/proc/self/fd/{self._rank_info.rendezvous_fd}"

    def all_reduce(self, x: Floats) -> Floats:
        """Sums `x` over the ranks. They all add in the same order, so they all get the same bits."""
        total = np.empty(x.size, x.dtype)
        for chunk, rank_values in self._exchange_in_chunks(x):
            rank_values.sum(axis=0, out=total[chunk])
        return total.reshape(x.shape)

    def all_gather(self, x: Floats) -> Floats:
        """Concatenates each rank's [row, width] into [row, size * width]."""
        gathered = np.empty((self.size, x.size), x.dtype)
        for chunk, rank_values in self._exchange_in_chunks(x):
            gathered[:, chunk] = rank_values
        return np.concatenate(gathered.reshape(self.size, *x.shape), axis=1)

    def all_reduce_min(self, number: int) -> int:
        """Returns the minimum of `number` over the ranks."""
        if self.size == 1:
            return number
        return int(self._exchange(np.array([number], np.int64)).min())

    def _exchange_in_chunks(self, x: Floats) -> Iterator[tuple[slice, Floats]]:
        values = x.reshape(-1)
        chunk_size = _SLOT_BYTES // x.itemsize
        for start in range(0, len(values), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield chunk, self._exchange(values[chunk])

    def _exchange(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns every rank's values as [rank, value], in a view that is valid until the next call."""
        # Exchanges alternate between the two buffers and their eventfds. No rank can be two exchanges ahead of another,
        # so a single barrier in each exchange is enough.
        self._buffer_index = 1 - self._buffer_index
        slots = self._buffers[self._buffer_index, :, : values.nbytes].view(values.dtype)
        eventfds = self._rank_info.eventfds[self._buffer_index]
        slots[self.rank] = values
        for rank, eventfd in enumerate(eventfds):
            if rank != self.rank:
                os.eventfd_write(eventfd, 1)
        num_missing = self.size - 1
        while num_missing:
            num_missing -= os.eventfd_read(eventfds[self.rank])
        return slots


ALONE = HostGroup(RankInfo())
