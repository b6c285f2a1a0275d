"""Takes sequences and loans through their states, from submission to the release of their blocks."""

from collections import Counter
from typing import NamedTuple

from pdserve.engine import messages
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import Swap
from pdserve.engine.messages import Purpose
from pdserve.engine.scheduler.admission import Admission
from pdserve.engine.scheduler.sequence import Sequence, State


class Grant(NamedTuple):
    """Lets the borrower who has this key read more blocks."""

    key: bytes
    blocks: list[int] | None  # None revokes all of the loan's blocks.


class SequenceLifecycle:
    """Calls about a sequence that has ended are ignored, since the engine's client learns of an end a moment later."""

    def __init__(self, cache: CacheManager, max_num_seqs: int) -> None:
        self.cache = cache
        self.admission = Admission(cache, max_num_seqs)
        self.sequences: dict[int, Sequence] = {}  # A sequence stays here until its blocks are released.
        # The engine takes these two lists and acts on them.
        self.events: list[messages.Event] = []
        self.grants: list[Grant] = []
        self.queried_tokens = 0
        self.hit_tokens = 0
        # The tightest ITL target of any sequence, or 0 for none. An idle node keeps the last one.
        self.itl_target_s = 0.0
        self._itl_targets: Counter[float] = Counter()
        self.overrun_s = 0.0  # How late this node's tokens arrive, as measured by the latest request's router.
        self._restoring: dict[Swap, Sequence] = {}

    def submit(self, request: messages.Submit) -> None:
        sequence = Sequence.create(request, self.cache)
        self.sequences[request.id] = sequence
        self._count_itl_target(request, 1)
        if not sequence.is_loan:
            self.overrun_s = request.overrun_s
        # A client in the middle of an answer goes before those whose answers have not begun.
        is_resumed = not sequence.is_loan and len(sequence.tokens) > request.prompt_len
        self.admission.enqueue(sequence, resumed=is_resumed)

    def cancel(self, sequence_id: int) -> None:
        sequence = self.sequences.get(sequence_id)
        if sequence and sequence.state is not State.ENDED:
            self.end(sequence)

    def admit(self, *, loans_first: bool) -> None:
        for sequence, hit in self.admission.admit(loans_first=loans_first):
            if hit is None:
                self.refuse(sequence, "its blocks are held by its own borrowing")
                continue
            sequence.computed = hit.tokens
            if not sequence.is_loan:
                self.events.append(messages.Admitted(sequence.request.id))
            if hit.restore:
                sequence.move_to(State.RESTORING)
                sequence.busy += 1
                self._restoring[hit.restore] = sequence
            else:
                self._borrow_or_run(sequence)

    def swapped(self, swap: Swap, succeeded: bool) -> None:
        self.cache.prefix_cache.swapped(swap, succeeded)
        sequence = self._restoring.pop(swap, None)
        if sequence and self.finish_work(sequence):
            if succeeded:
                self._borrow_or_run(sequence)
            else:
                self.preempt(sequence)

    def begin_read(self, read: messages.Read) -> list[int] | None:
        """Returns the blocks to read into, which stay reserved until `end_read`."""
        sequence = self._find(read.id, State.BORROWING)
        if sequence is None:
            return None
        sequence.busy += 1
        if read.recent_end:
            return sequence.cache.recent_read_target(sequence.computed, read.recent_end)
        return sequence.cache.read_target(read.first, len(read.blocks), computed=sequence.computed)

    def end_read(self, sequence_id: int) -> None:
        sequence = self.sequences[sequence_id]
        if self.finish_work(sequence):
            self._leave_borrowing(sequence)

    def end_borrow(self, sequence_id: int, confirmed: int, cached: int = 0) -> None:
        if sequence := self._find(sequence_id, State.BORROWING):
            sequence.confirmed = confirmed
            sequence.cached = max(sequence.cached, cached)
            self._leave_borrowing(sequence)

    def release(self, sequence_id: int, tokens: list[int]) -> None:
        """Lets a held sequence run, after the tokens that its old node has made meanwhile."""
        if sequence := self._find(sequence_id, State.HELD):
            sequence.tokens += tokens
            sequence.samples = True
            sequence.move_to(State.RUNNING)

    def confirm(self, sequence_id: int) -> None:
        """Vouches that a loan's blocks were held from their announcement until now, and ends the loan."""
        loan = self._find(sequence_id, State.LENT)
        if loan is None:
            self.events.append(messages.Refused(sequence_id, "the loan no longer stands"))
            return
        prompt_hash = loan.prompt.prefix(loan.computed + loan.lookahead).digest()
        self.events.append(messages.Confirmed(sequence_id, loan.computed, prompt_hash, loan.cached))
        self.end(loan)

    def advanced(self, sequence: Sequence) -> None:
        """Acts on a rise of `computed`: caches the new KV, tells a borrower of it, and parks a finished prompt."""
        sequence.cache.commit(sequence.computed)
        is_finished = not sequence.samples and (
            sequence.computed == sequence.known or sequence.request.purpose is Purpose.SHARE
        )
        if sequence.is_loan:
            self._announce(sequence, last=is_finished)
        if not is_finished:
            if sequence.state is not State.RUNNING:
                sequence.move_to(State.RUNNING)
        elif sequence.is_loan:
            sequence.move_to(State.LENT)
        else:
            sequence.move_to(State.HELD)
            self.events.append(messages.Held(sequence.request.id))

    def preempt(self, sequence: Sequence) -> None:
        """Takes the blocks of a sequence that has nothing in flight. It starts again from what the cache keeps."""
        self.admission.remove(sequence)
        sequence.move_to(State.WAITING)
        sequence.cache.release()
        sequence.computed = 0
        sequence.scheduled = 0
        sequence.pixels.clear()
        self.admission.enqueue(sequence, resumed=True)

    def refuse(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence that cannot go on. If it is a loan, its borrower then computes the KV itself."""
        self.events.append(messages.Refused(sequence.request.id, reason))
        self.end(sequence)

    def end(self, sequence: Sequence) -> None:
        self.admission.remove(sequence)
        sequence.move_to(State.ENDED)
        self._count_itl_target(sequence.request, -1)
        if sequence.is_loan:
            self.grants.append(Grant(sequence.request.loan_key, None))
        self._free_if_idle(sequence)

    def finish_work(self, sequence: Sequence) -> bool:
        """Notes that a step or a transfer is done with the sequence's blocks. Returns whether the sequence lives."""
        sequence.busy -= 1
        if sequence.state is State.ENDED:
            self._free_if_idle(sequence)
            return False
        return True

    def _count_itl_target(self, request: messages.Submit, change: int) -> None:
        if request.purpose is Purpose.SHARE:
            return
        self._itl_targets[request.itl_target_s] += change
        if not self._itl_targets[request.itl_target_s]:
            del self._itl_targets[request.itl_target_s]
        if self._itl_targets:
            self.itl_target_s = min((target_s for target_s in self._itl_targets if target_s), default=0.0)

    def _free_if_idle(self, sequence: Sequence) -> None:
        if not sequence.busy:
            sequence.cache.release()
            del self.sequences[sequence.request.id]

    def _find(self, sequence_id: int, state: State) -> Sequence | None:
        sequence = self.sequences.get(sequence_id)
        return sequence if sequence and sequence.state is state else None

    def _borrow_or_run(self, sequence: Sequence) -> None:
        """Moves a sequence on, once this node's cache or a lender has given it what it could."""
        request = sequence.request
        if sequence.state is not State.BORROWING:
            sequence.cached = sequence.computed
            if request.purpose is not Purpose.SHARE:
                self.queried_tokens += len(sequence.tokens)
                self.hit_tokens += sequence.computed
        sequence.scheduled = sequence.computed
        missing = sequence.skippable - sequence.computed
        borrows = sequence.may_borrow and missing >= max(1, request.borrow_min_tokens or 0)
        sequence.may_borrow = False  # After a failed loan or a preemption, the sequence computes its own KV.
        if borrows:
            sequence.move_to(State.BORROWING)
            self.events.append(messages.WantsLoan(request.id, sequence.computed, sequence.skippable))
            return
        # What a sequence finds in the cache after a preemption is its own work, and no hit to report.
        if sequence.cached and not sequence.is_loan and not sequence.has_run:
            self.events.append(messages.Cached(request.id, sequence.cached))
        sequence.has_run = True
        self.advanced(sequence)

    def _leave_borrowing(self, sequence: Sequence) -> None:
        # A read that is still going would overwrite whatever a step computed in its blocks.
        if sequence.confirmed is not None and not sequence.busy:
            sequence.computed = sequence.cache.adopt_loan(sequence.computed, sequence.confirmed)
            self._borrow_or_run(sequence)

    def _announce(self, loan: Sequence, *, last: bool) -> None:
        """Grants the borrower the loan's new blocks. Only the last announcement has a partial block or a state."""
        end = loan.computed if last else loan.cache.full_until(loan.computed)
        if end > loan.announced or last:
            blocks = loan.cache.extents(loan.announced, end)
            recent_blocks = loan.cache.recent_extents(loan.request.lend_from, end) if last else []
            self.grants.append(Grant(loan.request.loan_key, blocks + recent_blocks))
            self.events.append(messages.Lendable(loan.request.id, blocks, end, last, recent_blocks))
            loan.announced = max(loan.announced, end)
