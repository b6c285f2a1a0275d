"""A scheduler that fills what a step has to spare with drafts.

It makes each step by the one rule, and then lengthens its decodes. A decode whose drafts were right is settled as the
single steps that it stood for, so stops, the cache and all else see only tokens that count.
"""

import math
from collections import deque

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Logprobs
from pdserve.common.steptime import Work, step_budget_s
from pdserve.engine import messages as m
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.speculation.base import Speculation
from pdserve.engine.speculation.draft_time import DraftTime, Extra, Offer, allot, with_drafts
from pdserve.engine.speculation.odds import Guesser, Odds
from pdserve.engine.step import MAX_DRAFTS, ScheduledSequence, Step, StepOutput

# A model's drafts cost a pass to make, so while they seem useless they are asked for only this often.
_PROBE_STEPS = 64
# After so many steps in a row with drafts, one has none, so that its time stays known.
_LONGEST_RUN = 128

_Rows = list[tuple[ScheduledSequence, Sequence]]


class DraftingScheduler(Scheduler):
    def __init__(self, lifecycle: SequenceLifecycle, max_tokens: int, max_items: int, speculation: Speculation) -> None:
        super().__init__(lifecycle, max_tokens, max_items)
        self._speculation = speculation
        self._guessers: dict[int, Guesser] = {}
        self._odds = Odds()
        self._draft_time = DraftTime()
        self._extras: deque[tuple[Extra, float]] = deque()  # of the steps in flight, with their decodes' time
        self._steps_to_probe = self._run = 0
        self._drafts = self._draft_tokens = 0
        self._accepted = [0] * speculation.tokens

    def admit(self) -> None:
        super().admit()
        for ended in self._guessers.keys() - self.lifecycle.sequences.keys():
            del self._guessers[ended]

    def schedule(self) -> Step | None:
        # Nothing can follow drafts until it is known how many were right, or what the next ones are.
        if self._extras and any(self._extras[-1][0]):
            return None
        if (step := super().schedule()) is not None:
            self._draft_time.relax()
            self._add_drafts(step)
            self._run = self._run + 1 if any(self._extras[-1][0]) else 0
        return step

    def finish(self, outcome: StepOutput, duration_s: float | None = None) -> None:
        extra, step_s = self._extras.popleft()
        if not any(extra):
            super().finish(outcome, duration_s)
            return
        duration_s = duration_s and self._learn(extra, step_s, duration_s)
        singles: Step = []
        tokens = list[int]()
        logprobs = dict[int, Logprobs]()
        first = 0
        for item in self.in_flight[0]:
            samples = outcome.tokens[first : first + len(item.sampled)]
            parts = self._unroll(item, samples, outcome.drafts.get(item.sequence)) if samples else [item]
            for number, token in enumerate(samples[: len(parts)], first):
                if number in outcome.logprobs:
                    logprobs[len(tokens)] = outcome.logprobs[number]
                tokens.append(token)
            singles += parts
            first += len(samples)
        self.in_flight[0] = singles
        self.settle(tokens, duration_s, logprobs)

    def load(self) -> m.Load:
        load = super().load()
        load.drafts = self._drafts
        load.draft_tokens = self._draft_tokens
        load.accepted_drafts = list(self._accepted)
        return load

    def _learn(self, extra: Extra, step_s: float, duration_s: float) -> float | None:
        """Returns what the step-time model is to be told. If both learned from a step, drafts could seem free."""
        work = self.work[0]
        surcharge_s = self._draft_time.surcharge_s(self.step_time, step_s, extra)
        if work.tokens > work.sequences + extra.drafts:  # It has chunks.
            return max(duration_s - surcharge_s, duration_s / 4)
        error_s = duration_s - surcharge_s - self.step_time.predict_s(work)
        self._draft_time.observe(self.step_time, step_s, extra, error_s)
        return None

    def _add_drafts(self, step: Step) -> None:
        sequences = self.lifecycle.sequences
        speculation = self._speculation
        for item in step if speculation.in_model else ():
            if not item.sampling:
                item.following = sequences[item.sequence].tokens[item.end]
        rows = [(item, sequences[item.sequence]) for item in step if item.sampling]
        if not 0 < len(rows) <= speculation.max_batch or self._run >= _LONGEST_RUN:
            self._extras.append((Extra(), 0.0))
            return
        model = self.step_time
        step_s = model.predict_s(Work(len(rows), sum([item.end for item, _ in rows]), 0.0, len(rows)))
        wanted = self._plan_proposals(rows, step_s) if speculation.in_model else [0] * len(rows)
        self._attach(rows, step_s, max(wanted))
        for (item, sequence), count in zip(rows, wanted, strict=True):
            if count:  # The next step checks them after one more token.
                item.propose = max(0, self._reach(sequence, item.end + 1 + count) - item.end - 1)
        keys = sum([item.drafts * item.end for item, _ in rows])
        extra = Extra(sum([item.drafts for item, _ in rows]), keys, max([item.propose for item, _ in rows]))
        self._extras.append((extra, step_s))
        if extra.drafts:
            self.work[-1] = with_drafts(self.work[-1], extra)
            step.sort(key=lambda item: (len(item.tokens) > 1, not item.drafts))

    def _plan_proposals(self, rows: _Rows, step_s: float) -> list[int]:
        """How many drafts to ask the model for: those that a step like this one would check."""
        depths = range(self._speculation.tokens)
        self._steps_to_probe = self._steps_to_probe - 1
        probes = self._steps_to_probe < 0
        if probes:
            self._steps_to_probe = _PROBE_STEPS
        offers = [
            Offer([1.0] * len(depths) if probes else self._guesser(item).chances(depths), item.end) for item, _ in rows
        ]
        return allot(offers, len(rows), self._room(), lambda *extra: self._time_s(step_s, Extra(*extra)))

    def _attach(self, rows: _Rows, step_s: float, passes: int) -> None:
        offered: list[tuple[ScheduledSequence, Sequence, list[int]]] = []
        offers = []
        for item, sequence in rows:
            if len(item.tokens) == 1:
                # If its input is still on the device, the first guess stands for that.
                skipped = item.end - len(sequence.tokens)
                drafts, chances = self._guesser(item).guess(sequence.tokens, skipped + self._speculation.tokens)
                if chances := chances[skipped : skipped + sequence.order.max_len - 1 - item.end]:
                    offered.append((item, sequence, drafts[skipped:]))
                    offers.append(Offer(chances, item.end))
        if not offers:
            return
        counts = allot(offers, len(rows), self._room(), lambda n, keys, _: self._time_s(step_s, Extra(n, keys, passes)))
        for (item, sequence, drafts), count in zip(offered, counts, strict=True):
            if count:
                item.drafts = sequence.checkable = self._reach(sequence, item.end + count) - item.end
                item.tokens = item.tokens + drafts[: item.drafts]

    def _room(self) -> int:
        return min(MAX_DRAFTS, self._max_tokens - self.work[-1].tokens)

    def _time_s(self, step_s: float, extra: Extra) -> float:
        """Of the newest step's decodes with so much more. Chunks come first, and leave what they do of the gap."""
        model = self.step_time
        work = self.work[-1]
        gap_target_s = self.lifecycle.gap_target_s
        whole_s = model.predict_s(with_drafts(work, extra)) + self._draft_time.surcharge_s(model, step_s, extra)
        if gap_target_s and any(extra) and whole_s > step_budget_s(gap_target_s, self.lifecycle.overrun_s):
            return math.inf
        return step_s + whole_s - model.predict_s(work)

    def _reach(self, sequence: Sequence, end: int) -> int:
        """How far toward `end` it can compute. It takes blocks only while the others have one each to grow by."""
        pool = self._cache.pool
        end = min(end, sequence.order.max_len - 1)
        missing = ceil_div(end, self._block_size) - len(sequence.blocks)
        if 0 < missing <= pool.num_available - self.work[-1].sequences:
            sequence.blocks += pool.take(missing)
        return min(end, len(sequence.blocks) * self._block_size)

    def _guesser(self, item: ScheduledSequence) -> Guesser:
        if not (guesser := self._guessers.get(item.sequence)):
            guesser = self._guessers[item.sequence] = Guesser(self._speculation.drafter(), self._odds)
        return guesser

    def _unroll(self, item: ScheduledSequence, samples: list[int], proposed: list[int] | None) -> Step:
        """An item for each of its samples that counts."""
        sequence = self.lifecycle.sequences[item.sequence]
        right = item.accepted(samples)
        if sequence.drops_sample or sequence.state is State.ENDED:
            accepted = 0
            proposed = None
        else:
            stops = sequence.order.stop_token_ids
            accepted = min(right, sequence.checkable, *(n for n, token in enumerate(samples) if token in stops))
            self._count(item, accepted)
        end = item.end - item.drafts
        if proposed and accepted == right:
            self._guesser(item).drafter.take(end + accepted + 1, proposed)
        sequence.busy += accepted
        sequence.samples_in_flight += accepted
        sequence.scheduled += accepted
        first = ScheduledSequence(item.sequence, item.start, item.tokens[: end - item.start], [], item.sampling)
        return [
            first,
            *(ScheduledSequence(item.sequence, end + n, [samples[n]], [], item.sampling) for n in range(accepted)),
        ]

    def _count(self, item: ScheduledSequence, accepted: int) -> None:
        self._drafts += item.drafts > 0
        self._draft_tokens += item.drafts
        for index in range(accepted):
            self._accepted[index] += 1
            # The planner sizes for a load at which drafting has backed off, so each token counts as a decode.
            self._decode_tokens += 1
            self._decode_keys += item.start + 2 + index
