"""The part of a sequence's cache that does not grow with its length: a window, or a recurrent state."""

from abc import ABC, abstractmethod

from pdserve.engine.cache.block_pool import BlockPool
from pdserve.engine.cache.groups import Retention
from pdserve.engine.cache.keys import PageKeys
from pdserve.engine.cache.prefix_cache import Pages
from pdserve.engine.step import ScheduledSequence


class RecentPages(ABC):
    """A `SequenceCache` passes its calls on to this. Positions are in tokens, and `headroom` is in blocks."""

    def __init__(self, pool: BlockPool, keys: PageKeys, *, retention: Retention, width: int, block_size: int) -> None:
        self.width = width
        self._pool = pool
        self._keys = keys
        self._retention = retention
        self._block_size = block_size
        self._spare: list[int] = []  # These pages are the sequence's own, and hold nothing yet.
        self._incoming_end = 0  # A lender's pages for going on from this position are being read into spare ones.

    def needed(self, position: int) -> range:
        return self._retention.needed(position, self._block_size)

    def read_target(self, start: int, end: int) -> list[int]:
        """Returns the pages to read a loan into, for a sequence at `start` that is to go on from `end`."""
        self._incoming_end = end
        return self._spare[: len(self._lacking(start, end))]

    def adopt(self, start: int, end: int) -> bool:
        """Goes on from the end of a confirmed loan. Returns False if its pages were never read."""
        lacking = self._lacking(start, end)
        if lacking and self._incoming_end != end:
            return False
        pages = self._spare[: len(lacking)]
        del self._spare[: len(lacking)]
        self._adopt(pages, end)
        return True

    def lent(self, start: int, end: int) -> list[int]:
        """Returns the pages that a borrower at `start` needs in order to go on from `end`, where this sequence is."""
        return [self._page(index, end) for index in self._lacking(start, end)]

    @property
    @abstractmethod
    def num_pages(self) -> int: ...

    @abstractmethod
    def count_new(self, hit: int, end: int) -> int:
        """Returns how many pages of its own a sequence reserves in order to get from `hit` to `end`."""

    @abstractmethod
    def count_later(self, hit: int, end: int) -> int:
        """Returns how many more pages it will take if the pool can spare them."""

    @abstractmethod
    def begin(self, pages: Pages, *, hit: int, shared: int) -> None:
        """Takes a reservation's pages. Some other prompt is known to have the first `shared` tokens too."""

    @abstractmethod
    def grow(self, end: int, headroom: int) -> int:
        """Makes room towards `end`, as far as the pool allows. Returns the position up to which there is room."""

    @abstractmethod
    def describe(self, item: ScheduledSequence) -> None:
        """Tells a step's item which pages it reads and writes. Items must come in the order of their steps."""

    @abstractmethod
    def commit(self, end: int) -> None:
        """Caches what is final below `end`, and gives up the pages that are no longer needed."""

    @abstractmethod
    def release(self) -> None: ...

    def chunk_end(self, start: int, wanted: int) -> int:
        """Returns where a chunk must end that could otherwise go on to `wanted`."""
        return wanted

    def loan_end(self, wanted: int) -> int:
        """Returns how far towards `wanted` a lender computes. The borrower computes the rest."""
        return wanted

    def add_drafts(self, item: ScheduledSequence, count: int, headroom: int) -> int:
        """Prepares for up to `count` drafts after the item's tokens, and returns for how many it could."""
        return count

    @abstractmethod
    def _page(self, index: int, position: int) -> int:
        """Returns one of the pages that are needed at `position`."""

    @abstractmethod
    def _adopt(self, pages: list[int], end: int) -> None:
        """Takes the last pages of those that are needed at `end`. The sequence has the others already."""

    def _lacking(self, start: int, end: int) -> range:
        if end <= start:
            return range(0)
        needed = self.needed(end)
        return range(max(needed.start, start // self._block_size), needed.stop)

    def _add_spare(self, wanted: int, headroom: int = 0) -> None:
        """Takes pages until `wanted` are spare, or until only `headroom` blocks would be left in the pool."""
        count = min(wanted - len(self._spare), (self._pool.num_available - headroom) // self.width)
        if count > 0:
            self._spare += self._pool.take(count, self.width)

    def _trim_spare(self, wanted: int) -> None:
        if len(self._spare) > wanted:
            self._pool.release(self._spare[wanted:])
            del self._spare[wanted:]
