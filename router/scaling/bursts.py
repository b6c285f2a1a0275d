"""Remembers the load second by second, so that autoscale keeps nodes for bursts that new ones would miss. Pure."""

import math
from collections import deque
from itertools import takewhile

# A burst is remembered for this many times as long as a node takes to start. The slower the start, the more it costs
# to have given up a node.
_STARTS_REMEMBERED = 10
_MAX_MEMORY_S = 3600.0
# The nodes suffice for this share of the remembered work. The rest is the tips of bursts, which need many for little.
_SHARE_COVERED = 0.85
_REVIEW_INTERVAL_S = 5.0


class Bursts:
    def __init__(self) -> None:
        self._loads: deque[tuple[float, float]] = deque()  # when, and how many nodes the work that came would keep busy
        self._nodes = 0.0
        self._reviewed_at = -math.inf

    def add(self, now: float, busy_nodes: float, startup_s: float) -> None:
        self._loads.append((now, busy_nodes))
        while self._loads[0][0] < now - min(_STARTS_REMEMBERED * startup_s, _MAX_MEMORY_S):
            self._loads.popleft()
        if now - self._reviewed_at >= _REVIEW_INTERVAL_S:
            self._reviewed_at = now
            self._nodes = _level_that_covers([load for _, load in self._loads], _SHARE_COVERED)

    @property
    def nodes(self) -> float:
        """How many would have kept up with the remembered bursts."""
        return self._nodes

    def mean_since(self, moment: float) -> float:
        loads = [load for _, load in takewhile(lambda each: each[0] >= moment, reversed(self._loads))]
        return sum(loads) / len(loads) if loads else 0.0


def _level_that_covers(loads: list[float], share: float) -> float:
    """The least level at which the loads, each cut off at that level, still come to `share` of their sum."""
    wanted = share * sum(loads)
    below = 0.0
    for index, load in enumerate(sorted(loads)):
        cut_off = len(loads) - index
        if below + cut_off * load >= wanted:
            return (wanted - below) / cut_off
        below += load
    return 0.0
