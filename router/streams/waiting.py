"""Counts the streams that have no token yet, and decides whose request is one too many."""

from pdserve.router.streams.stream import Stream


class WaitingStreams:
    def __init__(self) -> None:
        # The nodes' own count includes what other routers have sent, but comes a moment late.
        self.reported_by_nodes = 0
        self._by_tenant: dict[int, set[Stream]] = {}
        self._count = 0

    @property
    def in_cluster(self) -> int:
        return max(self._count, self.reported_by_nodes)

    def has_room(self, tenant: int, count: int, limit: int) -> bool:
        """Past the limit, a key with little waiting is still let in, or one key's flood would shut out all others."""
        if not self.in_cluster or self.in_cluster + count <= limit:
            return True
        tenant_waiting = len(self._by_tenant.get(tenant, ()))
        if not tenant or tenant_waiting == self.in_cluster:
            return False
        # The tenant gets half of an even share, since the flood may have come through other routers, whose keys are
        # unknown here.
        num_tenants = len(self._by_tenant) if tenant_waiting else len(self._by_tenant) + 1
        return tenant_waiting + count <= max(1, limit // (2 * num_tenants))

    def add(self, stream: Stream) -> None:
        self._by_tenant.setdefault(stream.tenant, set()).add(stream)
        self._count += 1

    def discard(self, stream: Stream) -> None:
        streams = self._by_tenant.get(stream.tenant)
        if not streams or stream not in streams:
            return
        streams.remove(stream)
        self._count -= 1
        if not streams:
            del self._by_tenant[stream.tenant]
