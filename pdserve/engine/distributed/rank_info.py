"""What a rank needs to know about the others. The node's process creates it for each rank.

The ranks inherit its descriptors. Those have no names, so no other process can open them, and nothing is left behind
when the ranks end.
"""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from pdserve.common.runtime.memfd import make_memfd
from pdserve.engine.peer_socket import Endpoint, make_endpoints


class RankInfo(msgspec.Struct, frozen=True):
    rank: int = 0
    size: int = 1
    # The leader has an endpoint for each follower, and a follower has one for the leader.
    endpoints: tuple[Endpoint, ...] = ()
    # `HostGroup` has two buffers. For each of them, every rank has an eventfd that it sleeps on.
    eventfds: tuple[tuple[int, ...], ...] = ()
    # These are empty memfds: the first for `HostGroup`'s buffers, and the second for a GPU library's rendezvous.
    buffers_fd: int | None = None
    rendezvous_fd: int | None = None
    rdma_device: str | None = None

    @property
    def fds(self) -> list[int]:
        """The descriptors that the rank's process must inherit."""
        fds = [endpoint.lifeline_fd for endpoint in self.endpoints]
        fds += [fd for buffer_eventfds in self.eventfds for fd in buffer_eventfds]
        fds += [fd for fd in (self.buffers_fd, self.rendezvous_fd) if fd is not None]
        return fds


@contextlib.contextmanager
def make_rank_infos(size: int) -> Iterator[list[RankInfo]]:
    """The ranks must be started inside the context, because leaving it closes this process's descriptors."""
    if size == 1:
        yield [RankInfo()]
        return
    connections = [make_endpoints() for _ in range(size - 1)]
    leader = RankInfo(
        rank=0,
        size=size,
        endpoints=tuple(leader_end for leader_end, _ in connections),
        eventfds=(_make_eventfds(size), _make_eventfds(size)),
        buffers_fd=make_memfd("pdserve-ranks"),
        rendezvous_fd=make_memfd("pdserve-rendezvous"),
    )
    rank_infos = [leader]
    for rank, (_, follower_end) in enumerate(connections, start=1):
        rank_infos.append(msgspec.structs.replace(leader, rank=rank, endpoints=(follower_end,)))
    try:
        yield rank_infos
    finally:
        for fd in {fd for rank_info in rank_infos for fd in rank_info.fds}:
            os.close(fd)


def _make_eventfds(count: int) -> tuple[int, ...]:
    return tuple(os.eventfd(0) for _ in range(count))
