"""A scheduler for callers that need no token values, such as the simulator.

Between its first token, its block edges and its last token, a decoding sequence does the same in every step. It then
*coasts*: it is counted in each step's work but has no item, so that a step costs the same however many there are.
"""

import heapq
from collections.abc import Iterable
from itertools import count, filterfalse

from pdserve.common.steptime import Work
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.scheduler.sequence import Sequence
from pdserve.engine.step import Step

FILLER_TOKEN = 0


class CoastingScheduler(Scheduler):
    def __init__(self, lifecycle: SequenceLifecycle, max_tokens: int, max_items: int) -> None:
        super().__init__(lifecycle, max_tokens, max_items)
        self._steps = 0  # scheduled so far
        self._since: dict[Sequence, int] = {}
        self._keys = 0  # that the coasting sequences read in the next step
        self._due: list[tuple[int, int, int, Sequence]] = []  # a heap: until when, a tie-break, since when, who
        self._tickets = count()

    def schedule(self) -> Step | None:
        while self._due and self._due[0][0] <= self._steps:
            _, _, since, sequence = heapq.heappop(self._due)
            if self._since.get(sequence) == since:
                self.wake(sequence)
        step = super().schedule()
        if step is not None:
            self._pass(1)
            for item in step:
                if item.sampling:
                    self._let_coast(self.lifecycle.sequences[item.sequence])
        return step

    def unchanged_steps(self) -> int:
        """How many of the next steps have nothing but the coasting sequences, unless a command comes."""
        if not self._since or any(self.in_flight) or self.lifecycle.admission.has_waiting or self._ready():
            return 0
        return self._due[0][0] - self._steps

    def next_work(self) -> Work:
        """Of the next unchanged step. Each one after it has `sequences` more keys."""
        return Work(len(self._since), self._keys, 0.0, len(self._since))

    def advance(self, steps: int) -> None:
        """The same as scheduling and settling this many unchanged steps one by one."""
        work = self.next_work()
        for index in range(steps - min(steps, len(self.work)), steps):
            self.work.popleft()
            self.work.append(work._replace(keys=work.keys + index * work.sequences))
        self._note_decodes(work.sequences, work.keys + (steps - 1) * work.sequences)
        self._decode_tokens += (steps - 1) * work.sequences
        self._decode_keys += (steps - 1) * work.keys + (steps - 1) * (steps - 2) // 2 * work.sequences
        self._pass(steps)

    def length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + self._steps - self._since.get(sequence, self._steps)

    def wake(self, sequence: Sequence) -> None:
        """Brings a sequence up to date. It must come before anything else is done to one that may be coasting."""
        if (since := self._since.pop(sequence, None)) is not None:
            steps = self._steps - since
            sequence.tokens += [FILLER_TOKEN] * steps
            sequence.scheduled += steps
            sequence.computed += steps
            self._keys -= sequence.scheduled + 1

    def _let_coast(self, sequence: Sequence) -> None:
        has_blocks_until = len(sequence.blocks) * self._block_size
        steps = min(has_blocks_until, sequence.order.max_len - 2) - sequence.scheduled
        if steps > 1:
            self._since[sequence] = self._steps
            self._keys += sequence.scheduled + 1
            heapq.heappush(self._due, (self._steps + steps, next(self._tickets), self._steps, sequence))

    def _pass(self, steps: int) -> None:
        self._steps += steps
        self._keys += steps * len(self._since)

    def _grow(self, ready: list[Sequence]) -> bool:
        fits = len(self._since) + len(ready) <= min(self.max_items, self._max_tokens)
        if fits and super()._grow(ready):
            return True
        # Someone has to be left out or preempted, and the choice is among all.
        for sequence in list(self._since):
            self.wake(sequence)
        ready[:] = self._ready()
        return super()._grow(ready)

    def _listed(self) -> Iterable[Sequence]:
        return filterfalse(self._since.__contains__, self.lifecycle.admission.admitted)

    def _unlisted(self) -> tuple[int, int]:
        return len(self._since), self._keys
