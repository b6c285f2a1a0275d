"""Decides how many nodes each role should have, from what the nodes report. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdcluster.counts import Counts
from router.view import NodeView


@dataclass(frozen=True)
class Slo:
    ttft_s: float
    gap_s: float


@dataclass(frozen=True)
class Decision:
    counts: Counts
    reason: str
    figures: dict[str, float]


class Planner:
    def __init__(self, slo: Slo, minimums: Counts, *, strict: bool = False) -> None:
        self.minimums = minimums

    def decide(
        self,
        nodes: list[NodeView],
        counts: Counts,
        now: float,
        total: range | None = None,
        others: Sequence[NodeView] = (),
    ) -> Decision | None:
        return None
