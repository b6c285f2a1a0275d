"""Limits the memory that the requests of one process hold together: their bodies, prompts and unsent answers."""

import asyncio
from collections import Counter
from contextlib import suppress
from weakref import WeakValueDictionary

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

_MAX_MEDIA_WAIT_S = 300.0
# The first in a queue lets smaller requests pass after this long. Its client may be gone, which TCP does not tell while
# bytes that the client sent are still held back.
_MAX_BLOCKING_S = 20.0
_BYTES_PER_WAITING_REQUEST = 2**18  # What its connection has buffered.


class RequestMemory:
    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._free_bytes = size_bytes
        self._held_bytes: Counter[int] = Counter()  # By tenant. Only tenants that hold memory have an entry.
        self._media_bytes: Counter[int] = Counter()  # The part of `_held_bytes` that is images and videos.
        self._waiting_bytes: Counter[int] = Counter()  # The part of `_media_bytes` whose requests wait for more.
        self._queues: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()  # By tenant.
        self._changed = asyncio.Event()

    @property
    def max_guess_bytes(self) -> int:
        """The most that a request reserves for files whose size it does not know yet."""
        return self._size_bytes // 8

    def reserve(self, tenant: int, size_bytes: int, *, is_running: bool = False, is_media: bool = False) -> None:
        """Raises a 429 if the tenant's share has no room.

        A request that `is_running` may use the share that its tenant would have alone. So the arrival of other tenants
        does not end it.
        """
        held_bytes = self._held_bytes[tenant] + size_bytes
        left_bytes = self._size_bytes - held_bytes if is_running else self._free_bytes - size_bytes
        if held_bytes > _HELD_PER_FREE * left_bytes or size_bytes > self._free_bytes:
            raise self._no_room()
        self._held_bytes[tenant] += size_bytes
        self._free_bytes -= size_bytes
        if is_media:
            self._media_bytes[tenant] += size_bytes

    async def wait_for_media(self, tenant: int, size_bytes: int, *, own_bytes: int = 0) -> None:
        """Reserves memory for images or videos, once the tenant's earlier ones have made room. Raises a 429.

        An ordinary burst of photos is larger than the memory, so its requests take turns. Media get half of what other
        tenants leave, so the rest of the tenant's share stays free for its text. `own_bytes` are the media that the
        request holds already.
        """

        def has_room() -> bool:
            media_bytes = self._media_bytes[tenant]
            if media_bytes == self._waiting_bytes[tenant]:  # No request would make room.
                return True
            return 2 * (media_bytes + size_bytes) <= self._free_bytes + self._held_bytes[tenant]

        async def wait_for_room() -> None:
            while not has_room():
                await self._changed.wait()

        queue = self._queues.setdefault(tenant, asyncio.Lock())
        if queue.locked() or not has_room():
            self.reserve(tenant, _BYTES_PER_WAITING_REQUEST)
            self._waiting_bytes[tenant] += own_bytes
            self._wake_waiters()
            try:
                async with asyncio.timeout(_MAX_MEDIA_WAIT_S):
                    with suppress(TimeoutError):
                        async with queue, asyncio.timeout(_MAX_BLOCKING_S):
                            await wait_for_room()
                    await wait_for_room()
            except TimeoutError:
                raise self._no_room() from None
            finally:
                self._waiting_bytes[tenant] -= own_bytes
                if not self._waiting_bytes[tenant]:
                    del self._waiting_bytes[tenant]
                self.release(tenant, _BYTES_PER_WAITING_REQUEST)
        self.reserve(tenant, size_bytes, is_media=True)

    def release(self, tenant: int, size_bytes: int, *, media_bytes: int = 0) -> None:
        """`media_bytes` are among `size_bytes`."""
        if media_bytes:
            self._media_bytes[tenant] -= media_bytes
            if not self._media_bytes[tenant]:
                del self._media_bytes[tenant]
        self._held_bytes[tenant] -= size_bytes
        if not self._held_bytes[tenant]:
            del self._held_bytes[tenant]
        self._free_bytes += size_bytes
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _no_room(self) -> ApiError:
        message = (
            f"the requests in flight fill this caller's share of the router's {self._size_bytes // 2**20} MiB "
            "for them (--request-memory-mib); send fewer or smaller ones at a time"
        )
        return ApiError(429, message, code="overloaded", headers={"Retry-After": "1"})


class MemoryReservation:
    """The memory that one request holds. What it has used stays reserved until the request ends."""

    def __init__(self, memory: RequestMemory, tenant: int) -> None:
        self._memory = memory
        self._tenant = tenant
        self._size_bytes = 0
        self._media_bytes = 0  # These are among `_size_bytes`.
        self._unused_bytes = 0  # These are among `_media_bytes`, and were reserved for files that have yet to come.

    @property
    def has_media(self) -> bool:
        return self._media_bytes > 0

    def reserve(self, size_bytes: int, *, is_running: bool = False) -> None:
        """Raises a 429 if there is no room."""
        self._memory.reserve(self._tenant, size_bytes, is_running=is_running)
        self._size_bytes += size_bytes

    async def wait_for_media(self, size_bytes: int, *, is_guess: bool) -> None:
        """Reserves ahead for `reserve_media`. Raises a 429."""
        if is_guess:
            size_bytes = min(size_bytes, int(self._memory.max_guess_bytes))
        await self._memory.wait_for_media(self._tenant, size_bytes, own_bytes=self._media_bytes)
        self._size_bytes += size_bytes
        self._media_bytes += size_bytes
        self._unused_bytes += size_bytes

    def reserve_media(self, size_bytes: int) -> None:
        """Raises a 429 if there is no room."""
        missing_bytes = max(0, size_bytes - self._unused_bytes)
        if missing_bytes:
            self._memory.reserve(self._tenant, missing_bytes, is_media=True)
        self._size_bytes += missing_bytes
        self._media_bytes += missing_bytes
        self._unused_bytes -= size_bytes - missing_bytes

    def release_unused(self) -> None:
        self._memory.release(self._tenant, self._unused_bytes, media_bytes=self._unused_bytes)
        self._size_bytes -= self._unused_bytes
        self._media_bytes -= self._unused_bytes
        self._unused_bytes = 0

    def release(self) -> None:
        self._memory.release(self._tenant, self._size_bytes, media_bytes=self._media_bytes)
        self._size_bytes = 0
        self._media_bytes = 0
        self._unused_bytes = 0
