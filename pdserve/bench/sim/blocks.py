"""Spares the simulator the work on single blocks that cannot change its result by much."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival
from pdserve.common.cache_shape import FULL_CACHE, CacheShape
from pdserve.common.profile import Profile
from pdserve.common.prompt import Prompt
from pdserve.engine import messages
from pdserve.engine.cache.manager import CacheManager, SequenceCache
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.sequence import State

_MIN_BLOCK_SIZE = 16
# With this many blocks in a typical sequence, the unused end of its last block is at most 3% of its KV.
_MIN_BLOCKS_PER_SEQUENCE = 16


@dataclass(frozen=True)
class Blocks:
    size: int
    caching: bool
    shape: CacheShape = FULL_CACHE

    @classmethod
    def suiting(cls, arrivals: Sequence[Arrival], profile: Profile) -> "Blocks":
        """Chooses the largest blocks that suit these requests, and caches only if they have prefixes in common."""
        mean_length = fmean([arrival.input_len + arrival.output_len for arrival in arrivals] or [0])
        shape = profile.cache_shape
        mean_keys = shape.has_full * mean_length + shape.window_blocks * min(mean_length, shape.window)
        # Full attention is rounded to a block at its end, and a window at both ends. A state's size is rounded too, and
        # so are the positions at which it is lent and cached.
        roundings = shape.has_full + 2 * shape.window_blocks + 2 * bool(shape.state_blocks)
        size = _MIN_BLOCK_SIZE if shape.resumes_anywhere else profile.block_size
        while 2 * size <= TOKENS_PER_HASH and 2 * size * roundings * _MIN_BLOCKS_PER_SEQUENCE <= mean_keys:
            size *= 2
        caching = any(arrival.hash_ids for arrival in arrivals)
        return cls(size, caching=caching, shape=profile.shape_in_blocks_of(size))

    def lifecycle(self, num_blocks: int, max_num_seqs: int) -> SequenceLifecycle:
        prefix_cache = PrefixCache(num_blocks, enabled=self.caching)
        # A window's pages and a state's checkpoints are given up as they are committed, so that cannot be put off.
        if self.caching or not self.shape.resumes_anywhere:
            return SequenceLifecycle(CacheManager(prefix_cache, self.size, shape=self.shape), max_num_seqs)
        return _HashingOnDemand(_UnhashedManager(prefix_cache, self.size), max_num_seqs)


class _UnhashedCache(SequenceCache):
    def commit(self, end: int) -> None:
        pass


class _UnhashedManager(CacheManager):
    def open(self, prompt: Prompt, *, may_rewind: bool = False) -> SequenceCache:
        return _UnhashedCache(self, prompt, may_rewind=may_rewind)


class _HashingOnDemand(SequenceLifecycle):
    """Where no two prompts share a prefix, only a migration looks for a block by its hash."""

    def submit(self, request: messages.Submit) -> None:
        super().submit(request)
        if request.purpose is not messages.Purpose.SHARE:
            return
        for source in self.admission.admitted:
            if source.state is State.RUNNING and source.tokens[0] == request.prompt.tokens[0]:
                SequenceCache.commit(source.cache, source.computed)
