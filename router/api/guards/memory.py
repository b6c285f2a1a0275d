"""Bounds the memory that all requests of one process hold: their bodies, prompts and unsent answers."""

from collections import Counter

from pdserve.router.api.errors import ApiError

# What the parts of a request take, from above. A Python integer in a list has 40 bytes.
BYTES_PER_VALUE = 40
BYTES_PER_REQUEST = 24_000  # its connection and its tasks
BYTES_PER_CHOICE = 12_000
BYTES_PER_UNREAD_SCORE = 80
BYTES_PER_KEPT_SCORE = 16

# A key may hold this many times what it leaves free. One alone gets three quarters, and the next three quarters of
# the rest, so that no key can shut out another.
_HELD_PER_FREE = 3


class RequestMemory:
    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._free_bytes = size_bytes
        self._held_bytes: Counter[int] = Counter()  # by tenant

    def take(self, tenant: int, size_bytes: int, *, is_running: bool) -> None:
        """A running request is held to what its key could have alone, so that others' arrivals do not end it."""
        held_bytes = self._held_bytes[tenant] + size_bytes
        left_bytes = self._size_bytes - held_bytes if is_running else self._free_bytes - size_bytes
        if held_bytes > _HELD_PER_FREE * left_bytes or size_bytes > self._free_bytes:
            message = (
                f"the requests in flight fill this caller's share of the router's {self._size_bytes // 2**20} MiB "
                "for them (--request-memory-mib); send fewer or smaller ones at a time"
            )
            raise ApiError(429, message, code="overloaded", headers={"Retry-After": "1"})
        self._held_bytes[tenant] += size_bytes
        self._free_bytes -= size_bytes

    def give_back(self, tenant: int, size_bytes: int) -> None:
        self._held_bytes[tenant] -= size_bytes
        self._free_bytes += size_bytes


class Lease:
    """What one request holds. It only grows, until the request ends."""

    def __init__(self, memory: RequestMemory, tenant: int) -> None:
        self._memory = memory
        self._tenant = tenant
        self._size_bytes = 0

    def take(self, size_bytes: int, *, is_running: bool = False) -> None:
        """Raises a 429 if there is no room."""
        self._memory.take(self._tenant, size_bytes, is_running=is_running)
        self._size_bytes += size_bytes

    def release(self) -> None:
        self._memory.give_back(self._tenant, self._size_bytes)
        self._size_bytes = 0
