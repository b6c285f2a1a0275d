"""Takes sequences through their states, from submission to the release of their blocks, loans included."""

from collections import Counter

from pdserve.common.arithmetic import ceil_div
from pdserve.common.hashing import hash_tokens
from pdserve.engine import messages as m
from pdserve.engine.cache.prefix_cache import PrefixCache, Swap
from pdserve.engine.scheduler.admission import Admission
from pdserve.engine.scheduler.sequence import Sequence, State


class SequenceLifecycle:
    """Calls about a sequence that has ended are ignored: the front learns of an end a moment later."""

    def __init__(self, cache: PrefixCache, block_size: int, max_num_seqs: int, lookahead: int = 0) -> None:
        self.cache = cache
        self.block_size = block_size
        self.lookahead = lookahead
        self.admission = Admission(cache, block_size, max_num_seqs)
        self.sequences: dict[int, Sequence] = {}  # until their blocks are released
        self.events: list[m.Event] = []  # for the engine to send
        self.grants: list[tuple[bytes, list[int] | None]] = []  # for the engine to pass on; None revokes a loan's
        self.queried_tokens = self.hit_tokens = 0
        self.gap_target_s = 0.0  # the tightest of its sequences', or 0 for none; an idle node keeps the last
        self._gap_targets: Counter[float] = Counter()
        self.overrun_s = 0.0  # as the router of the latest request has measured it
        self._restoring: dict[Swap, Sequence] = {}

    def submit(self, order: m.Submit) -> None:
        self.sequences[order.id] = sequence = Sequence.of(order, self.lookahead)
        self._count_gap_target(order, 1)
        if not sequence.is_loan:
            self.overrun_s = order.overrun_s
        # A client in mid-answer goes before those that have not begun.
        self.admission.enqueue(sequence, first=not sequence.is_loan and len(order.tokens) > order.prompt_len)

    def cancel(self, sequence_id: int) -> None:
        if (sequence := self.sequences.get(sequence_id)) and sequence.state is not State.ENDED:
            self.end(sequence)

    def admit(self, *, loans_first: bool) -> None:
        for sequence, reservation in self.admission.admit(loans_first=loans_first):
            if reservation is None:
                self.events.append(m.Refused(sequence.order.id, "its blocks are held by its own borrowing"))
                self.end(sequence)
                continue
            sequence.blocks = reservation.blocks
            sequence.published = reservation.num_cached
            sequence.computed = reservation.num_cached * self.block_size
            if not sequence.is_loan:
                self.events.append(m.Admitted(sequence.order.id))
            if reservation.restore:
                sequence.move_to(State.RESTORING)
                sequence.busy += 1
                self._restoring[reservation.restore] = sequence
            else:
                self._proceed(sequence)

    def swapped(self, swap: Swap, succeeded: bool) -> None:
        self.cache.swapped(swap, succeeded)
        if (sequence := self._restoring.pop(swap, None)) and self.finish_work(sequence):
            sequence.computed += len(swap.blocks) * self.block_size if succeeded else 0
            self._proceed(sequence)

    def begin_read(self, read: m.Read) -> list[int] | None:
        """The blocks to read into, which stay reserved until `end_read`."""
        if not (sequence := self._find(read.id, State.BORROWING)):
            return None
        assert read.first * self.block_size >= sequence.computed, "cached blocks are shared, and never written"
        sequence.busy += 1
        return sequence.blocks[read.first : read.first + len(read.blocks)]

    def end_read(self, sequence_id: int) -> None:
        sequence = self.sequences[sequence_id]
        if self.finish_work(sequence):
            self._leave_borrowing(sequence)

    def end_borrow(self, sequence_id: int, confirmed: int, cached: int = 0) -> None:
        if sequence := self._find(sequence_id, State.BORROWING):
            sequence.confirmed, sequence.cached = confirmed, max(sequence.cached, cached)
            self._leave_borrowing(sequence)

    def release(self, sequence_id: int, tokens: list[int]) -> None:
        if sequence := self._find(sequence_id, State.HELD):
            sequence.tokens += tokens
            sequence.samples = True
            sequence.move_to(State.RUNNING)

    def confirm(self, sequence_id: int) -> None:
        """Vouches that a loan's blocks were held from their announcement until now, and ends it."""
        if loan := self._find(sequence_id, State.LENT):
            tokens_hash = hash_tokens(loan.tokens[: loan.computed + self.lookahead])
            self.events.append(m.Confirmed(sequence_id, loan.computed, tokens_hash, loan.cached))
            self.end(loan)
        else:
            self.events.append(m.Refused(sequence_id, "the loan no longer stands"))

    def advanced(self, sequence: Sequence) -> None:
        """Acts on a rise of `computed`: caches full blocks, tells a borrower, and parks what has caught up."""
        full = sequence.computed // self.block_size
        if full > sequence.published:
            keys = sequence.block_keys(sequence.published, full, self.block_size)
            for index, key in enumerate(keys, sequence.published):
                self.cache.pool.publish(sequence.blocks[index], key)
            sequence.published = full
        caught_up = not sequence.samples and (
            sequence.computed == sequence.known or sequence.order.purpose is m.Purpose.SHARE
        )
        if sequence.is_loan:
            self._announce(sequence, last=caught_up)
        if caught_up:
            sequence.move_to(State.LENT if sequence.is_loan else State.HELD)
            if not sequence.is_loan:
                self.events.append(m.Held(sequence.order.id))
        elif sequence.state is not State.RUNNING:
            sequence.move_to(State.RUNNING)

    def preempt(self, sequence: Sequence) -> None:
        """Takes the blocks of a sequence with nothing in flight. It starts again from what the cache keeps."""
        self.admission.remove(sequence)
        sequence.move_to(State.WAITING)
        self.cache.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.scheduled = 0
        self.admission.enqueue(sequence, first=True)

    def end(self, sequence: Sequence) -> None:
        self.admission.remove(sequence)
        sequence.move_to(State.ENDED)
        self._count_gap_target(sequence.order, -1)
        if sequence.is_loan:
            self.grants.append((sequence.order.loan_key, None))
        self._free_if_untouched(sequence)

    def finish_work(self, sequence: Sequence) -> bool:
        """Notes that a step or transfer has let go of the sequence's blocks. Returns whether it still lives."""
        sequence.busy -= 1
        if sequence.state is State.ENDED:
            self._free_if_untouched(sequence)
            return False
        return True

    def _count_gap_target(self, order: m.Submit, change: int) -> None:
        if order.purpose is m.Purpose.SHARE:
            return
        self._gap_targets[order.gap_target_s] += change
        if not self._gap_targets[order.gap_target_s]:
            del self._gap_targets[order.gap_target_s]
        if self._gap_targets:
            self.gap_target_s = min(filter(None, self._gap_targets), default=0.0)

    def _free_if_untouched(self, sequence: Sequence) -> None:
        if not sequence.busy:
            self.cache.pool.release(sequence.blocks)
            del self.sequences[sequence.order.id]

    def _find(self, sequence_id: int, state: State) -> Sequence | None:
        sequence = self.sequences.get(sequence_id)
        return sequence if sequence and sequence.state is state else None

    def _proceed(self, sequence: Sequence) -> None:
        if sequence.state is not State.BORROWING and sequence.order.purpose is not m.Purpose.SHARE:
            self.queried_tokens += len(sequence.tokens)
            self.hit_tokens += sequence.computed
        if sequence.state is not State.BORROWING:
            sequence.cached = sequence.computed
        sequence.scheduled = sequence.computed
        missing = sequence.skippable - sequence.computed
        borrow = sequence.may_borrow and missing >= max(1, sequence.order.borrow_min_tokens or 0)
        sequence.may_borrow = False  # After a failed loan or a preemption, it computes.
        if borrow:
            sequence.move_to(State.BORROWING)
            self.events.append(m.WantsLoan(sequence.order.id, sequence.computed, sequence.skippable))
            return
        if sequence.cached and not (sequence.is_loan or sequence.has_run):
            self.events.append(m.Cached(sequence.order.id, sequence.cached))
        sequence.has_run = True  # What it finds after a preemption is its own work.
        self.advanced(sequence)

    def _leave_borrowing(self, sequence: Sequence) -> None:
        # A read that is still going would overwrite whatever a step computed in its blocks.
        if sequence.confirmed is not None and not sequence.busy:
            sequence.computed = max(sequence.computed, sequence.confirmed)
            self._proceed(sequence)

    def _announce(self, loan: Sequence, *, last: bool) -> None:
        end = loan.computed if last else loan.computed - loan.computed % self.block_size
        if end > loan.announced or last:
            blocks = loan.blocks[loan.announced // self.block_size : ceil_div(end, self.block_size)]
            self.grants.append((loan.order.loan_key, blocks))
            self.events.append(m.Lendable(loan.order.id, blocks, end, last))
            loan.announced = max(loan.announced, end)
