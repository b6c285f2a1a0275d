"""Cache groups: all that the scheduler and the KV pool need to know about a model's layers."""

from dataclasses import dataclass
from typing import Protocol

from pdserve.common.arithmetic import ceil_div


class Retention(Protocol):
    """Says which blocks of its past a sequence must keep."""

    def needed(self, position: int, block_size: int) -> range:
        """Returns the indices, in a sequence's block table, of the blocks needed to go on from `position`."""


@dataclass(frozen=True)
class Full:
    """Full attention reads every earlier token, so a sequence keeps all of its blocks."""

    def needed(self, position: int, block_size: int) -> range:
        return range(ceil_div(position, block_size))


@dataclass(frozen=True)
class LayerCache:
    """What one layer stores for each token, on one rank."""

    shards: range  # The model's KV heads that this rank holds. A loan between unequal ranks is split by them.
    values_per_shard: int  # For attention, this is a key and a value.
    retention: Retention


@dataclass(frozen=True)
class CacheGroup:
    """Layers whose caches are alike. They share one block table, and a block holds a page of each layer."""

    layers: tuple[int, ...]
    cache: LayerCache

    def block_bytes(self, block_size: int, value_bytes: int) -> int:
        values_per_token = len(self.cache.shards) * self.cache.values_per_shard
        return len(self.layers) * block_size * values_per_token * value_bytes
