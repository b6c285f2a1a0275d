"""Decides which waiting sequences get blocks. A sequence takes all that its tokens need at once, or waits."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from pdserve.engine.cache.manager import CacheHit, CacheManager
from pdserve.engine.messages import Purpose
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.scheduler.tenants import ReusedBlocks, Shares, WaitingQueue
from pdserve.engine.scheduler.triage import MAX_OVERTAKEN, Triage

# The blocks of sequences in these states are freed only by the progress of another node.
_DEPENDS_ON_PEER = (State.RESTORING, State.BORROWING, State.HELD)
# The order among one tenant's waiting sequences of equal priority.
_RESUMED, _NEW, _LATE = range(3)


class Admission:
    """The tenant with the smallest share of the node goes next."""

    def __init__(self, cache: CacheManager, max_num_seqs: int) -> None:
        self._cache = cache
        self._max_num_seqs = max_num_seqs
        # Loans have queues of their own. Behind a sequence, a loan would wait for whatever that sequence waits for.
        self._queues = {purpose: WaitingQueue() for purpose in Purpose}
        self._arrivals = count()
        self._per_tenant: Counter[int] = Counter()  # Counts both waiting and admitted sequences.
        self._num_generating = 0
        self._num_waiting = 0
        self.triage = Triage(max_num_seqs, cache.num_blocks)
        self.admitted: dict[Sequence, None] = {}  # An ordered set, with the oldest first.
        self.reused = ReusedBlocks()
        self.blocked: list[list[Sequence]] = []  # The tenants' queues at which the last `admit` stopped.

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self._queues.values() for sequence in queue]

    @property
    def has_waiting(self) -> bool:
        return self._num_waiting > 0

    @property
    def is_contended(self) -> bool:
        return len(self._per_tenant) > 1

    @property
    def free_slots(self) -> int:
        return self._max_num_seqs - self._num_generating

    @property
    def free_blocks(self) -> int:
        return self._cache.num_blocks - self._cache.num_in_use

    @property
    def growth_blocks(self) -> int:
        """The blocks that let each sequence grow by a page."""
        return self._num_generating * self._cache.shape.blocks_per_page

    def shares(self) -> Shares:
        return Shares(self.admitted, self.reused, self._max_num_seqs, self._cache.num_blocks)

    def headroom(self, sequence: Sequence) -> int:
        """Returns the blocks to leave free: those for growth, so that admission causes no preemption."""
        return 0 if sequence.is_loan else self.growth_blocks

    def enqueue(self, sequence: Sequence, *, resumed: bool = False) -> None:
        """A `resumed` sequence goes before its tenant's new sequences of the same priority."""
        arrival = sequence.queue_order[-1] if sequence.queue_order else next(self._arrivals)
        sequence.late = sequence.late and sequence.awaits_prompt
        rank = _LATE if sequence.late else _RESUMED if resumed else _NEW
        sequence.queue_order = (sequence.request.priority, rank, arrival)
        self._queues[sequence.request.purpose].add(sequence)
        self._num_waiting += 1
        self._per_tenant[sequence.request.tenant] += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.admitted:
            del self.admitted[sequence]
            self.reused.remove(sequence)
            self._num_generating -= not sequence.is_loan
        else:
            self._queues[sequence.request.purpose].remove(sequence)
            self._num_waiting -= 1
        tenant = sequence.request.tenant
        self._per_tenant[tenant] -= 1
        if not self._per_tenant[tenant]:
            del self._per_tenant[tenant]

    def admit(self, *, loans_first: bool) -> Iterator[tuple[Sequence, CacheHit | None]]:
        """Yields each sequence that got its blocks, with its hit. The caller must refuse a loan whose hit is None."""
        self.blocked = []
        if not self.has_waiting:
            return
        computing = (Purpose.PREFILL, Purpose.GENERATE) if loans_first else (Purpose.GENERATE, Purpose.PREFILL)
        # A loan of cached blocks never waits, so it holds nobody up.
        for purpose in (Purpose.SHARE, *computing):
            queue = self._queues[purpose]
            if queue.by_tenant:
                yield from self._admit_from(queue)

    def _admit_from(self, queue: WaitingQueue) -> Iterator[tuple[Sequence, CacheHit | None]]:
        shares = self.shares() if len(queue.by_tenant) > 1 else None
        passed_over: set[int] = set()
        first_blocked: Sequence | None = None
        while waiting := _next_tenant(queue, shares, passed_over):
            if self._turns_late(waiting[0]):
                self._put_back_as_late(waiting[0])
                continue
            oldest_late = _oldest_late(waiting)
            sequence = self._next_of(waiting[0], oldest_late)
            if sequence is None or (first_blocked and not self._may_pass(sequence, first_blocked)):
                passed_over.add(waiting[0].request.tenant)
                continue
            has_slot = sequence.is_loan or self.free_slots > 0
            hit = self._reserve(sequence) if has_slot else None
            if hit is not None:
                queue.remove(sequence)
                self._num_waiting -= 1
                self.admitted[sequence] = None
                self._num_generating += not sequence.is_loan
                if oldest_late:
                    oldest_late.overtaken += 1
                self.triage.note_admitted(sequence)
                self.reused.add(sequence)
                yield sequence, hit
                if shares and sequence in self.admitted:
                    shares.by_tenant[sequence.request.tenant] += shares.cost_of_admitted(sequence)
            elif sequence.is_loan and self._would_wait_on_peers(sequence):
                yield sequence, None
            else:
                # Later late sequences are not listed. They might not be admitted even if others were preempted.
                self.blocked.append([sequence] if sequence.late else waiting[: _count_on_time(waiting)])
                passed_over.add(sequence.request.tenant)
                first_blocked = first_blocked or sequence

    def _may_pass(self, sequence: Sequence, blocked: Sequence) -> bool:
        """Whether `blocked` will still fit once the sequences that came before it have ended, and so cannot starve."""
        later = [other for other in self.admitted if other.queue_order[-1] > blocked.queue_order[-1]]
        blocks = sum(other.cache.num_blocks for other in later) + sequence.blocks_needed + blocked.blocks_needed
        return blocks + self.headroom(blocked) <= self._cache.num_blocks

    def _turns_late(self, sequence: Sequence) -> bool:
        if sequence.request.deadline_s is None or sequence.queue_order[1] != _NEW or not sequence.awaits_prompt:
            return False
        return self.triage.would_be_late(sequence, sequence.cache.count_cached(sequence.skippable))

    def _put_back_as_late(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.late = True
        self.enqueue(sequence)

    def _next_of(self, first: Sequence, oldest_late: Sequence | None) -> Sequence | None:
        """Chooses a tenant's next sequence. Returns None if all are late, and late ones hold enough blocks."""
        if oldest_late and first.queue_order[1] != _RESUMED:
            has_turn = first.late or oldest_late.overtaken >= MAX_OVERTAKEN
            if has_turn and self.triage.has_room_for_late(oldest_late):
                return oldest_late
        return None if first.late else first

    def _reserve(self, sequence: Sequence) -> CacheHit | None:
        if sequence.request.purpose is Purpose.SHARE:
            return sequence.cache.reserve_cached(sequence.skippable)
        return sequence.cache.reserve(
            len(sequence.tokens),
            reuse_until=sequence.skippable,
            shared=sequence.request.shared_tokens,
            headroom=self.headroom(sequence),
        )

    def _would_wait_on_peers(self, loan: Sequence) -> bool:
        """Whether the loan needs blocks that only a peer's progress can free. That peer may be waiting for us."""
        tied = [other.cache for other in self.admitted if other.state in _DEPENDS_ON_PEER]
        num_tied = len({block for cache in tied for block in cache.blocks})
        num_tied += sum(cache.num_recent_blocks for cache in tied)
        return num_tied > 0 and self._cache.max_blocks(len(loan.tokens)) > self._cache.num_blocks - num_tied


def _oldest_late(waiting: list[Sequence]) -> Sequence | None:
    """Returns the oldest late sequence among those with the first priority in a tenant's queue."""
    priority = waiting[0].request.priority
    index = bisect_left(waiting, (priority, _LATE), key=attrgetter("queue_order"))
    return waiting[index] if index < len(waiting) and waiting[index].request.priority == priority else None


def _count_on_time(waiting: list[Sequence]) -> int:
    """Returns how many sequences come before the first late one."""
    return next((index for index, sequence in enumerate(waiting) if sequence.late), len(waiting))


def _next_tenant(queue: WaitingQueue, shares: Shares | None, passed_over: set[int]) -> list[Sequence]:
    """Returns the queue of the tenant with the smallest share. A tie goes to the sequence that came first."""
    queues = [waiting for tenant, waiting in queue.by_tenant.items() if tenant not in passed_over]
    if shares is None or not queues:
        return queues[0] if queues else []
    return min(queues, key=lambda waiting: (shares.by_tenant[waiting[0].request.tenant], waiting[0].queue_order[-1]))
