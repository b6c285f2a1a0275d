"""Limits the memory that the requests of one process hold together: their bodies, prompts and unsent answers."""

from collections import Counter

from pdserve.router.api.errors import ApiError

# Upper estimates of what the parts of a request take.
BYTES_PER_VALUE = 40  # A Python integer in a list.
BYTES_PER_REQUEST = 24_000  # The request's connection and its tasks.
BYTES_PER_CHOICE = 12_000
BYTES_PER_UNREAD_LOGPROB = 80
BYTES_PER_KEPT_LOGPROB = 16

# A tenant may hold this many times the memory that it leaves free. So one tenant alone gets three quarters, the next
# gets three quarters of the rest, and no tenant can shut out another.
_HELD_PER_FREE = 3


class RequestMemory:
    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._free_bytes = size_bytes
        self._held_bytes: Counter[int] = Counter()  # By tenant. Only tenants that hold memory have an entry.

    def reserve(self, tenant: int, size_bytes: int, *, is_running: bool) -> None:
        """Raises a 429 if the tenant's share has no room.

        A request that `is_running` may use the share that its tenant would have alone. So the arrival of other tenants
        does not end it.
        """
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

    def release(self, tenant: int, size_bytes: int) -> None:
        self._held_bytes[tenant] -= size_bytes
        if not self._held_bytes[tenant]:
            del self._held_bytes[tenant]
        self._free_bytes += size_bytes


class MemoryReservation:
    """The memory that one request holds. It only grows, until the request ends."""

    def __init__(self, memory: RequestMemory, tenant: int) -> None:
        self._memory = memory
        self._tenant = tenant
        self._size_bytes = 0

    def reserve(self, size_bytes: int, *, is_running: bool = False) -> None:
        """Raises a 429 if there is no room."""
        self._memory.reserve(self._tenant, size_bytes, is_running=is_running)
        self._size_bytes += size_bytes

    def release(self) -> None:
        self._memory.release(self._tenant, self._size_bytes)
        self._size_bytes = 0
