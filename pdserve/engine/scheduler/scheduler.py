"""Makes steps by one rule: within a token budget, each sequence's computed tokens catch up with its known ones.

Chunked prefill, prefix hits, borrowed KV and resuming all follow from it. A step may be scheduled while the one
before it runs; its input tokens are then fed on the device.
"""

from collections import deque
from collections.abc import Iterable, Mapping

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import Logprobs
from pdserve.common.settings import Role
from pdserve.common.steptime import StepTime, Work, chunk_pairs
from pdserve.engine import messages as m
from pdserve.engine.scheduler.fairness import Fairness
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.pace import MIN_CHUNK_TOKENS, chunk_time_s, is_full, prompt_token_s
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.scheduler.triage import MAX_OVERTAKEN, count_overtaking, mark_overdue, on_time_first
from pdserve.engine.step import ScheduledSequence, Step, StepOutput

# With no target for the gap between tokens, a decode node keeps it short by giving prefill this share of a step.
_DECODE_ROLE_PREFILL_SHARE = 0.25


class Scheduler:
    def __init__(self, lifecycle: SequenceLifecycle, max_tokens: int, max_items: int) -> None:
        self.lifecycle = lifecycle
        self.role = Role.MIXED
        self.now = 0.0  # by the clock that deadlines go by; the caller sets it before `admit`
        self.in_flight: deque[Step] = deque()
        self.work: deque[Work] = deque()  # of the steps in flight
        self.step_time = StepTime()
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self._max_tokens = max_tokens
        self.max_items = max_items
        self._cache = lifecycle.cache
        self._fairness = Fairness(lifecycle)
        self._block_size = lifecycle.block_size
        # With a host tier, this many blocks are saved ahead of need, so that admission seldom waits for a copy.
        self._room_ahead = min(2 * max_tokens // self._block_size, self._cache.pool.num_blocks // 8)
        self._suspect_ran_last = False
        self._decoding = 0, 0  # the latest step's decodes, and their keys
        self._held_back = 0  # answers that the latest step had no room to begin
        self._has_late_chunks = False
        self._decode_tokens = self._decode_keys = 0
        self._prefill_s = 0.0

    @property
    def decodes(self) -> int:
        """How many the latest step has."""
        return self._decoding[0]

    def admit(self) -> None:
        loans_first = self.role is not Role.DECODE
        admission = self.lifecycle.admission
        if admission.has_waiting:
            slowdown = self._prompt_token_s() / self.step_time.token_s
            admission.triage.look_ahead(self._earliest_s(), self.step_time, slowdown)
        self.lifecycle.admit(loans_first=loans_first)
        if preempted := self._fairness.make_way():
            self.preemptions += preempted
            self.lifecycle.admit(loans_first=loans_first)
        if self._cache.pool.num_free < self._room_ahead // 2:
            self._cache.make_room(self._room_ahead)

    def schedule(self) -> Step | None:
        while (ready := self._ready()) and not self._grow(ready):
            if self.in_flight:
                return None  # No victim's blocks can be taken while a step touches them.
            self.lifecycle.preempt(self._fairness.victim_of_full_pool())
            self.preemptions += 1
        if not ready and not self._unlisted()[0]:
            return None
        step = self._fill(ready)
        self._suspect_ran_last = bool(ready and ready[0].tokens_to_run_alone)
        self.in_flight.append(step)
        return step

    def finish(self, outcome: StepOutput, duration_s: float | None = None) -> None:
        """Takes what a backend made of the oldest step in flight."""
        self.settle(outcome.tokens, duration_s, outcome.logprobs)

    def settle(
        self, samples: list[int], duration_s: float | None = None, logprobs: Mapping[int, Logprobs] | None = None
    ) -> None:
        """Ends the oldest step in flight, whose items have a sample at most. `logprobs` are by the sample's number."""
        work = self.work.popleft()
        if duration_s is not None:
            self.step_time.observe(work, duration_s)
        lifecycle = self.lifecycle
        number = -1
        for item in self.in_flight.popleft():
            sequence = lifecycle.sequences[item.sequence]
            end = item.end
            token = samples[number := number + 1] if item.sampling else None
            if sequence.drops_sample:
                sequence.drops_sample = False
                token = None
                end = end - 1
            order = sequence.order
            if item.start < order.prompt_len:
                self.prompt_tokens_computed += min(end, order.prompt_len) - item.start
            if not lifecycle.finish_work(sequence):
                continue
            sequence.computed = end
            if token is None:
                lifecycle.advanced(sequence)
                continue
            sequence.samples_in_flight -= 1
            sequence.tokens.append(token)
            sequence.tokens_to_run_alone = max(0, sequence.tokens_to_run_alone - 1)
            lifecycle.advanced(sequence)
            last = token in order.stop_token_ids or end + 1 >= order.max_len
            lifecycle.events.append(m.Sampled(order.id, end, token, last, logprobs.get(number) if logprobs else None))
            if last:
                lifecycle.end(sequence)

    def load(self) -> m.Load:
        admitted = self.lifecycle.admission.admitted
        waiting = self.lifecycle.admission.waiting
        to_compute = [s for s in self._listed() if s.state is State.RUNNING]
        to_compute += [s for s in waiting if s.is_loan or not s.may_borrow]
        model = self.step_time
        backlog_tokens = late_tokens = 0
        backlog_pairs = 0.0
        for sequence in to_compute:
            if (tokens := sequence.reusable - sequence.computed) > 0:
                backlog_tokens += tokens
                if sequence.late:
                    late_tokens += tokens
                else:
                    backlog_pairs += chunk_pairs(sequence.computed, tokens)
        blocked = [s for queue in self.lifecycle.admission.blocked for s in queue if not s.is_loan]
        return m.Load(
            running=len(admitted),
            waiting=len(waiting),
            kv_blocks_in_use=self._cache.num_in_use,
            backlog_tokens=backlog_tokens,
            prompt_tokens_computed=self.prompt_tokens_computed,
            preemptions=self.preemptions,
            cache_queried_tokens=self.lifecycle.queried_tokens,
            cache_hit_tokens=self.lifecycle.hit_tokens,
            step_floor_s=model.floor_s,
            step_token_s=model.token_s,
            step_key_s=model.key_s,
            step_overhead_s=model.overhead_s,
            prompt_token_s=self._prompt_token_s(),
            prefill_s=self._prefill_s,
            decode_tokens=self._decode_tokens,
            decode_keys=self._decode_keys,
            max_num_seqs=self.max_items,
            step_pair_s=model.pair_s,
            backlog_pairs=backlog_pairs,
            late_tokens=late_tokens,
            unasked_tokens=sum(s.reusable for s in waiting if s.may_borrow and not s.is_loan),
            held_back=len(blocked) + (self._held_back if self.in_flight else 0),
        )

    def _earliest_s(self) -> float:
        """When a step that is scheduled now could end."""
        return self.now + sum(map(self.step_time.predict_s, self.work)) + self.step_time.floor_s

    def _prompt_token_s(self) -> float:
        """The pace of the prompts that are on time."""
        lifecycle = self.lifecycle
        decodes, keys = self._decoding if self.in_flight else (0, 0)
        token_s = prompt_token_s(self.step_time, lifecycle.gap_target_s, lifecycle.overrun_s, decodes, keys)
        return token_s * (1 + 1 / MAX_OVERTAKEN) if self._has_late_chunks else token_s

    def _ready(self) -> list[Sequence]:
        """The sequences that may go in the next step."""
        ready = [
            s
            for s in self._listed()
            if s.state is State.RUNNING and s.scheduled < s.known and not (s.paused or s.yielding)
        ]
        suspects = [s for s in ready if s.tokens_to_run_alone]
        if not suspects and not self._suspect_ran_last:
            return ready
        # A suspect takes turns with the rest, and nothing overlaps its steps, so a crash can be laid at its door.
        if self.in_flight:
            return []
        others = [s for s in ready if not s.tokens_to_run_alone]
        return others if others and self._suspect_ran_last else suspects[:1]

    def _grow(self, ready: list[Sequence]) -> bool:
        """Gives each sequence the blocks for its known tokens. Returns False if the pool runs out."""
        for sequence in ready:
            missing = ceil_div(sequence.known, self._block_size) - len(sequence.blocks)
            if missing > 0:
                if missing > self._cache.pool.num_available:
                    return False
                sequence.blocks += self._cache.pool.take(missing)
        return True

    def _fill(self, ready: list[Sequence]) -> Step:
        decoding, prefilling = self._decodes_and_prefills(ready)
        if prefilling:  # Loans come on top of the limit on sequences, so a full batch must leave them a place.
            del decoding[self.max_items - 1 :]
        del decoding[min(self.max_items, self._max_tokens) :]
        sizes = dict.fromkeys(decoding, 1)
        decodes, keys = self._unlisted()
        decodes = decodes + len(decoding)
        keys = keys + sum([s.scheduled + 1 for s in decoding])
        self._note_decodes(decodes, keys)
        work = Work(decodes, keys, 0.0, decodes)
        self.work.append(self._add_chunks(prefilling, sizes, work) if prefilling else work)

        step: Step = []
        num_samples = 0
        for sequence, size in sizes.items():
            start = sequence.scheduled
            known = sequence.known
            end = sequence.scheduled = start + size
            sequence.busy += 1
            item = ScheduledSequence(sequence.order.id, start, sequence.tokens[start:end], sequence.blocks)
            if not item.tokens:
                item.tokens = [0]
                item.feed = sequence.sample_row
            if end == known and sequence.samples:
                item.sampling = sequence.order.sampling
                sequence.samples_in_flight += 1
                sequence.sample_row = num_samples
                num_samples += 1
            if sequence.unscored:
                item.scoring = sequence.score(start, end)
            item.seal = end == known and sequence.is_loan and end % self._block_size != 0
            step.append(item)
        return step

    def _decodes_and_prefills(self, ready: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """While the answers under way use up the ITL target, it leaves out the sequences that would begin another."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in ready:
            (decoding if sequence.known - sequence.scheduled == 1 else prefilling).append(sequence)
        self._held_back = 0
        self._has_late_chunks = False
        beginning = [sequence for sequence in decoding if sequence.is_unanswered]
        if not beginning and not prefilling:
            return decoding, prefilling
        mark_overdue(beginning + prefilling, self._earliest_s())
        self._has_late_chunks = any(sequence.late for sequence in prefilling)
        if not (gap_target_s := self.lifecycle.gap_target_s):
            return decoding, prefilling

        decoding = [sequence for sequence in decoding if not sequence.is_unanswered]
        decodes, keys = self._unlisted()
        decodes += len(decoding)
        keys += sum([sequence.scheduled + 1 for sequence in decoding])
        model = self.step_time
        overrun_s = self.lifecycle.overrun_s
        exempt = self._fairness.underserved()
        begun = []
        for sequence in sorted(on_time_first(beginning), key=lambda sequence: sequence.order.priority):
            if sequence.order.tenant in exempt or not is_full(model, gap_target_s, overrun_s, decodes, keys):
                begun.append(sequence)
                decodes += 1
                keys += sequence.scheduled + 1
        count_overtaking(beginning, begun)
        if is_full(model, gap_target_s, overrun_s, decodes, keys):
            prefilling = [s for s in prefilling if not s.is_unanswered or s.order.tenant in exempt]
        decoding += begun
        self._held_back = len(ready) - len(decoding) - len(prefilling)
        return decoding, prefilling

    def _add_chunks(self, prefilling: list[Sequence], sizes: dict[Sequence, int], decodes: Work) -> Work:
        """In their fair order, for as long as the step has tokens, places and time to spare."""
        model = self.step_time
        gap_target_s = self.lifecycle.gap_target_s
        tokens, keys, pairs, count = decodes
        spare_s = chunk_time_s(model, gap_target_s, self.lifecycle.overrun_s, count, keys)
        budget = self._max_tokens - tokens
        if count and self.role is Role.DECODE and not gap_target_s:
            budget = min(budget, max(1, int(self._max_tokens * _DECODE_ROLE_PREFILL_SHARE)))
        least = MIN_CHUNK_TOKENS
        in_order = self._fairness.in_chunk_order(on_time_first(prefilling))
        for sequence in in_order[: self.max_items - count]:
            start = sequence.scheduled
            size = min(sequence.known - start, budget)
            if gap_target_s:
                size = min(size, max(least, model.chunk_within(start, spare_s)))
            elif size < sequence.known - start and sequence.order.tenant != in_order[0].order.tenant:
                break  # A part of another tenant's long prompt would only delay the first tokens of this step.
            if size <= 0:
                break
            sizes[sequence] = size
            least = 0
            time_s = model.chunk_s(start, size)
            spare_s = spare_s - time_s
            budget = budget - size
            self._prefill_s += time_s
            tokens = tokens + size
            keys = keys + start + size
            count = count + 1
            pairs += chunk_pairs(start, size) if size > 1 else 0
            if size < sequence.known - start:
                break
        count_overtaking(prefilling, sizes)
        return Work(tokens, keys, pairs, count)

    def _note_decodes(self, decodes: int, keys: int) -> None:
        self._decoding = decodes, keys
        self._decode_tokens += decodes
        self._decode_keys += keys

    def _listed(self) -> Iterable[Sequence]:
        """The sequences that get items in steps. `CoastingScheduler` keeps some out."""
        return self.lifecycle.admission.admitted

    def _unlisted(self) -> tuple[int, int]:
        """The decodes that the next step has besides its items, and their keys."""
        return 0, 0
