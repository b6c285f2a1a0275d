"""Decides how many nodes each role should have, from what the nodes report. Pure."""

from dataclasses import dataclass

from pdcluster.counts import Counts


@dataclass(frozen=True)
class Slo:
    ttft_s: float
    gap_s: float


@dataclass(frozen=True)
class Decision:
    counts: Counts
    reason: str
    figures: dict[str, float]
