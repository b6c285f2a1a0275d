"""Gives blocks to dummy steps, which warm a backend up and time it while it has no sequence."""

from array import array
from itertools import cycle, islice

from pdserve.common.arithmetic import ceil_div
from pdserve.common.cache_shape import CacheShape
from pdserve.engine.step import ScheduledSequence


class DummyBlocks:
    """Hands out the pool's blocks in turn, and starts again when they run out."""

    def __init__(self, shape: CacheShape, *, block_size: int, num_blocks: int) -> None:
        self._shape = shape
        self._block_size = block_size
        # States have half of the pool to themselves, because their bytes would be NaN if they were read as KV.
        first_state_block = num_blocks // 2 if shape.state_blocks else num_blocks
        self._kv_blocks = cycle(range(max(1, first_state_block)))
        self._state_blocks = cycle(range(first_state_block, num_blocks))

    def assign(self, item: ScheduledSequence) -> ScheduledSequence:
        """Gives the item all the blocks that its tokens, its drafts and its proposal need."""
        shape = self._shape
        num_pages = ceil_div(item.end + max(0, item.propose - 1), self._block_size)
        item.blocks = list(islice(self._kv_blocks, num_pages * shape.has_full))
        if shape.window:
            first_page = max(0, item.start - shape.window + 1) // self._block_size
            in_window = islice(self._kv_blocks, (num_pages - first_page) * shape.window_blocks)
            item.window_blocks = [0] * (first_page * shape.window_blocks) + list(in_window)
        if shape.state_blocks:
            item.states_out = [self._take_state() for _ in range(1 + item.drafts)]
            item.state_in = item.states_out[0] if item.start else b""
        return item

    def _take_state(self) -> bytes:
        return array("i", islice(self._state_blocks, self._shape.state_blocks)).tobytes()
