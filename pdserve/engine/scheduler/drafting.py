"""A scheduler that fills what a step has to spare with drafts.

It makes each step as `Scheduler` does, and then lengthens its decodes. A decode whose drafts were right is settled as
the single steps that it stood for, so stop tokens and the cache see only accepted tokens.
"""

from collections import deque
from typing import NamedTuple

from pdserve.common.sampling import Logprobs
from pdserve.common.steptime import Work, step_budget_s
from pdserve.engine import messages
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.speculation.acceptance import AcceptanceRates, ScoredDrafter
from pdserve.engine.speculation.base import Speculation
from pdserve.engine.speculation.draft_time import DraftTime, DraftWork, Offer, allot, with_drafts
from pdserve.engine.step import MAX_DRAFTS, ScheduledSequence, Step, StepOutput

# A proposer's drafts cost a forward pass to make. While they seem useless, they are asked for only this often.
_PROBE_INTERVAL_STEPS = 64
# After this many steps in a row with drafts, one step has none, so that the time of a plain step stays known.
_MAX_STEPS_WITH_DRAFTS = 128

# The items of a step that sample, with their sequences.
_Rows = list[tuple[ScheduledSequence, Sequence]]


class _StepDrafts(NamedTuple):
    work: DraftWork
    decodes_s: float  # The predicted time of the step's decodes, without their drafts.


class DraftingScheduler(Scheduler):
    def __init__(
        self, lifecycle: SequenceLifecycle, max_step_tokens: int, max_num_seqs: int, speculation: Speculation
    ) -> None:
        super().__init__(lifecycle, max_step_tokens, max_num_seqs)
        self.draft_time = DraftTime()
        self._speculation = speculation
        self._drafters: dict[int, ScoredDrafter] = {}
        self._acceptance = AcceptanceRates()
        self._drafts_in_flight: deque[_StepDrafts] = deque()
        self._steps_until_probe = 0
        self._steps_with_drafts = 0
        # These are totals since the start, for the metrics.
        self._drafts = 0
        self._draft_tokens = 0
        self._accepted_by_depth = [0] * speculation.tokens

    def admit(self) -> None:
        super().admit()
        for ended in self._drafters.keys() - self.lifecycle.sequences.keys():
            del self._drafters[ended]

    def schedule(self) -> Step | None:
        # No step can follow drafts until it is known how many were right, and what the next ones are.
        if self._drafts_in_flight and any(self._drafts_in_flight[-1].work):
            return None
        step = super().schedule()
        if step is None:
            return None
        self.draft_time.relax()
        drafts = self._add_drafts(step)
        self._drafts_in_flight.append(drafts)
        self._steps_with_drafts = self._steps_with_drafts + 1 if any(drafts.work) else 0
        return step

    def finish(self, output: StepOutput, duration_s: float | None = None) -> None:
        drafts = self._drafts_in_flight.popleft()
        if not any(drafts.work):
            super().finish(output, duration_s)
            return
        if duration_s:
            duration_s = self._observe(drafts, duration_s)
        single_steps: Step = []
        tokens: list[int] = []
        logprobs: dict[int, Logprobs] = {}
        first_sample = 0
        for item in self.in_flight[0]:
            samples = output.tokens[first_sample : first_sample + len(item.sampled)]
            accepted = self._unroll(item, samples, output.drafts.get(item.sequence)) if samples else [item]
            for sample_index, token in enumerate(samples[: len(accepted)], first_sample):
                if sample_index in output.logprobs:
                    logprobs[len(tokens)] = output.logprobs[sample_index]
                tokens.append(token)
            single_steps += accepted
            first_sample += len(samples)
        self.in_flight[0] = single_steps
        self.settle(tokens, duration_s, logprobs)

    def load(self) -> messages.Load:
        load = super().load()
        load.drafts = self._drafts
        load.draft_tokens = self._draft_tokens
        load.accepted_drafts = list(self._accepted_by_depth)
        return load

    def _observe(self, drafts: _StepDrafts, duration_s: float) -> float | None:
        """Lets `draft_time` learn from a step, or else returns the duration that `step_time` should learn from.

        If both models learned from the same step, drafts could come to seem free.
        """
        work = self.work[0]
        surcharge_s = self.draft_time.surcharge_s(self.step_time, drafts.decodes_s, drafts.work)
        has_chunks = work.tokens > work.sequences + drafts.work.drafts
        if has_chunks:
            return max(duration_s - surcharge_s, duration_s / 4)
        error_s = duration_s - surcharge_s - self.step_time.predict_s(work)
        self.draft_time.observe(self.step_time, drafts.decodes_s, drafts.work, error_s)
        return None

    def _add_drafts(self, step: Step) -> _StepDrafts:
        sequences = self.lifecycle.sequences
        speculation = self._speculation
        if speculation.in_model:
            for item in step:
                if not item.sampling:
                    item.following = sequences[item.sequence].tokens[item.end]
        rows = [(item, sequences[item.sequence]) for item in step if item.sampling]
        if not 0 < len(rows) <= speculation.disable_by_batch_size or self._steps_with_drafts >= _MAX_STEPS_WITH_DRAFTS:
            return _StepDrafts(DraftWork(), 0.0)

        keys = self.step_time.counter.decode_keys([item.end - 1 for item, _ in rows])
        decodes_s = self.step_time.predict_s(Work(len(rows), keys, 0.0, len(rows)))
        proposal_lengths = self._plan_proposals(rows, decodes_s) if speculation.in_model else [0] * len(rows)
        self._attach_drafts(rows, decodes_s, passes=max(proposal_lengths))
        for (item, sequence), length in zip(rows, proposal_lengths, strict=True):
            if length:  # The next step checks the proposal after one more token.
                next_end = item.end + 1
                wanted_end = min(next_end + length, sequence.request.max_len - 1)
                item.propose = max(0, sequence.cache.extend(wanted_end, headroom=self._headroom()) - next_end)
        work = DraftWork(
            drafts=sum([item.drafts for item, _ in rows]),
            keys=sum([item.drafts * self._keys(item) for item, _ in rows if item.drafts]),
            passes=max([item.propose for item, _ in rows]),
        )
        if work.drafts:
            self.work[-1] = with_drafts(self.work[-1], work)
            step.sort(key=lambda item: (len(item.tokens) > 1, not item.drafts))
        return _StepDrafts(work, decodes_s)

    def _plan_proposals(self, rows: _Rows, decodes_s: float) -> list[int]:
        """Returns how many drafts to ask the proposer for: as many as a step like this one would check."""
        depths = range(self._speculation.tokens)
        self._steps_until_probe -= 1
        is_probe = self._steps_until_probe < 0
        if is_probe:
            self._steps_until_probe = _PROBE_INTERVAL_STEPS
        offers = []
        for item, _ in rows:
            chances = [1.0] * len(depths) if is_probe else self._drafter(item).chances(depths)
            offers.append(Offer(chances, self._keys(item)))
        return allot(offers, len(rows), self._max_drafts(), lambda work: self._time_s(decodes_s, work))

    def _attach_drafts(self, rows: _Rows, decodes_s: float, *, passes: int) -> None:
        """Appends drafts to the decodes' tokens. `passes` counts the step's forward passes of the MTP layer."""
        candidates: list[tuple[ScheduledSequence, Sequence, list[int]]] = []
        offers = []
        for item, sequence in rows:
            if len(item.tokens) > 1:
                continue
            # If the item's input token is still on the device, the first guess stands for that token.
            skipped = item.end - len(sequence.tokens)
            drafts, chances = self._drafter(item).guess(sequence.tokens, skipped + self._speculation.tokens)
            tokens_left = sequence.request.max_len - 1 - item.end
            chances = chances[skipped : skipped + tokens_left]
            if chances:
                candidates.append((item, sequence, drafts[skipped:]))
                offers.append(Offer(chances, self._keys(item)))
        if not offers:
            return

        def time_s(work: DraftWork) -> float:
            return self._time_s(decodes_s, DraftWork(work.drafts, work.keys, passes))

        counts = allot(offers, len(rows), self._max_drafts(), time_s)
        for (item, sequence, drafts), count in zip(candidates, counts, strict=True):
            if count:
                item.drafts = sequence.cache.add_drafts(item, count, headroom=self._headroom())
                item.tokens = item.tokens + drafts[: item.drafts]
                sequence.checkable = item.drafts

    def _keys(self, item: ScheduledSequence) -> int:
        """Returns the keys that the item's last token reads."""
        return self.step_time.counter.keys(item.end - 1, 1)

    def _max_drafts(self) -> int:
        return max(0, min(MAX_DRAFTS, self._max_step_tokens - self.work[-1].tokens))

    def _time_s(self, decodes_s: float, draft_work: DraftWork) -> float:
        """Returns the time of the newest step's decodes with these drafts, within the ITL time left by chunks."""
        itl_target_s = self.lifecycle.itl_target_s
        limit_s = step_budget_s(itl_target_s, self.lifecycle.overrun_s) if itl_target_s else None
        return decodes_s + self.draft_time.added_s(self.step_time, self.work[-1], decodes_s, draft_work, limit_s)

    def _headroom(self) -> int:
        """Drafts leave each of the step's sequences a page to grow by."""
        return self.work[-1].sequences * self.lifecycle.cache.shape.blocks_per_page

    def _drafter(self, item: ScheduledSequence) -> ScoredDrafter:
        drafter = self._drafters.get(item.sequence)
        if drafter is None:
            drafter = ScoredDrafter(self._speculation.drafter(), self._acceptance)
            self._drafters[item.sequence] = drafter
        return drafter

    def _unroll(self, item: ScheduledSequence, samples: list[int], proposal: list[int] | None) -> Step:
        """Splits a decode with drafts into one single-token decode for each accepted sample."""
        sequence = self.lifecycle.sequences[item.sequence]
        end_without_drafts = item.end - item.drafts
        accepted = 0
        if not sequence.drops_sample and sequence.state is not State.ENDED:
            right = item.accepted(samples)
            stops = [index for index, token in enumerate(samples) if token in sequence.request.stop_token_ids]
            accepted = min(right, sequence.checkable, *stops)
            self._count_drafts(item, accepted)
            # The proposal follows the last right draft, so it is of use only if all of those count.
            if proposal and accepted == right:
                self._drafter(item).drafter.take(end_without_drafts + accepted + 1, proposal)
        sequence.busy += accepted
        sequence.samples_in_flight += accepted
        sequence.scheduled += accepted
        known_tokens = item.tokens[: end_without_drafts - item.start]
        items = [ScheduledSequence(item.sequence, item.start, known_tokens, item.blocks, item.sampling)]
        for position, token in enumerate(samples[:accepted], end_without_drafts):
            items.append(ScheduledSequence(item.sequence, position, [token], item.blocks, item.sampling))
        return items

    def _count_drafts(self, item: ScheduledSequence, accepted: int) -> None:
        self._drafts += item.drafts > 0
        self._draft_tokens += item.drafts
        for depth in range(accepted):
            self._accepted_by_depth[depth] += 1
            # The planner sizes for a load at which drafting has backed off, so each token counts as a decode.
            self._decode_tokens += 1
            self._decode_keys += self.step_time.counter.keys(item.start + 1 + depth, 1)
