"""Spares the simulator the work on single blocks that cannot change its result by much."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival
from pdserve.engine import messages as m
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.scheduler import sequence as s
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle

_LEAST_SIZE = 16
_BLOCKS_A_SEQUENCE = 16  # at least, so that the unused end of the last is at most 3% of the KV


@dataclass(frozen=True)
class Blocks:
    size: int
    caching: bool

    @classmethod
    def suiting(cls, arrivals: Sequence[Arrival]) -> "Blocks":
        length = fmean([arrival.input_len + arrival.output_len for arrival in arrivals] or [0])
        size = _LEAST_SIZE
        while size < TOKENS_PER_HASH and 2 * size * _BLOCKS_A_SEQUENCE <= length:
            size *= 2
        return cls(size, caching=any(arrival.hash_ids for arrival in arrivals))

    def lifecycle(self, num_blocks: int, max_num_seqs: int) -> SequenceLifecycle:
        kind = SequenceLifecycle if self.caching else _HashingOnDemand
        return kind(PrefixCache(num_blocks, enabled=self.caching), self.size, max_num_seqs)


class _HashingOnDemand(SequenceLifecycle):
    """Where no two prompts share a prefix, only a migration looks for a block by its hash."""

    def submit(self, order: m.Submit) -> None:
        super().submit(order)
        if order.purpose is not m.Purpose.SHARE:
            self.sequences[order.id].hashes = [b""] * (len(order.tokens) // self.block_size)
            return
        for source in self.admission.admitted:
            if source.state is s.State.RUNNING and source.tokens[0] == order.tokens[0]:
                source.hashes = []
                source.published = 0
                super().advanced(source)

    def advanced(self, sequence: s.Sequence) -> None:
        sequence.published = sequence.computed // self.block_size
        super().advanced(sequence)
