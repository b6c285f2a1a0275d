"""The KV cache as the scheduler sees it. All arithmetic between token positions and blocks is in this folder."""

from itertools import count
from typing import NamedTuple

from pdserve.common.arithmetic import ceil_div, round_down
from pdserve.common.cache_shape import FULL_CACHE, MARGIN_TOKENS, CacheShape
from pdserve.common.prompt import Prompt
from pdserve.engine.cache.block_pool import BlockPool
from pdserve.engine.cache.keys import PageKeys
from pdserve.engine.cache.prefix_cache import Demand, PrefixCache, Swap
from pdserve.engine.cache.recent import RecentPages
from pdserve.engine.cache.state import StatePages
from pdserve.engine.cache.window import WindowPages
from pdserve.engine.step import ScheduledSequence

# Backends keep block tables by id, so an id is never used twice.
_table_ids = count(1)


class CacheHit(NamedTuple):
    """What the prefix cache has of a sequence that was just given its blocks."""

    tokens: int  # The sequence can go on from this position.
    restore: Swap | None  # But first, this copy must bring some of its pages from the host tier.


class _Match(NamedTuple):
    hit: int  # The last position from which the cache has all that is needed to go on.
    shared: int  # The cache has the full attention's KV up to here.


class CacheManager:
    """A pool of blocks, from which each sequence gets a `SequenceCache`."""

    def __init__(
        self,
        prefix_cache: PrefixCache,
        block_size: int,
        *,
        shape: CacheShape = FULL_CACHE,
        lookahead: int = 0,
        margin: int = MARGIN_TOKENS,
    ) -> None:
        self.prefix_cache = prefix_cache
        self.block_size = block_size
        self.shape = shape
        self.lookahead = lookahead  # 1 if a position's KV depends on the token after it, as with MTP.
        self.margin = margin
        self.num_blocks = prefix_cache.pool.num_blocks

    @property
    def num_in_use(self) -> int:
        return self.prefix_cache.num_in_use

    def open(self, prompt: Prompt, *, may_rewind: bool = False) -> "SequenceCache":
        """With `may_rewind`, a step's sample may be dropped, and its position computed again."""
        return SequenceCache(self, prompt, may_rewind=may_rewind)

    def max_blocks(self, num_tokens: int) -> int:
        """Returns the most blocks that a sequence of this length can need at admission, whatever is cached."""
        return self.shape.max_blocks(num_tokens, self.block_size, self.margin)

    def save_ahead(self, num_tokens: int) -> None:
        """Copies idle blocks to the host tier ahead of need, so that admission seldom waits for a copy."""
        num_blocks = num_tokens // self.block_size * self.shape.blocks_per_page + self.shape.state_blocks
        wanted = min(num_blocks, self.num_blocks // 8)
        if self.prefix_cache.pool.num_free < wanted // 2:
            self.prefix_cache.make_room(wanted)


class SequenceCache:
    """The pages of one sequence: a block for each page of full attention, and its window or state, if it has one.

    `headroom` is the number of blocks that a call leaves in the pool.
    """

    __slots__ = (
        "_has_full",
        "_keys",
        "_manager",
        "_num_published",
        "_pool",
        "_recent",
        "blocks",
        "capacity",
        "reused_blocks",
        "table_id",
    )

    def __init__(self, manager: CacheManager, prompt: Prompt, *, may_rewind: bool = False) -> None:
        self._manager = manager
        self._pool = manager.prefix_cache.pool
        self._has_full = manager.shape.has_full
        self._keys = PageKeys(prompt, manager.block_size, manager.lookahead)
        self._recent = _open_recent(manager, self._keys, prompt, may_rewind)
        self._num_published = 0  # The prefix cache has been offered this many leading blocks.
        # Steps in flight share this list, so it only ever grows. A new reservation makes a new list with a new id.
        self.blocks: list[int] = []
        self.table_id = 0
        self.capacity = 0  # There is room for the positions below this.
        self.reused_blocks: list[int] = []  # These leading blocks were found in the prefix cache.

    @property
    def num_blocks(self) -> int:
        return len(self.blocks) + self.num_recent_blocks

    @property
    def num_recent_blocks(self) -> int:
        return self._recent.num_pages * self._recent.width if self._recent else 0

    def blocks_needed(self, end: int) -> int:
        """Returns how many blocks the sequence reserves for the positions below `end`, if none of them is cached."""
        recent_blocks = self._recent.count_new(0, end) * self._recent.width if self._recent else 0
        return self._count_full(end) + recent_blocks

    def count_cached(self, end: int) -> int:
        """Returns how many of the positions below `end` the prefix cache could spare the sequence."""
        prefix_cache = self._manager.prefix_cache
        return self._match(end, prefix_cache).hit if prefix_cache.enabled else 0

    def reserve(self, end: int, *, reuse_until: int, shared: int, headroom: int) -> CacheHit | None:
        """Takes the pages for the positions below `end`, or none. Those below `reuse_until` may be cached ones.

        An earlier prompt, on any node, is known to have had the first `shared` tokens.
        """
        prefix_cache = self._manager.prefix_cache
        match = self._match(reuse_until, prefix_cache) if prefix_cache.enabled else _Match(0, 0)
        return self._reserve(match._replace(shared=max(match.shared, shared)), end, headroom)

    def reserve_cached(self, end: int) -> CacheHit | None:
        """Takes only pages below `end` that are cached, and that can be had without waiting for room."""
        in_either_tier = self._reserve(self._match(end, self._manager.prefix_cache), None, 0)
        return in_either_tier or self._reserve(self._match(end, self._pool), None, 0)

    def grow(self, end: int, *, start: int) -> bool:
        """Makes sure that the sequence can go on from `start` towards `end`. Returns False if the pool is too full."""
        if end <= self.capacity:
            return True
        if not self._grow_full(end, headroom=0):
            return False
        self._update_capacity(start + 1, headroom=0)
        return self.capacity > start

    def extend(self, end: int, *, headroom: int) -> int:
        """Makes room towards `end`, and returns how far towards it there is room."""
        if end > self.capacity:
            self._grow_full(end, headroom)
            self._update_capacity(end, headroom)
        return min(end, self.capacity)

    def chunk_end(self, start: int, wanted: int, *, headroom: int) -> int:
        """Returns how far towards `wanted` the next chunk may go. After `grow`, that is at least one token."""
        if self._recent is None:
            return wanted
        return self.extend(self._recent.chunk_end(start, wanted), headroom=headroom)

    def loan_end(self, wanted: int) -> int:
        """Returns how far a lender computes a prompt of which the borrower wants the positions below `wanted`."""
        return self._recent.loan_end(wanted) if self._recent else wanted

    def describe(self, item: ScheduledSequence) -> None:
        """Adds the window or the state to a step's item."""
        if self._recent:
            self._recent.describe(item)

    def add_drafts(self, item: ScheduledSequence, wanted: int, *, headroom: int) -> int:
        """Makes room for up to `wanted` drafts after the item's tokens, and returns for how many there is room."""
        count = self.extend(item.end + wanted, headroom=headroom) - item.end
        return self._recent.add_drafts(item, count, headroom) if self._recent else count

    def commit(self, end: int) -> None:
        """Notes that the KV below `end` is final, so that other sequences can find its full pages."""
        if self._recent:
            self._recent.commit(end)
        num_full = end // self._manager.block_size
        if num_full > self._num_published and self._has_full:
            self._publish(range(self._num_published, num_full))
            self._num_published = num_full

    def extents(self, start: int, end: int) -> list[int]:
        """Returns the blocks of full attention that a borrower who has the KV below `start` lacks up to `end`."""
        block_size = self._manager.block_size
        return self.blocks[start // block_size : ceil_div(end, block_size)]

    def recent_extents(self, start: int, end: int) -> list[int]:
        """Returns the blocks of the window or the state that such a borrower needs in order to go on from `end`."""
        return self._pool.blocks_of(self._recent.lent(start, end)) if self._recent else []

    def read_target(self, first_index: int, num_blocks: int, *, computed: int) -> list[int]:
        """Returns the blocks that a read from a lender fills, from this index of the block table on."""
        assert first_index * self._manager.block_size >= computed, "cached blocks are shared, and never written"
        return self.blocks[first_index : first_index + num_blocks]

    def recent_read_target(self, start: int, end: int) -> list[int]:
        """Returns the blocks to read a lender's `recent_extents` into."""
        return self._pool.blocks_of(self._recent.read_target(start, end)) if self._recent else []

    def adopt_loan(self, start: int, end: int) -> int:
        """Takes what a sequence at `start` has read from a lender, and returns the position that it goes on from."""
        if end <= start:
            return start
        if self._recent is None:
            return end
        if not self._recent.adopt(start, end):
            return start
        # A node that only borrows has no window or state at the end of a common prefix, so that prefix is lent each
        # time. It is at least held only once.
        if self._has_full and self._manager.prefix_cache.enabled:
            cached = self._pool.hold_prefix(self._keys.full(range(end // self._manager.block_size)))
            self._pool.release(self.blocks[: len(cached)])
            self.blocks[: len(cached)] = cached
        self._update_capacity(0, headroom=0)
        return end

    def full_until(self, end: int) -> int:
        """Returns where the last full block ends, if the positions below `end` are written."""
        return round_down(end, self._manager.block_size)

    def release(self) -> None:
        if self._recent and self.table_id:
            self._recent.release()
            # The sequence may have computed blocks that were cached already, for want of a window or a state. Its
            # own are of use only as long as those last, so they take the place of evicted ones, and renew the others.
            published = range(self._num_published)
            self._publish(published)
            self.blocks = self._pool.hold_prefix(self._keys.full(published)) + self.blocks
        self._pool.release(self.blocks)
        self.blocks = []
        self.table_id = 0
        self.capacity = 0

    def _count_full(self, end: int) -> int:
        return ceil_div(end, self._manager.block_size) if self._has_full else 0

    def _grow_full(self, end: int, headroom: int) -> bool:
        missing = self._count_full(end) - len(self.blocks)
        if missing > 0:
            if missing > self._pool.num_available - headroom:
                return False
            self.blocks += self._pool.take(missing)
        return True

    def _update_capacity(self, end: int, headroom: int) -> None:
        """Works out `capacity`, after it has let a window grow towards `end`."""
        limits = [len(self.blocks) * self._manager.block_size] if self._has_full else []
        if self._recent:
            limits.append(self._recent.grow(min([end, *limits]), headroom))
        self.capacity = min(limits)

    def _publish(self, pages: range) -> None:
        for index, key in zip(pages, self._keys.full(pages), strict=True):
            self._pool.publish(self.blocks[index], key)

    def _match(self, end: int, cached: PrefixCache | BlockPool) -> _Match:
        block_size = self._manager.block_size
        num_pages = end // block_size
        if self._has_full:
            keys = self._keys.full(range(num_pages))
            num_pages = next((index for index, key in enumerate(keys) if key not in cached), num_pages)
        shared = num_pages * block_size
        if self._recent is None:
            return _Match(hit=shared, shared=shared)
        # A hit ends where the run of cached pages before it covers all that is needed there.
        hit = 0
        run_start = 0
        for index, key in enumerate(self._keys.recent(range(num_pages))):
            position = (index + 1) * block_size
            if key not in cached:
                run_start = index + 1
            elif run_start <= self._recent.needed(position).start:
                hit = position
        return _Match(hit=hit, shared=shared)

    def _reserve(self, match: _Match, end: int | None, headroom: int) -> CacheHit | None:
        """With no `end`, it takes only the cached pages."""
        hit = match.hit
        num_cached = self._count_full(hit)
        demands = [Demand(self._keys.full(range(num_cached)), 0 if end is None else self._count_full(end) - num_cached)]
        if recent := self._recent:
            demand = Demand(self._keys.recent(recent.needed(hit)), num_new=0, width=recent.width)
            if end is not None:
                demand = demand._replace(num_new=recent.count_new(hit, end), num_later=recent.count_later(hit, end))
            demands.append(demand)
        reservation = self._manager.prefix_cache.reserve(demands, headroom=headroom, may_wait=end is not None)
        if reservation is None:
            return None
        full = reservation.pages[0]
        self.blocks = full.cached + full.new
        self.table_id = next(_table_ids)
        self.reused_blocks = full.cached[: full.num_on_device]
        self._num_published = full.num_on_device
        if recent:
            recent.begin(reservation.pages[1], hit=hit, shared=match.shared)
        self._update_capacity(0, headroom=0)
        return CacheHit(tokens=hit, restore=reservation.restore)


def _open_recent(manager: CacheManager, keys: PageKeys, prompt: Prompt, may_rewind: bool) -> RecentPages | None:
    shape = manager.shape
    block_size = manager.block_size
    if shape.window:
        pool = manager.prefix_cache.pool
        return WindowPages(pool, keys, prompt, shape=shape, block_size=block_size, margin=manager.margin)
    if shape.state_blocks:
        return StatePages(
            manager.prefix_cache,
            keys,
            prompt,
            width=shape.state_blocks,
            block_size=block_size,
            margin=manager.margin,
            may_rewind=may_rewind,
        )
    return None
