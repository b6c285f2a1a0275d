"""A rank's place among the others: its number, and the descriptors that join them, which the front makes.

They are inherited and have no names, so no other process can reach them, and nothing is left when the ranks end.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

import msgspec

from pdserve.common.runtime.memfd import make_memfd


class RankInfo(msgspec.Struct, frozen=True):
    rank: int = 0
    size: int = 1
    lines: tuple[int, ...] = ()  # sockets: the leader's to each follower, or a follower's to the leader
    bells: tuple[int, ...] = ()  # [rank, turn], eventfds
    memory: tuple[int, ...] = ()  # empty memfds: for `HostGroup`, and for a GPU library's rendezvous
    rdma_device: str | None = None

    @property
    def fds(self) -> tuple[int, ...]:
        return (*self.lines, *self.bells, *self.memory)


@contextlib.contextmanager
def make_seats(size: int) -> Iterator[list[RankInfo]]:
    """The descriptors close on leaving, by when the ranks must have been started."""
    if size == 1:
        yield [RankInfo()]
        return
    pairs = [[end.detach() for end in socket.socketpair()] for _ in range(1, size)]
    bells = tuple(os.eventfd(0) for _ in range(2 * size))
    memory = (make_memfd("pdserve-ranks"), make_memfd("pdserve-rendezvous"))
    lines = [tuple(near for near, _ in pairs), *((far,) for _, far in pairs)]
    seats = [RankInfo(rank, size, lines[rank], bells, memory) for rank in range(size)]
    try:
        yield seats
    finally:
        for fd in {fd for seat in seats for fd in seat.fds}:
            os.close(fd)
