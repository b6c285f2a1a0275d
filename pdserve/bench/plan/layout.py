"""The ways to give roles to a number of nodes."""

from dataclasses import dataclass
from enum import StrEnum

from pdserve.common.counts import Counts
from pdserve.common.settings import Role

# The time to compare layouts grows with the square of the nodes. A larger cluster is simulated as this many nodes
# under their share of its load, which understates it a little, since more nodes even out each other's bursts.
MAX_SIMULATED_NODES = 16


class Kind(StrEnum):
    MIXED = "mixed"
    SPLIT = "split"
    PLANNER = "planner"


@dataclass(frozen=True)
class Layout:
    kind: Kind
    nodes: int
    simulated_prefill: int = 0  # How many of the simulated nodes prefill, in a split.

    @property
    def scale(self) -> float:
        """How many nodes each simulated one stands for."""
        return max(1.0, self.nodes / MAX_SIMULATED_NODES)

    @property
    def counts(self) -> Counts:
        """The counts to deploy. The planner starts from all mixed."""
        return self._counts(self.nodes, round(self.simulated_prefill * self.scale))

    @property
    def simulated_counts(self) -> Counts:
        return self._counts(min(self.nodes, MAX_SIMULATED_NODES), self.simulated_prefill)

    @property
    def name(self) -> str:
        if self.kind is Kind.SPLIT:
            return f"prefill={self.counts[Role.PREFILL]} decode={self.counts[Role.DECODE]}"
        return "all mixed" if self.kind is Kind.MIXED else "planner"

    def _counts(self, nodes: int, prefill: int) -> Counts:
        if self.kind is Kind.SPLIT:
            return {Role.PREFILL: prefill, Role.DECODE: nodes - prefill, Role.MIXED: 0}
        return {Role.PREFILL: 0, Role.DECODE: 0, Role.MIXED: nodes}


def alternatives(nodes: int) -> list[Layout]:
    """Every layout but all mixed, with the planner first. A single node has no alternative."""
    splits = [Layout(Kind.SPLIT, nodes, prefill) for prefill in range(1, min(nodes, MAX_SIMULATED_NODES))]
    return [Layout(Kind.PLANNER, nodes), *splits] if splits else []
