"""Counts the references to each block of one pool, and finds cached blocks by their hashes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice


class BlockPool:
    """A block is in use (it has references), idle (it is cached, and has none) or free."""

    def __init__(self, num_blocks: int, changed: set[bytes], *, keep_idle: bool = True) -> None:
        self.num_blocks = num_blocks
        self.on_free: Callable[[int], None] | None = None
        self._changed = changed  # Every hash that enters or leaves the pool is added to this set.
        self._keep_idle = keep_idle
        self._ref_counts = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used block comes first.
        self._hash_of: dict[int, bytes] = {}
        self._block_of: dict[bytes, int] = {}

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    def hold_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Holds and returns the blocks of the longest run of `hashes` that is cached."""
        blocks = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            self._ref_counts[block] += 1
            self._idle.pop(block, None)
            blocks.append(block)
        return blocks

    def take(self, count: int) -> list[int]:
        """Holds and returns `count` blocks to write in, evicting idle ones if need be."""
        while len(self._free) < count:
            self.evict(next(iter(self._idle)))
        blocks = [self._free.pop() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        # The last block becomes idle first, so that a prefix outlives the blocks that follow it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                self._idle[block] = None
                if not (self._keep_idle and block in self._hash_of):
                    self.evict(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Makes a full, finished block findable. If two sequences computed the same block, the first is kept."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._changed.add(block_hash)

    def oldest_idle(self, count: int) -> list[tuple[int, bytes]]:
        return [(block, self._hash_of[block]) for block in islice(self._idle, count)]

    def evict(self, block: int) -> None:
        """Frees a block if it is idle."""
        if block not in self._idle:
            return
        del self._idle[block]
        self._free.append(block)
        if self.on_free:
            self.on_free(block)
        if block_hash := self._hash_of.pop(block, None):
            del self._block_of[block_hash]
            self._changed.add(block_hash)
