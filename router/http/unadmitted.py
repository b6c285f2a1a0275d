"""Limits the memory of the connections that have no admitted request, and therefore count against no API key."""

from typing import Protocol

# Every client begins as anonymous, so one anonymous connection is spared for every so many known ones.
_KNOWN_PER_ANONYMOUS = 8


class Connection(Protocol):
    def abort(self) -> None: ...


class UnadmittedConnections:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._total_bytes = 0
        # The bytes that each connection holds. The connection that has been silent longest comes first.
        self._anonymous: dict[Connection, int] = {}
        self._known: dict[Connection, int] = {}  # These have shown a key in an earlier request.

    def count(self, connection: Connection, size_bytes: int, *, has_shown_key: bool = False) -> None:
        """Records what a connection holds now, and makes room by dropping others.

        Refusing the newest connection instead would let someone without a key lock out every client.
        """
        self.forget(connection)
        self._total_bytes += size_bytes
        while self._total_bytes > self._max_bytes and (self._anonymous or self._known):
            victim = self._next_to_drop()
            self.forget(victim)
            victim.abort()
        group = self._known if has_shown_key else self._anonymous
        group[connection] = size_bytes

    def forget(self, connection: Connection) -> None:
        self._total_bytes -= self._anonymous.pop(connection, 0)
        self._total_bytes -= self._known.pop(connection, 0)

    def _next_to_drop(self) -> Connection:
        """Anonymous connections are dropped first, down to their reserved number."""
        num_reserved = len(self._known) // _KNOWN_PER_ANONYMOUS
        if self._anonymous and len(self._anonymous) >= num_reserved:
            return next(iter(self._anonymous))
        return next(iter(self._known))
