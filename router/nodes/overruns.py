"""How much later than planned a node's tokens reach this router. Pure.

A node plans a step from a model. The step may take longer, and its tokens then pass through two processes and a
network. The node is told the overrun that comes of all this, and shortens its steps by it.
"""

from collections import deque

# One long gap fails an answer of up to 100 tokens, so what counts is the worst overrun in that many steps.
_STEPS_PER_BLOCK = 100
_BLOCKS_KEPT = 32
# One block in this many may be worse than the estimate. Otherwise a single stall of the host would set it.
_BLOCKS_PER_OUTLIER = 12


class Overruns:
    def __init__(self) -> None:
        self.usual_worst_s = 0.0
        self._worst_of_blocks_s: deque[float] = deque(maxlen=_BLOCKS_KEPT)
        self._worst_s = 0.0
        self._steps = 0
        self._attempt = 0
        self._arrived_at = 0.0

    def note_arrival(self, now: float, attempt: int, planned_s: float) -> None:
        """Takes the first token of a message. Its gap is known if the message before began with the same stream."""
        if attempt == self._attempt:
            self.add(now - self._arrived_at - planned_s)
        self._attempt = attempt
        self._arrived_at = now

    def add(self, overrun_s: float) -> None:
        if overrun_s > self._worst_s:
            self._worst_s = overrun_s
        self._steps += 1
        if self._steps == _STEPS_PER_BLOCK:
            self._worst_of_blocks_s.append(self._worst_s)
            self._worst_s = 0.0
            self._steps = 0
            worst_first = sorted(self._worst_of_blocks_s, reverse=True)
            self.usual_worst_s = worst_first[len(worst_first) // _BLOCKS_PER_OUTLIER]
