"""Keeps the media of the requests in flight, so that a node can fetch an item's pixels by its hash.

A request holds only its files. Pixels are many times larger, so they stay in a cache of a fixed size, and a file is
decoded again if a node asks for pixels that have left it.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from pdserve.common.media import Pixels
from pdserve.router.media.decoder_pool import decode_in_child
from pdserve.router.media.medium import DecoderError, Medium, Plan, hash_item, hash_medium
from pdserve.router.media.recipes import Recipe
from pdserve.router.text.threads import current_tenant

T = TypeVar("T")

_PIXEL_CACHE_BYTES = 256 << 20
_PLAN_CACHE_BYTES = 8 << 20


class _LruCache(Generic[T]):
    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._free_bytes = max_bytes

    def get(self, key: Hashable) -> T | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def add(self, key: Hashable, value: T, size_bytes: int) -> None:
        if self.get(key) is None:
            self._entries[key] = (value, size_bytes)
            self._free_bytes -= size_bytes
        while self._free_bytes < 0:
            _, (_, evicted_bytes) = self._entries.popitem(last=False)
            self._free_bytes += evicted_bytes


@dataclass
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    num_waiters: int = 0


class _SingleFlight(Generic[T]):
    """Callers with the same key share one run of the work, which is cancelled when all of them have left."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[T]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._flights:
            self._flights[key] = _Flight(asyncio.create_task(work()))
        flight = self._flights[key]
        flight.num_waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.num_waiters -= 1
            if not flight.num_waiters:
                del self._flights[key]
                flight.task.cancel()


@dataclass
class _HeldItem:
    medium: Medium
    item: int
    num_holds: int = 0


class MediaHold:
    """Keeps some media's items available until it is released."""

    def __init__(self, held: dict[bytes, _HeldItem], media: Sequence[Medium]) -> None:
        self._held = held
        self._hashes = []
        for medium in media:
            for item, item_hash in enumerate(medium.item_hashes()):
                entry = held.setdefault(item_hash, _HeldItem(medium, item))
                # Only tenants of one cache scope meet here. A node most likely asks for the newest request.
                entry.medium = medium
                entry.num_holds += 1
                self._hashes.append(item_hash)

    def release(self) -> None:
        while self._hashes:
            item_hash = self._hashes.pop()
            self._held[item_hash].num_holds -= 1
            if not self._held[item_hash].num_holds:
                del self._held[item_hash]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class MediaStore:
    """Only the event loop's thread may use a store."""

    def __init__(self, pixel_cache_bytes: int = _PIXEL_CACHE_BYTES) -> None:
        self.num_decodes = 0
        self._held: dict[bytes, _HeldItem] = {}
        self._pixels = _LruCache[bytes](pixel_cache_bytes)
        self._plans = _LruCache[Plan](_PLAN_CACHE_BYTES)
        self._first_decodes = _SingleFlight[Plan]()
        self._later_decodes = _SingleFlight[list[bytes]]()

    async def add(self, data: bytes, recipe: Recipe, cache_scope: str = "") -> Medium:
        """Decodes a file, unless this tenant has sent it before. Raises `MediaError` or `DecoderError`."""
        medium_hash = await asyncio.to_thread(hash_medium, data, recipe, cache_scope)
        # Tenants share no plans or pixels, because the speed of a hit would tell one tenant what another has sent.
        tenant = current_tenant.get()
        key = (tenant, medium_hash)

        async def decode_first() -> Plan:
            plan, items = await decode_in_child(data, recipe)
            self._keep(tenant, medium_hash, plan.batch_of(0), items)
            self._plans.add(key, plan, 512 + 32 * len(plan.frame_times_s))
            return plan

        plan = self._plans.get(key) or await self._first_decodes.run(key, decode_first)
        return Medium(data=data, recipe=recipe, hash=medium_hash, plan=plan, tenant=tenant)

    def hold(self, media: Sequence[Medium]) -> MediaHold:
        return MediaHold(self._held, media)

    async def pixels(self, item_hash: bytes) -> Pixels | None:
        """Returns None if no request holds the item. Raises `MediaError` or `DecoderError`."""
        held = self._held.get(item_hash)
        if held is None:
            return None
        medium = held.medium
        batch = medium.plan.batch_of(held.item)

        async def decode_again() -> list[bytes]:
            current_tenant.set(medium.tenant)
            plan, items = await decode_in_child(medium.data, medium.recipe, item=batch.start, is_again=True)
            if plan != medium.plan:
                raise DecoderError("a file gave other items when it was decoded again")
            self._keep(medium.tenant, medium.hash, batch, items)
            return items

        data = self._pixels.get((medium.tenant, item_hash))
        if data is None:
            items = await self._later_decodes.run((medium.tenant, medium.hash, batch.start), decode_again)
            data = items[held.item - batch.start]
        return medium.as_pixels(data)

    def _keep(self, tenant: int, medium_hash: bytes, batch: range, items: list[bytes]) -> None:
        self.num_decodes += 1
        for item, data in zip(batch, items, strict=True):
            self._pixels.add((tenant, hash_item(medium_hash, item)), data, len(data) + 256)


media_store = MediaStore()  # All models of a process share it, so that its budget is the process's.
