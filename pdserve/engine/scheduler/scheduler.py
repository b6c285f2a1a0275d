"""Makes steps by one rule: within a token budget, each sequence's computed tokens catch up with its known ones.

Chunked prefill, prefix hits, borrowed KV and resuming all follow from that rule. A step may be scheduled while the one
before it runs, and its input tokens are then fed on the device.
"""

from collections import deque
from collections.abc import Mapping

from pdserve.common.sampling import Logprobs
from pdserve.common.settings import Role
from pdserve.common.steptime import StepTime, Work
from pdserve.engine import messages
from pdserve.engine.scheduler.fairness import Fairness
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.media import MediaScheduler, rope_shift
from pdserve.engine.scheduler.pace import MIN_CHUNK_TOKENS, chunk_time_s, is_full, prompt_token_s
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.scheduler.triage import MAX_OVERTAKEN, count_overtaking, mark_overdue, on_time_first
from pdserve.engine.step import MediaUse, ScheduledSequence, Step, StepOutput

# With no ITL target, a decode node keeps its ITL low by giving prefill only this share of a step's tokens.
_DECODE_ROLE_PREFILL_SHARE = 0.25
_NO_WORK = Work(0, 0, 0.0, 0)


class Scheduler:
    def __init__(self, lifecycle: SequenceLifecycle, max_step_tokens: int, max_num_seqs: int) -> None:
        self.lifecycle = lifecycle
        self.role = Role.MIXED
        self.now = 0.0  # The caller sets this before `admit`, by the clock that deadlines use.
        self.in_flight: deque[Step] = deque()
        self.work: deque[Work] = deque()  # The size of each step in flight.
        self.step_time = StepTime()
        self.media: MediaScheduler | None = None  # A model with an encoder has this.
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self._max_step_tokens = max_step_tokens
        self._max_num_seqs = max_num_seqs
        self._fairness = Fairness(lifecycle)

        # These describe the latest step.
        self._decodes = _NO_WORK
        self._had_suspect = False
        self._had_late_chunks = False
        self._held_back = 0  # Sequences whose first decode it put off, to keep the ITL target.

        # These are totals since the start, for the planner.
        self._decode_tokens = 0
        self._decode_keys = 0
        self._prefill_s = 0.0

    @property
    def num_decodes(self) -> int:
        """The number of decodes in the latest step."""
        return self._decodes.sequences

    def admit(self) -> None:
        """Gives blocks to the waiting sequences that fit."""
        loans_first = self.role is not Role.DECODE
        admission = self.lifecycle.admission
        if admission.has_waiting:
            slowdown = self._prompt_token_s() / self.step_time.token_s
            admission.triage.look_ahead(self._earliest_end_s(), self.step_time, slowdown)
        self.lifecycle.admit(loans_first=loans_first)
        if preempted := self._fairness.make_way():
            self.preemptions += preempted
            self.lifecycle.admit(loans_first=loans_first)
        self.lifecycle.cache.save_ahead(2 * self._max_step_tokens)

    def schedule(self) -> Step | None:
        """Returns the next step, which counts as in flight until `finish` is called for it."""
        ready = self._ready_with_blocks()
        return self._make_step(ready) if ready else None

    def finish(self, output: StepOutput, duration_s: float | None = None) -> None:
        """Takes the backend's output for the oldest step in flight."""
        self.settle(output.tokens, duration_s, output.logprobs)

    def settle(
        self, samples: list[int], duration_s: float | None = None, logprobs: Mapping[int, Logprobs] | None = None
    ) -> None:
        """Ends the oldest step in flight, whose items have at most one sample each. `logprobs` are by sample index."""
        work = self.work.popleft()
        if duration_s is not None:
            self.step_time.observe(work, duration_s)
        lifecycle = self.lifecycle
        sample_index = -1
        for item in self.in_flight.popleft():
            sequence = lifecycle.sequences[item.sequence]
            request = sequence.request
            end = item.end
            token = None
            if item.sampling:
                sample_index += 1
                token = samples[sample_index]
            if sequence.drops_sample:
                sequence.drops_sample = False
                token = None
                end -= 1
            if item.start < request.prompt_len:
                self.prompt_tokens_computed += min(end, request.prompt_len) - item.start
            if not lifecycle.finish_work(sequence):
                continue
            sequence.computed = end
            if token is None:
                lifecycle.advanced(sequence)
                continue
            sequence.samples_in_flight -= 1
            sequence.tokens.append(token)
            if sequence.tokens_to_run_alone:
                sequence.tokens_to_run_alone -= 1
            lifecycle.advanced(sequence)
            is_last = token in request.stop_token_ids or end + 1 >= request.max_len
            token_logprobs = logprobs.get(sample_index) if logprobs else None
            lifecycle.events.append(messages.Sampled(request.id, end, token, is_last, token_logprobs))
            if is_last:
                lifecycle.end(sequence)

    def load(self) -> messages.Load:
        """Describes the node's load and speed, for placement and the planner."""
        admission = self.lifecycle.admission
        waiting = admission.waiting
        backlog = self._running()
        unasked_tokens = 0
        for sequence in waiting:
            if sequence.may_borrow and not sequence.is_loan:
                unasked_tokens += sequence.reusable
            else:
                backlog.append(sequence)
        backlog_tokens = 0
        backlog_pairs = 0.0
        late_tokens = 0
        for sequence in backlog:
            tokens = sequence.reusable - sequence.computed
            if tokens <= 0:
                continue
            backlog_tokens += tokens
            if sequence.late:
                late_tokens += tokens
            else:
                backlog_pairs += self.step_time.counter.pairs(sequence.computed, tokens)
        num_blocked = sum(not sequence.is_loan for queue in admission.blocked for sequence in queue)
        return messages.Load(
            running=len(admission.admitted),
            waiting=len(waiting),
            kv_blocks_in_use=self.lifecycle.cache.num_in_use,
            backlog_tokens=backlog_tokens,
            prompt_tokens_computed=self.prompt_tokens_computed,
            preemptions=self.preemptions,
            cache_queried_tokens=self.lifecycle.queried_tokens,
            cache_hit_tokens=self.lifecycle.hit_tokens,
            step_floor_s=self.step_time.floor_s,
            step_token_s=self.step_time.token_s,
            step_key_s=self.step_time.key_s,
            step_overhead_s=self.step_time.overhead_s,
            step_pair_s=self.step_time.pair_s,
            prompt_token_s=self._prompt_token_s(),
            prefill_s=self._prefill_s,
            decode_tokens=self._decode_tokens,
            decode_keys=self._decode_keys,
            max_num_seqs=self._max_num_seqs,
            backlog_pairs=backlog_pairs,
            late_tokens=late_tokens,
            unasked_tokens=unasked_tokens,
            held_back=num_blocked + (self._held_back if self.in_flight else 0),
            media_items_encoded=self.media.num_encoded if self.media else 0,
        )

    def _earliest_end_s(self) -> float:
        """Returns when a step that is scheduled now could end."""
        return self.now + sum(map(self.step_time.predict_s, self.work)) + self.step_time.floor_s

    def _prompt_token_s(self) -> float:
        """Returns the time for each token of the prompts that are on time."""
        lifecycle = self.lifecycle
        decodes = self._decodes if self.in_flight else _NO_WORK
        token_s = prompt_token_s(self.step_time, lifecycle.itl_target_s, lifecycle.overrun_s, decodes)
        return token_s * (1 + 1 / MAX_OVERTAKEN) if self._had_late_chunks else token_s

    def _running(self) -> list[Sequence]:
        return [sequence for sequence in self.lifecycle.admission.admitted if sequence.state is State.RUNNING]

    def _ready(self) -> list[Sequence]:
        """Returns the sequences that may go in the next step."""
        ready = [
            sequence
            for sequence in self._running()
            if sequence.scheduled < sequence.known and not sequence.paused and not sequence.yielding
        ]
        if self.media:
            ready = self.media.with_pixels(ready)
        suspects = [sequence for sequence in ready if sequence.tokens_to_run_alone]
        if not suspects and not self._had_suspect:
            return ready
        # A suspect takes turns with the others, and no step overlaps its own, so that a crash can be traced to it.
        if self.in_flight:
            return []
        others = [sequence for sequence in ready if not sequence.tokens_to_run_alone]
        return others if others and self._had_suspect else suspects[:1]

    def _ready_with_blocks(self) -> list[Sequence] | None:
        """Returns the ready sequences, each with room for its known tokens. If the pool is full, it preempts.

        Returns None while that must wait, since no blocks can be taken from a sequence that a step is using.
        """
        while True:
            ready = self._ready()
            if self._grow(ready):
                return ready
            if self.in_flight:
                return None
            self._fairness.relieve_full_pool()
            self.preemptions += 1

    def _grow(self, ready: list[Sequence]) -> bool:
        """Gives each sequence room for its known tokens. Returns False if the pool runs out."""
        return all(sequence.cache.grow(sequence.known, start=sequence.scheduled) for sequence in ready)

    def _decode_work(self, decoding: list[Sequence]) -> Work:
        keys = self.step_time.counter.decode_keys([sequence.scheduled for sequence in decoding])
        return Work(len(decoding), keys, 0.0, len(decoding))

    def _make_step(self, ready: list[Sequence]) -> Step:
        decoding, prefilling = self._decodes_and_prefills(ready)
        if prefilling:  # Loans come on top of the limit on sequences, so a full batch must leave them a place.
            del decoding[self._max_num_seqs - 1 :]
        del decoding[min(self._max_num_seqs, self._max_step_tokens) :]
        work = self._decode_work(decoding)
        self._note_decodes(work)
        sizes = dict.fromkeys(decoding, 1)
        media: dict[Sequence, list[MediaUse]] = {}
        if prefilling:
            work = self._add_chunks(prefilling, sizes, media, work)
        step = _schedule_tokens(sizes, media)
        self._had_suspect = bool(ready and ready[0].tokens_to_run_alone)
        self.work.append(work)
        self.in_flight.append(step)
        return step

    def _decodes_and_prefills(self, ready: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Splits the sequences into decodes, which have one token of text to compute, and prefills, which have more."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in ready:
            if sequence.known - sequence.scheduled == 1 and not (self.media and sequence.has_media_ahead):
                decoding.append(sequence)
            else:
                prefilling.append(sequence)
        self._held_back = 0
        self._had_late_chunks = False
        beginning = [sequence for sequence in decoding if sequence.is_unanswered]
        if not beginning and not prefilling:
            return decoding, prefilling
        mark_overdue(beginning + prefilling, self._earliest_end_s())
        self._had_late_chunks = any(sequence.late for sequence in prefilling)
        if self.lifecycle.itl_target_s:
            answering = [sequence for sequence in decoding if not sequence.is_unanswered]
            begun, prefilling = self._within_itl_target(self._decode_work(answering), beginning, prefilling)
            decoding = answering + begun
            self._held_back = len(ready) - len(decoding) - len(prefilling)
        return decoding, prefilling

    def _within_itl_target(
        self, decodes: Work, beginning: list[Sequence], prefilling: list[Sequence]
    ) -> tuple[list[Sequence], list[Sequence]]:
        """Leaves out the sequences that would begin an answer while those under way use up the ITL target."""
        itl_target_s = self.lifecycle.itl_target_s
        overrun_s = self.lifecycle.overrun_s
        exempt_tenants = self._fairness.underserved()
        begun = []
        for sequence in sorted(on_time_first(beginning), key=lambda sequence: sequence.request.priority):
            if sequence.request.tenant in exempt_tenants or not is_full(
                self.step_time, itl_target_s, overrun_s, decodes
            ):
                begun.append(sequence)
                keys = self.step_time.counter.keys(sequence.scheduled, 1)
                decodes = Work(decodes.tokens + 1, decodes.keys + keys, 0.0, decodes.sequences + 1)
        count_overtaking(beginning, begun)
        if is_full(self.step_time, itl_target_s, overrun_s, decodes):
            prefilling = [
                sequence
                for sequence in prefilling
                if not sequence.is_unanswered or sequence.request.tenant in exempt_tenants
            ]
        return begun, prefilling

    def _add_chunks(
        self,
        prefilling: list[Sequence],
        sizes: dict[Sequence, int],
        media: dict[Sequence, list[MediaUse]],
        decodes: Work,
    ) -> Work:
        """Adds chunks to `sizes` and `media` in their fair order, while the step has tokens, places and time."""
        model = self.step_time
        itl_target_s = self.lifecycle.itl_target_s
        spare_s = chunk_time_s(model, itl_target_s, self.lifecycle.overrun_s, decodes)
        budget = self._max_step_tokens - decodes.tokens
        if decodes.sequences and self.role is Role.DECODE and not itl_target_s:
            budget = min(budget, max(1, int(self._max_step_tokens * _DECODE_ROLE_PREFILL_SHARE)))
        work = decodes
        in_order = self._fairness.in_chunk_order(on_time_first(prefilling))
        if self.media:
            in_order = self.media.in_chunk_order(in_order)
        for sequence in in_order[: self._max_num_seqs - decodes.sequences]:
            is_first = sequence is in_order[0]
            start = sequence.scheduled
            remaining = sequence.known - start
            room = budget
            if itl_target_s:  # Only the step's first chunk may exceed the time that is spare.
                room = min(room, max(MIN_CHUNK_TOKENS if is_first else 0, model.chunk_within(start, spare_s)))
            elif room < remaining and sequence.request.tenant != in_order[0].request.tenant:
                break  # A part of another tenant's long prompt would only delay the first tokens of this step.
            if room <= 0:
                break
            wanted_end = start + min(remaining, room)
            # A window may lack the pages for the whole chunk, and a state's checkpoint ends a chunk early.
            end = sequence.cache.chunk_end(start, wanted_end, headroom=self.lifecycle.admission.growth_blocks)
            fills_step = room < remaining and end == wanted_end
            encoding_tokens = 0
            if self.media and sequence.has_media_ahead:
                chunk = self.media.plan_chunk(sequence, end, room_tokens=room, is_first=is_first)
                if chunk.end == start:
                    break
                fills_step = fills_step or chunk.end < end
                end, media[sequence], encoding_tokens = chunk
            size = end - start
            sizes[sequence] = size
            budget -= size + encoding_tokens
            chunk_s = model.chunk_s(start, size) + encoding_tokens * model.token_s
            spare_s -= chunk_s
            self._prefill_s += chunk_s
            work = Work(
                tokens=work.tokens + size + encoding_tokens,
                keys=work.keys + model.counter.keys(start, size),
                pairs=work.pairs + (model.counter.pairs(start, size) if size > 1 else 0),
                sequences=work.sequences + 1,
            )
            if fills_step:
                break
        count_overtaking(prefilling, sizes)
        return work

    def _note_decodes(self, decodes: Work) -> None:
        self._decodes = decodes
        self._decode_tokens += decodes.tokens
        self._decode_keys += decodes.keys


def _schedule_tokens(sizes: dict[Sequence, int], media: dict[Sequence, list[MediaUse]]) -> Step:
    """Builds a step from the next `sizes[sequence]` tokens of each sequence, and marks them as in flight."""
    step: Step = []
    num_samples = 0
    for sequence, size in sizes.items():
        start = sequence.scheduled
        end = start + size
        sequence.scheduled = end
        sequence.busy += 1
        cache = sequence.cache
        item = ScheduledSequence(
            sequence.request.id, start, sequence.tokens[start:end], cache.blocks, table_id=cache.table_id
        )
        item.prompt_len = sequence.request.prompt_len
        if not item.tokens:  # Its token is being sampled by the step before.
            item.tokens = [0]
            item.feed = sequence.sample_row
        if end == sequence.known:
            if sequence.samples:
                item.sampling = sequence.request.sampling
                sequence.samples_in_flight += 1
                sequence.sample_row = num_samples
                num_samples += 1
            elif sequence.is_loan:
                item.seal = cache.full_until(end) != end
        if sequence.unscored:
            item.scoring = sequence.take_scoring(start, end)
        if sequence.prompt.media:
            item.media = media.get(sequence, [])
            item.rope_shift = rope_shift(sequence.prompt.media, start)
        cache.describe(item)
        step.append(item)
    return step
