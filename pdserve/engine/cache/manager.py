"""The KV cache as the scheduler sees it. All arithmetic between token positions and blocks is in this file."""

from itertools import count
from typing import NamedTuple

from pdserve.common.prompt import Prompt
from pdserve.engine.cache.groups import Full, Retention
from pdserve.engine.cache.prefix_cache import PrefixCache, Swap

# Backends keep block tables by id, so an id is never used twice.
_table_ids = count(1)
_FULL = Full()


class CacheHit(NamedTuple):
    """What the prefix cache has of a sequence that was just given its blocks."""

    tokens: int  # The KV of this many leading tokens is in the blocks already.
    restore: Swap | None  # This copy from the host tier brings the KV of the tokens after those.


class CacheManager:
    """One cache group's blocks, from which each sequence gets a `SequenceCache`."""

    def __init__(
        self, prefix_cache: PrefixCache, block_size: int, *, retention: Retention = _FULL, lookahead: int = 0
    ) -> None:
        self.prefix_cache = prefix_cache
        self.block_size = block_size
        self.retention = retention
        self.lookahead = lookahead  # 1 if a position's KV depends on the token after it, as with MTP.
        self.num_blocks = prefix_cache.pool.num_blocks

    @property
    def num_in_use(self) -> int:
        return self.prefix_cache.num_in_use

    def open(self, prompt: Prompt) -> "SequenceCache":
        return SequenceCache(self, prompt)

    def save_ahead(self, num_tokens: int) -> None:
        """Copies idle blocks to the host tier ahead of need, so that admission seldom waits for a copy."""
        wanted = min(num_tokens // self.block_size, self.num_blocks // 8)
        if self.prefix_cache.pool.num_free < wanted // 2:
            self.prefix_cache.make_room(wanted)

    def tokens_in(self, swap: Swap) -> int:
        return len(swap.blocks) * self.block_size


class SequenceCache:
    """The blocks of one sequence. Its `prompt` grows as the sequence gets tokens."""

    __slots__ = ("_hashes", "_manager", "_num_published", "_prompt", "blocks", "capacity", "reused_blocks", "table_id")

    def __init__(self, manager: CacheManager, prompt: Prompt) -> None:
        self._manager = manager
        self._prompt = prompt
        self._hashes: list[bytes] = []
        self._num_published = 0  # The prefix cache has been offered this many leading blocks.
        # Steps in flight share this list, so it only ever grows. A new reservation makes a new list with a new id.
        self.blocks: list[int] = []
        self.table_id = 0
        self.capacity = 0  # The blocks have room for the positions below this.
        self.reused_blocks: list[int] = []  # These leading blocks were found in the prefix cache.

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def blocks_needed(self, end: int) -> int:
        """Returns how many blocks the sequence holds once it has room for the positions below `end`."""
        return len(self._needed(end))

    def count_cached(self, end: int) -> int:
        """Returns how many of the positions below `end` the prefix cache has, in either tier."""
        prefix_cache = self._manager.prefix_cache
        if not prefix_cache.enabled:
            return 0
        return prefix_cache.count_cached(self._prefix_keys(end)) * self._manager.block_size

    def reserve(self, end: int, *, reuse_until: int, spare_blocks: int) -> CacheHit | None:
        """Takes the blocks for all positions below `end`, or none. Those below `reuse_until` may be cached ones."""
        keys = self._prefix_keys(reuse_until) if self._manager.prefix_cache.enabled else []
        return self._reserve(keys, self.blocks_needed(end), spare_blocks)

    def reserve_cached(self, end: int) -> CacheHit | None:
        """Takes only the blocks below `end` that are cached, and that can be had without waiting for room."""
        return self._reserve(self._prefix_keys(end), None, 0)

    def grow(self, end: int, *, spare_blocks: int = 0) -> bool:
        """Makes room for the positions below `end`, if that leaves `spare_blocks` free. Returns True if so."""
        if end <= self.capacity:
            return True
        pool = self._manager.prefix_cache.pool
        missing = self._needed(end).stop - len(self.blocks)
        if missing > pool.num_available - spare_blocks:
            return False
        self.blocks += pool.take(missing)
        self.capacity = len(self.blocks) * self._manager.block_size
        return True

    def commit(self, end: int) -> None:
        """Notes that the KV below `end` is final, so that other sequences can find its full blocks."""
        num_full = end // self._manager.block_size
        if num_full <= self._num_published:
            return
        pool = self._manager.prefix_cache.pool
        for index, key in enumerate(self._keys(self._num_published, num_full), self._num_published):
            pool.publish(self.blocks[index], key)
        self._num_published = num_full

    def extents(self, start: int, end: int) -> list[int]:
        """Returns the blocks that a borrower who has the KV below `start` needs, in order to go on from `end`."""
        needed = self._needed(end)
        return self.blocks[max(needed.start, start // self._manager.block_size) : needed.stop]

    def read_target(self, first_index: int, num_blocks: int, *, computed: int) -> list[int]:
        """Returns the blocks that a read from a lender fills, from this index of the block table on."""
        assert first_index * self._manager.block_size >= computed, "cached blocks are shared, and never written"
        return self.blocks[first_index : first_index + num_blocks]

    def full_until(self, end: int) -> int:
        """Returns where the last full block ends, if the positions below `end` are written."""
        return end - end % self._manager.block_size

    def release(self) -> None:
        self._manager.prefix_cache.pool.release(self.blocks)
        self.blocks = []
        self.capacity = 0

    def _needed(self, end: int) -> range:
        return self._manager.retention.needed(end, self._manager.block_size)

    def _reserve(self, keys: list[bytes], num_blocks: int | None, spare_blocks: int) -> CacheHit | None:
        reservation = self._manager.prefix_cache.reserve(keys, num_blocks, spare_blocks)
        if reservation is None:
            return None
        block_size = self._manager.block_size
        self.blocks = reservation.blocks
        self.table_id = next(_table_ids)
        self.capacity = len(self.blocks) * block_size
        self.reused_blocks = self.blocks[: reservation.num_cached]
        self._num_published = reservation.num_cached
        return CacheHit(tokens=reservation.num_cached * block_size, restore=reservation.restore)

    def _prefix_keys(self, end: int) -> list[bytes]:
        return self._keys(0, end // self._manager.block_size)

    def _keys(self, first: int, stop: int) -> list[bytes]:
        """Returns what these full blocks are cached under: their hashes, and any later token that their KV has."""
        block_size = self._manager.block_size
        if len(self._hashes) < stop:
            self._hashes += list(self._prompt.block_hashes(block_size, self._hashes))
        hashes = self._hashes[first:stop]
        if not self._manager.lookahead:
            return hashes
        next_tokens = self._prompt.tokens[(first + 1) * block_size : stop * block_size + 1 : block_size]
        return [block_hash + token.to_bytes(4) for block_hash, token in zip(hashes, next_tokens, strict=True)]
