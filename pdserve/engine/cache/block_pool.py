"""Counts the references to each page of one pool, and finds cached pages by their hashes.

Most pages are one block. A wider one is known by its first block, and costs no more to hold, cache and free.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator


class BlockPool:
    """A page is in use (it has references), idle (it is cached, and has none) or free. All counts are in blocks."""

    def __init__(self, num_blocks: int, changed: set[bytes], *, keep_idle: bool = True) -> None:
        self.num_blocks = num_blocks
        self.on_free: Callable[[int], None] | None = None
        self._changed = changed  # Every hash that enters or leaves the pool is added to this set.
        self._keep_idle = keep_idle
        self._ref_counts = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._wide_pages: dict[int, list[int]] = {}
        self._idle: OrderedDict[int, int] = OrderedDict()  # Each page's width, with the least recently used first.
        self._num_idle = 0
        self._hash_of: dict[int, bytes] = {}
        self._page_of: dict[bytes, int] = {}

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        return len(self._free) + self._num_idle

    def blocks_of(self, pages: Iterable[int]) -> list[int]:
        blocks = []
        for page in pages:
            blocks += self._wide_pages.get(page) or [page]
        return blocks

    def hold_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Holds and returns the pages of the longest run of `hashes` that is cached."""
        pages = []
        for page_hash in hashes:
            page = self._page_of.get(page_hash)
            if page is None:
                break
            self._ref_counts[page] += 1
            self._num_idle -= self._idle.pop(page, 0)
            pages.append(page)
        return pages

    def take(self, count: int, width: int = 1) -> list[int]:
        """Holds and returns `count` pages of `width` blocks to write in, evicting idle ones if need be."""
        while len(self._free) < count * width:
            self.evict(next(iter(self._idle)))
        pages = [self._free.pop() if width == 1 else self._take_wide(width) for _ in range(count)]
        for page in pages:
            self._ref_counts[page] = 1
        return pages

    def release(self, pages: list[int], *, keep: bool = False) -> None:
        """With `keep`, a cached page stays even in a pool that keeps no idle ones. The caller evicts it later."""
        # The last page becomes idle first, so that a prefix outlives the pages that follow it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if (self._keep_idle or keep) and page in self._hash_of:
                width = len(self._wide_pages[page]) if page in self._wide_pages else 1
                self._idle[page] = width
                self._num_idle += width
            else:
                self._free_page(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Makes a full, finished page findable. If two sequences computed the same page, the first is kept."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash
            self._changed.add(page_hash)

    def touch(self, hashes: Iterable[bytes]) -> None:
        """Marks the idle pages among these as recently used."""
        for page_hash in hashes:
            page = self._page_of.get(page_hash)
            if page is not None and page in self._idle:
                self._idle.move_to_end(page)

    def oldest_idle(self, num_blocks: int) -> Iterator[tuple[int, bytes, int]]:
        """Yields the page, its hash and its width, for the fewest idle pages that have this many blocks."""
        for page, width in self._idle.items():
            if num_blocks <= 0:
                return
            yield page, self._hash_of[page], width
            num_blocks -= width

    def evict(self, page: int) -> None:
        """Frees a page if it is idle."""
        if page in self._idle:
            self._num_idle -= self._idle.pop(page)
            self._free_page(page)

    def evict_hash(self, page_hash: bytes) -> None:
        if page_hash in self._page_of:
            self.evict(self._page_of[page_hash])

    def _take_wide(self, width: int) -> int:
        blocks = self._free[-width:]
        del self._free[-width:]
        # Transfers copy a run of consecutive blocks at once.
        blocks.sort()
        self._wide_pages[blocks[0]] = blocks
        return blocks[0]

    def _free_page(self, page: int) -> None:
        blocks = self._wide_pages.pop(page, None) or [page]
        self._free += blocks
        if self.on_free:
            for block in blocks:
                self.on_free(block)
        if page_hash := self._hash_of.pop(page, None):
            del self._page_of[page_hash]
            self._changed.add(page_hash)
