"""Measures how much later than planned a node's tokens reach this router. It does no I/O, and is given the time.

A node plans each step from a model. The step may take longer, and its tokens then pass through two processes and a
network. The router tells the node the resulting overrun, and the node shortens its steps by it.
"""

from collections import deque

# One long gap makes an answer of up to 100 tokens miss the SLO, so the worst overrun in that many steps is what counts.
_STEPS_PER_WINDOW = 100
_WINDOWS_KEPT = 32
# One window in this many may be worse than the estimate, so that a single stall of the host does not set it.
_WINDOWS_PER_OUTLIER = 12


class Overruns:
    def __init__(self) -> None:
        self.usual_worst_s = 0.0  # The estimate that the node is told.
        self._worst_of_windows_s: deque[float] = deque(maxlen=_WINDOWS_KEPT)
        self._worst_s = 0.0
        self._steps = 0
        self._attempt = 0
        self._arrived_at = 0.0

    def note_arrival(self, now: float, attempt: int, planned_s: float) -> None:
        """Takes the first token of a message. Its ITL is known only if the previous message began with its stream."""
        if attempt == self._attempt:
            self.add(now - self._arrived_at - planned_s)
        self._attempt = attempt
        self._arrived_at = now

    def add(self, overrun_s: float) -> None:
        if overrun_s > self._worst_s:
            self._worst_s = overrun_s
        self._steps += 1
        if self._steps == _STEPS_PER_WINDOW:
            self._worst_of_windows_s.append(self._worst_s)
            self._worst_s = 0.0
            self._steps = 0
            worst_first = sorted(self._worst_of_windows_s, reverse=True)
            self.usual_worst_s = worst_first[len(worst_first) // _WINDOWS_PER_OUTLIER]
