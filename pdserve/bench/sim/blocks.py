"""Spares the simulator the work on single blocks that cannot change its result by much."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival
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

    @classmethod
    def suiting(cls, arrivals: Sequence[Arrival]) -> "Blocks":
        """Chooses the largest blocks that suit these requests, and caches only if they have prefixes in common."""
        mean_length = fmean([arrival.input_len + arrival.output_len for arrival in arrivals] or [0])
        size = _MIN_BLOCK_SIZE
        while size < TOKENS_PER_HASH and 2 * size * _MIN_BLOCKS_PER_SEQUENCE <= mean_length:
            size *= 2
        return cls(size, caching=any(arrival.hash_ids for arrival in arrivals))

    def lifecycle(self, num_blocks: int, max_num_seqs: int) -> SequenceLifecycle:
        prefix_cache = PrefixCache(num_blocks, enabled=self.caching)
        if self.caching:
            return SequenceLifecycle(CacheManager(prefix_cache, self.size), max_num_seqs)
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
