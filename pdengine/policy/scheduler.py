"""Makes steps by one rule: within a token budget, each sequence's computed tokens catch up with its known ones.

Chunked prefill, prefix hits, borrowed KV and resuming all follow from it. A step may be scheduled while the one
before it runs; its input tokens are then fed on the device.
"""

from collections import deque

from pdcluster.settings import Role
from pdengine import messages as m
from pdengine.policy.lifecycle import Lifecycle
from pdengine.policy.sequence import Sequence, State
from pdengine.step import Item, Step

# On a decode node prefill is the exception, and gets this share of a step so that gaps between tokens stay short.
_DECODE_ROLE_PREFILL_SHARE = 0.25


class Scheduler:
    def __init__(self, lifecycle: Lifecycle, max_tokens: int, max_items: int) -> None:
        self.lifecycle = lifecycle
        self.role = Role.MIXED
        self.in_flight: deque[Step] = deque()
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self._max_tokens = max_tokens
        self._max_items = max_items
        self._cache = lifecycle.cache
        self._block_size = lifecycle.block_size
        # With a host tier, this many blocks are saved ahead of need, so that admission seldom waits for a copy.
        self._room_ahead = min(2 * max_tokens // self._block_size, self._cache.pool.num_blocks // 8)
        self._suspect_ran_last = False

    def admit(self) -> None:
        self.lifecycle.admit(loans_first=self.role is not Role.DECODE)
        if self._cache.pool.num_free < self._room_ahead // 2:
            self._cache.make_room(self._room_ahead)

    def schedule(self) -> Step | None:
        while (ready := self._ready()) and not self._grow(ready):
            if self.in_flight:
                return None  # No victim's blocks can be taken while a step touches them.
            victim = next(s for s in reversed(self.lifecycle.admission.admitted) if self._preemptible(s))
            self.lifecycle.preempt(victim)
            self.preemptions += 1
        if not ready:
            return None
        step = self._fill(ready)
        self._suspect_ran_last = ready[0].tokens_to_run_alone > 0
        self.in_flight.append(step)
        return step

    def settle(self, samples: list[int]) -> None:
        """Takes the result of the oldest step in flight."""
        lifecycle, remaining = self.lifecycle, iter(samples)
        for item in self.in_flight.popleft():
            sequence, end = lifecycle.sequences[item.sequence], item.end
            token = next(remaining) if item.sampling else None
            order = sequence.order
            if item.start < order.prompt_len:
                self.prompt_tokens_computed += min(end, order.prompt_len) - item.start
            if not lifecycle.finish_work(sequence):
                continue
            sequence.computed = end
            lifecycle.advanced(sequence)
            if token is not None:
                sequence.samples_in_flight -= 1
                sequence.tokens.append(token)
                sequence.tokens_to_run_alone = max(0, sequence.tokens_to_run_alone - 1)
                last = token in order.stop_token_ids or end + 1 >= order.max_len
                lifecycle.events.append(m.Sampled(order.id, end, token, last))
                if last:
                    lifecycle.end(sequence)

    def load(self) -> m.Load:
        admitted, waiting = self.lifecycle.admission.admitted, self.lifecycle.admission.waiting
        to_compute = [s for s in admitted if s.state is State.RUNNING]
        to_compute += [s for s in waiting if s.is_loan or not s.may_borrow]
        return m.Load(
            running=len(admitted),
            waiting=len(waiting),
            kv_blocks_in_use=self._cache.num_in_use,
            backlog_tokens=sum(max(0, s.reusable - s.computed) for s in to_compute),
            prompt_tokens_computed=self.prompt_tokens_computed,
            preemptions=self.preemptions,
            cache_queried_tokens=self.lifecycle.queried_tokens,
            cache_hit_tokens=self.lifecycle.hit_tokens,
        )

    def _ready(self) -> list[Sequence]:
        """The sequences that may go in the next step."""
        ready = [s for s in self.lifecycle.admission.admitted if s.state is State.RUNNING and s.scheduled < s.known]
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
            missing = -(-sequence.known // self._block_size) - len(sequence.blocks)
            if missing > 0:
                if missing > self._cache.pool.num_available:
                    return False
                sequence.blocks += self._cache.pool.take(missing)
        return True

    @staticmethod
    def _preemptible(sequence: Sequence) -> bool:
        return sequence.state is State.RUNNING and not sequence.is_loan

    def _fill(self, ready: list[Sequence]) -> Step:
        decoding = [s for s in ready if s.known - s.scheduled == 1]
        prefilling = [s for s in ready if s.known - s.scheduled > 1]
        if prefilling:  # Loans come on top of the limit on sequences, so a full batch must leave them a place.
            del decoding[self._max_items - 1 :]
        budget = self._max_tokens
        if decoding and self.role is Role.DECODE:
            budget = min(budget, len(decoding) + max(1, int(budget * _DECODE_ROLE_PREFILL_SHARE)))
        step: Step = []
        num_samples = 0
        for sequence in (decoding + prefilling)[: self._max_items]:
            if not budget:
                break
            start = sequence.scheduled
            end = sequence.scheduled = min(sequence.known, start + budget)
            budget -= end - start
            sequence.busy += 1
            blocks = sequence.blocks[: -(-end // self._block_size)]
            item = Item(sequence.order.id, start, sequence.tokens[start:end], blocks)
            if not item.tokens:
                item.tokens, item.feed = [0], sequence.sample_row
            if end == sequence.known and sequence.samples:
                item.sampling = sequence.order.sampling
                sequence.samples_in_flight += 1
                sequence.sample_row = num_samples
                num_samples += 1
            item.seal = sequence.is_loan and end == sequence.known and end % self._block_size != 0
            step.append(item)
        return step
