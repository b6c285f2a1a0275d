"""Makes the items of steps for a backend under test, whatever kinds of cache its model has.

sequence = Pool(backend).sequence(prompt)
logits = backend.logits([sequence.up_to(40)])
"""

from array import array

import numpy as np

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Sampling
from pdserve.engine.scheduler.media import rope_shift
from pdserve.engine.step import MediaUse, ScheduledSequence
from tests.support.backends import fill_with_nan


class Pool:
    """Hands out a backend's blocks in a random order."""

    def __init__(self, backend, block_size=16):
        self.backend = backend
        self.block_size = block_size
        self._encoded = set()
        self._free = np.random.RandomState(1).permutation(backend.capacity.num_blocks).tolist()

    def use(self, span, pixels):
        """An item is encoded on its first use, and is never evicted."""
        is_new = span.hash not in self._encoded
        self._encoded.add(span.hash)
        return MediaUse(span.hash, span, pixels if is_new else None)

    def take(self, count):
        assert count <= len(self._free), "the test needs a larger num_gpu_blocks_override"
        return [self._free.pop() for _ in range(count)]

    def sequence(self, tokens, media=()):
        """`media` has a span and its pixels for each item."""
        return Sequence(self, tokens, media)


class Sequence:
    """Each item must have run before the next is made. Pages behind a window are then filled with NaN."""

    def __init__(self, pool, tokens, media):
        self._media = media
        self._pool = pool
        self._shape = pool.backend.capacity.shape
        self._tokens = tokens
        self._num_spoiled = 0
        self._states = {0: b""}
        self.position = 0
        self.blocks = []
        self.window_blocks = []

    def up_to(self, end, *, in_place=True, **fields):
        """Schedules the tokens from `position` on. It samples unless `sampling` is None.

        To go on from a draft, or from the start of an item that was not `in_place`, set `position`.
        """
        start = self.position
        self.position = end
        item = ScheduledSequence(0, start, self._tokens[start:end], [], **{"sampling": Sampling(), **fields})
        item.rope_shift = rope_shift(tuple(span for span, _ in self._media), start)
        item.media = [self._pool.use(*each) for each in self._media if each[0].start < end and each[0].end > start]
        shape = self._shape
        num_pages = ceil_div(end + max(0, item.propose - 1), self._pool.block_size)
        self.blocks += self._pool.take(num_pages * shape.has_full - len(self.blocks))
        self.window_blocks += self._pool.take(num_pages * shape.window_blocks - len(self.window_blocks))
        item.blocks = list(self.blocks)
        item.window_blocks = list(self.window_blocks)
        num_behind = max(0, start - shape.window + 1) // self._pool.block_size * shape.window_blocks
        if num_behind > self._num_spoiled:
            fill_with_nan(self._pool.backend.pool, self.window_blocks[self._num_spoiled : num_behind])
            self._num_spoiled = num_behind
        if shape.state_blocks:
            item.state_in = self._states[start]
            first = item.state_in if in_place and start else self._take_state()
            item.states_out = [first, *(self._take_state() for _ in range(item.drafts))]
            self._states.update(enumerate(item.states_out, end - item.drafts))
        return item

    def _take_state(self):
        return array("i", self._pool.take(self._shape.state_blocks)).tobytes()
