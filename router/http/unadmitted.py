"""Bounds the memory of the connections that have no admitted request, and so count against no key."""

from typing import Protocol

MAX_UNADMITTED_BYTES = 2**26


class Connection(Protocol):
    def abort(self) -> None: ...


class Unadmitted:
    def __init__(self) -> None:
        # The bytes that each holds, the longest silent first.
        self._strangers: dict[Connection, int] = {}
        self._known: dict[Connection, int] = {}  # those that have shown a key before
        self._size_bytes = 0

    def count(self, connection: Connection, size_bytes: int, *, has_shown_key: bool = False) -> None:
        """Makes room by dropping others, since refusing the newest would let a stranger lock out every client."""
        self.forget(connection)
        self._size_bytes += size_bytes
        while self._size_bytes > MAX_UNADMITTED_BYTES and (others := self._next_to_go()):
            oldest = next(iter(others))
            self.forget(oldest)
            oldest.abort()
        (self._known if has_shown_key else self._strangers)[connection] = size_bytes

    def forget(self, connection: Connection) -> None:
        self._size_bytes -= self._strangers.pop(connection, 0) + self._known.pop(connection, 0)

    def _next_to_go(self) -> dict[Connection, int]:
        """Strangers go first, but keep some room, because every client begins as one."""
        return self._known if len(self._strangers) < len(self._known) // 8 else self._strangers or self._known
