"""Tensor parallelism as the model sees it: which part is this rank's, and how the ranks join their results."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    expert_parallel: bool = False  # whole experts to each rank, instead of a slice of every expert

    def part(self, count: int, unit: int = 1) -> slice:
        """This rank's share of `count` things, each `unit` long. If they are fewer than the ranks, neighbours share."""
        first = count * self.rank // self.size
        return slice(first * unit, (first + max(1, count // self.size)) * unit)


class Group(Protocol[T]):
    """A node's ranks. All make the same calls in the same order, and each must get the same bits back."""

    def all_reduce(self, x: T) -> T:
        """The sum over the ranks. It may overwrite `x`."""

    def all_gather(self, x: T) -> T:
        """[row, width] -> [row, size * width], in the order of the ranks."""
