"""The simulator's scheduler, which skips the work for sequences whose token values do not matter.

Between its first token, the ends of its blocks, the point where it fills its window and its last token, a decoding
sequence does the same in every step. It then *coasts*: it counts in each step's work but has no item, so a step costs
the same however many sequences coast.
"""

import heapq
from itertools import count, filterfalse
from typing import NamedTuple

from pdserve.common.steptime import Work
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.step import ScheduledSequence, Step

FILLER_TOKEN = 0


class _WakeUp(NamedTuple):
    step: int
    tie_breaker: int
    coasting_since: int
    sequence: Sequence


class CoastingScheduler(Scheduler):
    def __init__(self, lifecycle: SequenceLifecycle, max_step_tokens: int, max_num_seqs: int) -> None:
        super().__init__(lifecycle, max_step_tokens, max_num_seqs)
        self._num_steps = 0  # The number of steps scheduled so far.
        self._coasting_since: dict[Sequence, int] = {}
        self._coasting_keys = 0  # The coasting sequences read this many keys in the next step.
        self.key_growth = 0  # They read this many more in each step after it.
        self._wake_ups: list[_WakeUp] = []  # A heap.
        self._tie_breakers = count()

    def schedule(self) -> Step | None:
        while self._wake_ups and self._wake_ups[0].step <= self._num_steps:
            wake_up = heapq.heappop(self._wake_ups)
            if self._coasting_since.get(wake_up.sequence) == wake_up.coasting_since:
                self.wake(wake_up.sequence)
        ready = self._ready_with_blocks()
        if ready is None or not (ready or self._coasting_since):
            return None
        step = self._make_step(ready)
        self._count_steps(1)
        for item in step:
            if item.sampling:
                self._let_coast(self.lifecycle.sequences[item.sequence])
        return step

    def unchanged_steps(self) -> int:
        """Returns how many of the next steps have only the coasting sequences, unless a command comes."""
        if not self._coasting_since or any(self.in_flight) or self.lifecycle.admission.has_waiting or self._ready():
            return 0
        return self._wake_ups[0].step - self._num_steps

    def next_work(self) -> Work:
        """Returns the work of the next unchanged step. Each step after it has `key_growth` more keys."""
        return self._decode_work([])

    def advance(self, steps: int) -> None:
        """Does the same as scheduling and settling this many unchanged steps one by one."""
        work = self.next_work()
        for index in range(steps - min(steps, len(self.work)), steps):
            self.work.popleft()
            self.work.append(work._replace(keys=work.keys + index * self.key_growth))
        earlier_steps = steps - 1
        self._note_decodes(work._replace(keys=work.keys + earlier_steps * self.key_growth))
        self._decode_tokens += earlier_steps * work.sequences
        self._decode_keys += earlier_steps * work.keys + earlier_steps * (earlier_steps - 1) // 2 * self.key_growth
        self._count_steps(steps)

    def length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + self._num_steps - self._coasting_since.get(sequence, self._num_steps)

    def wake(self, sequence: Sequence) -> None:
        """Brings a sequence up to date. Call this before doing anything else to one that may be coasting."""
        since = self._coasting_since.pop(sequence, None)
        if since is None:
            return
        steps = self._num_steps - since
        start = sequence.scheduled
        tokens = [FILLER_TOKEN] * steps
        if tokens and self.lifecycle.cache.shape.state_blocks:
            # The steps have overwritten the state in place, just as one chunk of their tokens would.
            sequence.cache.describe(ScheduledSequence(sequence.request.id, start, tokens, sequence.cache.blocks))
        sequence.tokens += tokens
        sequence.scheduled += steps
        sequence.computed += steps
        self._coasting_keys -= self.step_time.counter.keys(sequence.scheduled, 1)
        self.key_growth -= self._growth_at(start)

    def _let_coast(self, sequence: Sequence) -> None:
        counter = self.step_time.counter
        start = sequence.scheduled
        end = min(sequence.cache.capacity, sequence.request.max_len - 2)
        if start < counter.window - 1:
            end = min(end, counter.window - 1)
        steps = end - start
        if steps > 1:
            now = self._num_steps
            self._coasting_since[sequence] = now
            self._coasting_keys += counter.keys(start, 1)
            self.key_growth += self._growth_at(start)
            heapq.heappush(self._wake_ups, _WakeUp(now + steps, next(self._tie_breakers), now, sequence))

    def _growth_at(self, position: int) -> int:
        counter = self.step_time.counter
        return counter.has_full + (counter.window_blocks if position < counter.window - 1 else 0)

    def _count_steps(self, steps: int) -> None:
        self._num_steps += steps
        self._coasting_keys += steps * self.key_growth

    def _running(self) -> list[Sequence]:
        awake = filterfalse(self._coasting_since.__contains__, self.lifecycle.admission.admitted)
        return [sequence for sequence in awake if sequence.state is State.RUNNING]

    def _decode_work(self, decoding: list[Sequence]) -> Work:
        awake = super()._decode_work(decoding)
        num_decodes = awake.sequences + len(self._coasting_since)
        return Work(num_decodes, awake.keys + self._coasting_keys, 0.0, num_decodes)

    def _grow(self, ready: list[Sequence]) -> bool:
        fits_step = len(self._coasting_since) + len(ready) <= min(self._max_num_seqs, self._max_step_tokens)
        if fits_step and super()._grow(ready):
            return True
        # Some sequence has to be left out or preempted, and that choice is among all of them.
        for sequence in list(self._coasting_since):
            self.wake(sequence)
        ready[:] = self._ready()
        return super()._grow(ready)
