"""Tensor parallelism as the model sees it: which part of each layer belongs to this rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    expert_parallel: bool = False  # Each rank has whole experts, instead of a slice of every expert.

    def indices(self, count: int) -> range:
        """Returns this rank's share of `count` things. If there are fewer than ranks, neighbouring ranks share one."""
        first = count * self.rank // self.size
        return range(first, first + max(1, count // self.size))

    def part(self, count: int, unit: int = 1) -> slice:
        """Returns `indices(count)` as a slice of an axis along which each thing is `unit` long."""
        indices = self.indices(count)
        return slice(indices.start * unit, indices.stop * unit)
