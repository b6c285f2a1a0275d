"""Records the load second by second, so that autoscale keeps nodes for bursts that new nodes would come too late for.

This module does no I/O, and is given the time.
"""

import math
from collections import deque
from itertools import takewhile
from typing import NamedTuple

# A burst is remembered for this many times as long as a node takes to start. The slower the start, the more it costs
# to have given up a node.
_STARTS_REMEMBERED = 10
# The nodes must suffice for this share of the remembered work. The rest is the peaks of bursts, which would need many
# nodes for little work.
_SHARE_COVERED = 0.85
_UPDATE_INTERVAL_S = 5.0


class _Sample(NamedTuple):
    at: float
    busy_nodes: float  # How many nodes the work that arrived would keep busy.


class Bursts:
    def __init__(self, max_memory_s: float) -> None:
        self._max_memory_s = max_memory_s
        self.nodes_needed = 0.0  # How many nodes would have kept up with the remembered bursts.
        self._samples: deque[_Sample] = deque()
        self._updated_at = -math.inf

    def add(self, now: float, busy_nodes: float, startup_s: float) -> None:
        self._samples.append(_Sample(now, busy_nodes))
        memory_s = min(_STARTS_REMEMBERED * startup_s, self._max_memory_s)
        while self._samples[0].at < now - memory_s:
            self._samples.popleft()
        if now - self._updated_at >= _UPDATE_INTERVAL_S:
            self._updated_at = now
            self.nodes_needed = _level_that_covers([sample.busy_nodes for sample in self._samples], _SHARE_COVERED)

    def mean_since(self, moment: float) -> float:
        """The mean number of busy nodes from `moment` on."""
        recent = takewhile(lambda sample: sample.at >= moment, reversed(self._samples))
        loads = [sample.busy_nodes for sample in recent]
        return sum(loads) / len(loads) if loads else 0.0


def _level_that_covers(loads: list[float], share: float) -> float:
    """The lowest level at which the loads, each clipped to that level, still add up to `share` of their sum."""
    wanted_sum = share * sum(loads)
    unclipped_sum = 0.0
    for index, load in enumerate(sorted(loads)):
        num_clipped = len(loads) - index
        if unclipped_sum + num_clipped * load >= wanted_sum:
            return (wanted_sum - unclipped_sum) / num_clipped
        unclipped_sum += load
    return 0.0
