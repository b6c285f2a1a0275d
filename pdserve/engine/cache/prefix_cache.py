"""The prefix cache across its two tiers: the device's pool, and host memory for what the pool evicts."""

from dataclasses import dataclass

from pdserve.common.prompt import HASH_BYTES, short_hash
from pdserve.engine.cache.block_pool import BlockPool
from pdserve.engine.messages import CacheChanged


@dataclass(frozen=True, eq=False)
class Swap:
    """A copy between pool blocks and host slots. It holds both until `PrefixCache.swapped` is told of its end."""

    to_host: bool
    blocks: list[int]
    slots: list[int]
    hashes: list[bytes]


@dataclass(frozen=True)
class Reservation:
    blocks: list[int]
    num_cached: int  # This many leading blocks hold their KV already.
    restore: Swap | None  # This copy brings back the blocks that follow those.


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

    @property
    def num_in_use(self) -> int:
        return self.pool.num_blocks - self.pool.num_available - self._num_saving

    def count_cached(self, hashes: list[bytes]) -> int:
        """Returns how many leading blocks either tier has."""
        missing = (index for index, key in enumerate(hashes) if key not in self.pool and key not in self._host)
        return next(missing, len(hashes))

    def reserve(self, hashes: list[bytes], count: int | None, headroom: int = 0) -> Reservation | None:
        """Holds `count` blocks, all or none, starting with those that `hashes` finds.

        With no `count`, holds just the prefix that can be had without waiting for room.
        """
        cached = self.pool.hold_prefix(hashes)
        slots = self._host.hold_prefix(hashes[len(cached) :])
        if count is None:
            room = self.pool.num_available
            self._host.release(slots[room:])
            del slots[room:]
            count = len(cached) + len(slots)
        else:
            fits = count - len(cached) + headroom <= self.pool.num_available + self._num_saving
            if not (fits and self.make_room(count - len(cached))):
                self.pool.release(cached)
                self._host.release(slots)
                return None
        blocks = cached + self.pool.take(count - len(cached))
        restore = None
        if slots:
            span = slice(len(cached), len(cached) + len(slots))
            restore = Swap(to_host=False, blocks=blocks[span], slots=slots, hashes=hashes[span])
            self.swaps.append(restore)
        return Reservation(blocks, len(cached), restore)

    def make_room(self, count: int) -> bool:
        """Whether `count` blocks can be taken with no loss to the host tier. If not, starts saving some to it."""
        if not self._host.num_blocks:
            return True
        victims = self.pool.oldest_idle(max(0, count - self.pool.num_free - self._num_saving))
        hashes: list[bytes] = []
        for block, block_hash in victims:
            if block_hash in self._host:
                self._host.release(self._host.hold_prefix([block_hash]))  # Marks it as recently used.
                self.pool.evict(block)
            elif len(hashes) < self._host.num_available:
                hashes.append(block_hash)
            else:
                self.pool.evict(block)
        if hashes:
            self._num_saving += len(hashes)
            blocks = self.pool.hold_prefix(hashes)
            slots = self._host.take(len(hashes))
            self.swaps.append(Swap(to_host=True, blocks=blocks, slots=slots, hashes=hashes))
        return self.pool.num_free >= count

    def swapped(self, swap: Swap, succeeded: bool) -> None:
        if swap.to_host:
            self._num_saving -= len(swap.blocks)
            self.pool.release(swap.blocks)
            for block, slot, block_hash in zip(swap.blocks, swap.slots, swap.hashes, strict=True):
                if succeeded:
                    self._host.publish(slot, block_hash)
                self.pool.evict(block)
        # A save lists its blocks oldest first, and a restore in the order of the prefix.
        self._host.release(swap.slots[::-1] if swap.to_host else swap.slots)

    def take_changes(self) -> CacheChanged | None:
        """Returns what has entered or left the cache, in either tier, since the last call."""
        is_cached: dict[bytes, bool] = {}
        for key in self._changed if self.enabled else ():
            block_hash = key[:HASH_BYTES]
            present = key in self.pool or key in self._host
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
