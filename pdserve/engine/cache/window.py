"""A sequence's pages of windowed attention. Those behind the window go back to the pool, and are never lent."""

from pdserve.common.arithmetic import ceil_div
from pdserve.common.cache_shape import CacheShape, window_slack
from pdserve.common.prompt import Prompt
from pdserve.engine.cache.block_pool import BlockPool
from pdserve.engine.cache.groups import Window
from pdserve.engine.cache.keys import PageKeys
from pdserve.engine.cache.prefix_cache import Pages
from pdserve.engine.cache.recent import RecentPages
from pdserve.engine.step import ScheduledSequence


class WindowPages(RecentPages):
    """A long prompt reserves pages for its window and a short chunk. Longer chunks take what the pool can spare."""

    def __init__(
        self, pool: BlockPool, keys: PageKeys, prompt: Prompt, *, shape: CacheShape, block_size: int, margin: int
    ) -> None:
        super().__init__(pool, keys, retention=Window(shape.window), width=shape.window_blocks, block_size=block_size)
        self._prompt = prompt
        self._slack = window_slack(margin)
        self._num_reserved = shape.reserved_window_pages(block_size, margin)
        self._pages: list[int] = []
        self._first = 0  # The index of the first of those pages.
        self._num_published = 0  # The prefix cache has been offered the pages below this index.
        # Steps in flight share this list, so it only ever grows. It goes on naming pages that have been given up.
        self._table: list[int] = []

    @property
    def num_pages(self) -> int:
        return len(self._pages) + len(self._spare)

    def count_new(self, hit: int, end: int) -> int:
        return min(ceil_div(end - hit, self._block_size), self._num_reserved)

    def count_later(self, hit: int, end: int) -> int:
        return ceil_div(end - hit, self._block_size) - self.count_new(hit, end)

    def begin(self, pages: Pages, *, hit: int, shared: int) -> None:
        self._spare = pages.new
        self._num_published = hit // self._block_size
        self._start_table(pages.cached, hit)

    def grow(self, end: int, headroom: int) -> int:
        missing = ceil_div(end, self._block_size) - self._stop
        if missing > 0:
            self._add_spare(missing, headroom)
            added = self._spare[:missing]
            del self._spare[:missing]
            self._pages += added
            self._table += self._pool.blocks_of(added)
        return self._stop * self._block_size

    def describe(self, item: ScheduledSequence) -> None:
        item.window_blocks = self._table

    def commit(self, end: int) -> None:
        finished = range(self._num_published, end // self._block_size)
        if not finished:
            return
        for index, key in zip(finished, self._keys.recent(finished), strict=True):
            self._pool.publish(self._pages[index - self._first], key)
        self._num_published = finished.stop
        self._give_up_before(self.needed(max(0, end - self._slack)).start)
        # A prompt takes pages in place of those that it gave up, before the next admission can.
        remaining = ceil_div(len(self._prompt.tokens), self._block_size) - self._stop
        wanted = max(0, min(remaining, self._num_reserved - len(self._pages)))
        self._add_spare(wanted)
        self._trim_spare(wanted)

    def release(self) -> None:
        self._pool.release(self._pages + self._spare)
        self._pages = []
        self._spare = []

    @property
    def _stop(self) -> int:
        return self._first + len(self._pages)

    def _page(self, index: int, position: int) -> int:
        return self._pages[index - self._first]

    def _adopt(self, pages: list[int], end: int) -> None:
        needed = self.needed(end)
        self._give_up_before(needed.start)
        self._num_published = needed.stop - len(pages)
        self._start_table(self._pages + pages, end)

    def _start_table(self, pages: list[int], position: int) -> None:
        """No step has seen the table yet. `pages` are those up to `position`."""
        self._pages = pages
        self._first = ceil_div(position, self._block_size) - len(pages)
        self._table = [0] * (self._first * self.width) + self._pool.blocks_of(pages)

    def _give_up_before(self, index: int) -> None:
        count = index - self._first
        if count > 0:
            self._pool.release(self._pages[:count])
            del self._pages[:count]
            self._first = index
