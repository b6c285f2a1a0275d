"""The prefix cache across its two tiers: the device's pool, and host memory for what the pool evicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.common.prompt import HASH_BYTES, short_hash
from pdserve.engine.cache.block_pool import BlockPool
from pdserve.engine.messages import CacheChanged


@dataclass(eq=False)
class Swap:
    """A copy between the pool and the host tier. It holds its pages until `PrefixCache.swapped` is told of its end."""

    to_host: bool
    hashes: list[bytes] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    host_pages: list[int] = field(default_factory=list)
    # These are the blocks of those pages.
    blocks: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)


class Demand(NamedTuple):
    """The pages that a sequence wants for one cache group."""

    hashes: list[bytes]  # Each of these must be cached, in either tier.
    num_new: int
    width: int = 1
    num_later: int = 0  # It may take this many more soon. The host tier makes room for them too.


class Pages(NamedTuple):
    """The pages that meet a `Demand`."""

    cached: list[int]
    new: list[int]
    num_on_device: int  # This many leading ones of `cached` did not have to be restored.


class Reservation(NamedTuple):
    pages: list[Pages]  # For each demand.
    restore: Swap | None  # This copy fills the cached pages that only the host tier had.


class PrefixCache:
    def __init__(self, num_blocks: int, num_host_slots: int = 0, *, enabled: bool = True) -> None:
        self._changed: set[bytes] = set()
        # Even with caching disabled, blocks in use can be found by hash, which is how a migration gets them.
        self.enabled = enabled
        self.pool = BlockPool(num_blocks, self._changed, keep_idle=enabled)
        self.swaps: list[Swap] = []  # The engine takes these and starts them.
        self._host = BlockPool(num_host_slots, self._changed)
        self._num_saving = 0
        # With MTP, a block's key is its hash and the next token. This lists the cached keys of each hash.
        self._variants: dict[bytes, set[bytes]] = {}

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self.pool or page_hash in self._host

    @property
    def num_in_use(self) -> int:
        return self.pool.num_blocks - self.pool.num_available - self._num_saving

    def reserve(self, demands: Sequence[Demand], *, headroom: int = 0, may_wait: bool = True) -> Reservation | None:
        """Holds all of these pages, or none.

        With `may_wait`, it gives none until the idle pages that they would evict have been saved to the host tier.
        """
        # The pages that the device has are held first, so that no other demand evicts them.
        on_device = [self._hold_on_device(demand.hashes) for demand in demands]
        on_host = {
            page_hash: self._host.hold_prefix([page_hash])[0]
            for demand, found in zip(demands, on_device, strict=True)
            for page_hash in demand.hashes
            if page_hash not in found
        }
        num_blocks = sum(
            (len(demand.hashes) - len(found) + demand.num_new) * demand.width
            for demand, found in zip(demands, on_device, strict=True)
        )
        if may_wait:
            later = sum(demand.num_later * demand.width for demand in demands)
            fits = self._prepare(num_blocks, later=later, headroom=headroom)
        else:
            fits = num_blocks + headroom <= self.pool.num_available
        if not fits:
            self.pool.release([page for found in on_device for page in found.values()])
            self._host.release(list(on_host.values()))
            return None

        restore = Swap(to_host=False)
        pages = [self._take(demand, found, restore) for demand, found in zip(demands, on_device, strict=True)]
        if not on_host:
            return Reservation(pages, None)
        restore.host_pages = [on_host[page_hash] for page_hash in restore.hashes]
        self._start(restore)
        return Reservation(pages, restore)

    def make_room(self, count: int) -> None:
        """Moves idle pages to the host tier, if there is one, so that `count` blocks are free once the copies end."""
        if not self._host.num_blocks:
            return
        save = Swap(to_host=True)
        for page, page_hash, width in list(self.pool.oldest_idle(count - self.pool.num_free - self._num_saving)):
            if page_hash in self._host:
                self._host.touch([page_hash])
                self.pool.evict(page)
            elif width <= self._host.num_available:
                save.hashes.append(page_hash)
                save.host_pages += self._host.take(1, width)
            else:
                self.pool.evict(page)
        if save.hashes:
            save.pages = self.pool.hold_prefix(save.hashes)
            self._start(save)
            self._num_saving += len(save.blocks)

    def swapped(self, swap: Swap, succeeded: bool) -> None:
        if swap.to_host:
            self._end_save(swap, succeeded)
        else:
            self._end_restore(swap, succeeded)

    def take_changes(self) -> CacheChanged | None:
        """Returns what has entered or left the cache, in either tier, since the last call."""
        is_cached: dict[bytes, bool] = {}
        for key in self._changed if self.enabled else ():
            block_hash = key[:HASH_BYTES]
            present = key in self
            if key != block_hash:
                present = self._note_variant(block_hash, key, present)
            is_cached[block_hash] = present
        self._changed.clear()
        if not is_cached:
            return None
        return CacheChanged(
            cached=[short_hash(block_hash) for block_hash, present in is_cached.items() if present],
            evicted=[short_hash(block_hash) for block_hash, present in is_cached.items() if not present],
        )

    def _prepare(self, num_blocks: int, *, later: int, headroom: int) -> bool:
        """Makes room for blocks that are taken now, and `later` ones. Returns whether the first can be taken yet."""
        surplus = self.pool.num_available + self._num_saving - headroom - num_blocks
        if surplus < 0:
            return False
        later = min(later, surplus)
        self.make_room(num_blocks + later)
        # Running sequences take free blocks while a copy is under way, so a wait for all of that room might never end.
        return not self._host.num_blocks or self.pool.num_free >= num_blocks + later // 2

    def _note_variant(self, block_hash: bytes, key: bytes, present: bool) -> bool:
        """Returns whether any key of this hash is cached. Routers know a block by its hash alone."""
        variants = self._variants.setdefault(block_hash, set())
        if present:
            variants.add(key)
        else:
            variants.discard(key)
        if not variants:
            del self._variants[block_hash]
        return bool(variants)

    def _hold_on_device(self, hashes: list[bytes]) -> dict[bytes, int]:
        found = dict(zip(hashes, self.pool.hold_prefix(hashes), strict=False))
        later = [page_hash for page_hash in hashes[len(found) :] if page_hash in self.pool]
        found.update(zip(later, self.pool.hold_prefix(later), strict=True))
        return found

    def _take(self, demand: Demand, found: dict[bytes, int], restore: Swap) -> Pages:
        """Takes the pages that `found` lacks, and adds the cached ones among them to `restore`."""
        missing = [page_hash for page_hash in demand.hashes if page_hash not in found]
        targets = self.pool.take(len(missing), demand.width)
        restore.hashes += missing
        restore.pages += targets
        page_of = found | dict(zip(missing, targets, strict=True))
        return Pages(
            cached=[page_of[page_hash] for page_hash in demand.hashes],
            new=self.pool.take(demand.num_new, demand.width),
            num_on_device=demand.hashes.index(missing[0]) if missing else len(found),
        )

    def _start(self, swap: Swap) -> None:
        swap.blocks = self.pool.blocks_of(swap.pages)
        swap.slots = self._host.blocks_of(swap.host_pages)
        self.swaps.append(swap)

    def _end_save(self, swap: Swap, succeeded: bool) -> None:
        self._num_saving -= len(swap.blocks)
        self.pool.release(swap.pages)
        for page, host_page, page_hash in zip(swap.pages, swap.host_pages, swap.hashes, strict=True):
            if succeeded:
                self._host.publish(host_page, page_hash)
            self.pool.evict(page)
        # A save lists its pages oldest first, whereas `release` lets the first outlive the others.
        self._host.release(swap.host_pages[::-1])

    def _end_restore(self, swap: Swap, succeeded: bool) -> None:
        self._host.release(swap.host_pages)
        for page, host_page, page_hash in zip(swap.pages, swap.host_pages, swap.hashes, strict=True):
            if succeeded:
                self.pool.publish(page, page_hash)
            else:
                # Its sequence starts again, and must not wait for the same copy.
                self._host.evict(host_page)
