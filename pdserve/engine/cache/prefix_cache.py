"""The prefix cache across its two tiers: the device's pool, and host memory for what the pool evicts."""

from dataclasses import dataclass

from pdserve.common.hashing import HASH_BYTES, short_hash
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
    num_cached: int  # leading blocks that hold their KV already
    restore: Swap | None  # brings back those that follow


class PrefixCache:
    def __init__(self, num_blocks: int, num_host_slots: int = 0, *, enabled: bool = True) -> None:
        self._changed: set[bytes] = set()
        # Disabled, blocks in use can still be found by hash, which is how a migration gets them.
        self.enabled = enabled
        self.pool = BlockPool(num_blocks, self._changed, keep_idle=enabled)
        self.swaps: list[Swap] = []  # for the engine to start
        self._host = BlockPool(num_host_slots, self._changed)
        self._num_saving = 0
        self._variants: dict[bytes, set[bytes]] = {}  # by hash, the cached keys that go on with a later token

    @property
    def num_in_use(self) -> int:
        return self.pool.num_blocks - self.pool.num_available - self._num_saving

    def count_cached(self, hashes: list[bytes]) -> int:
        """How many leading blocks either tier has."""
        missing = (index for index, key in enumerate(hashes) if key not in self.pool and key not in self._host)
        return next(missing, len(hashes)) if self.enabled else 0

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
            restore = Swap(False, blocks[span], slots, hashes[span])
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
                self._host.release(self._host.hold_prefix([block_hash]))  # now the most recently used
                self.pool.evict(block)
            elif len(hashes) < self._host.num_available:
                hashes.append(block_hash)
            else:
                self.pool.evict(block)
        if hashes:
            self._num_saving += len(hashes)
            self.swaps.append(Swap(True, self.pool.hold_prefix(hashes), self._host.take(len(hashes)), hashes))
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
        """What has entered or left the cache, in either tier, since the last call."""
        changes = CacheChanged([], [])
        varied = set[bytes]()
        for key in self._changed if self.enabled else ():
            present = key in self.pool or key in self._host
            if len(key) > HASH_BYTES:
                variants = self._variants.setdefault(key[:HASH_BYTES], set())
                (variants.add if present else variants.discard)(key)
                varied.add(key[:HASH_BYTES])
            else:
                (changes.cached if present else changes.evicted).append(short_hash(key))
        self._changed.clear()
        # Routers know a block by its own tokens, so to them it is there for as long as any of its variants is.
        for block_hash in varied:
            (changes.cached if self._variants[block_hash] else changes.evicted).append(short_hash(block_hash))
            if not self._variants[block_hash]:
                del self._variants[block_hash]
        return changes if changes.cached or changes.evicted else None
