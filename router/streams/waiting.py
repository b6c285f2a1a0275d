"""Counts the streams that have no token yet, and decides whose request is one too many."""

from pdserve.router.streams.stream import Stream


class Waiting:
    def __init__(self) -> None:
        self.reported = 0  # by the nodes: it includes what other routers have sent, but comes a moment late
        self._by_tenant: dict[int, set[Stream]] = {}
        self._count = 0

    @property
    def in_cluster(self) -> int:
        return max(self._count, self.reported)

    def has_room(self, tenant: int, count: int, limit: int) -> bool:
        """Past the limit, a key with little waiting is still let in, or one key's flood would shut out all others."""
        if not self.in_cluster or self.in_cluster + count <= limit:
            return True
        own = len(self._by_tenant.get(tenant, ()))
        if not tenant or own == self.in_cluster:
            return False
        # Half of an even share, since the flood may have come through other routers, whose keys are unknown here.
        tenants = len(self._by_tenant) + (not own)
        return own + count <= max(1, limit // (2 * tenants))

    def add(self, stream: Stream) -> None:
        self._by_tenant.setdefault(stream.tenant, set()).add(stream)
        self._count += 1

    def discard(self, stream: Stream) -> None:
        if stream in (streams := self._by_tenant.get(stream.tenant, set())):
            streams.remove(stream)
            self._count -= 1
            if not streams:
                del self._by_tenant[stream.tenant]
