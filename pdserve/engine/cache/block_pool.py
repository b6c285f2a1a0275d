"""Who holds which blocks of one pool, and which of them can be found again by hash."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice


class BlockPool:
    """A block is in use (it has holders), idle (cached, with none) or free."""

    def __init__(self, num_blocks: int, changed: set[bytes], *, keep_idle: bool = True) -> None:
        self.num_blocks = num_blocks
        self.on_free: Callable[[int], None] | None = None
        self._changed = changed
        self._keep_idle = keep_idle
        self._holders = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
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
            self._holders[block] += 1
            self._idle.pop(block, None)
            blocks.append(block)
        return blocks

    def take(self, count: int) -> list[int]:
        """Holds and returns `count` blocks to write in, evicting idle ones if need be."""
        while len(self._free) < count:
            self.evict(next(iter(self._idle)))
        blocks = [self._free.pop() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self._idle[block] = None
                if not (self._keep_idle and block in self._hash_of):
                    self.evict(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Makes a full, finished block findable. Where two sequences computed the same one, the first stands."""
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
