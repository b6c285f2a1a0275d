"""Which waiting sequences get blocks. Each takes all that its tokens need at once, or goes on waiting."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from pdengine.messages import Purpose
from pdengine.policy.cache import Cache, Reservation
from pdengine.policy.sequence import Sequence, State
from pdengine.policy.tenants import Shares, WaitingQueue

# Blocks in these states are freed only by the progress of another node.
_DEPENDS_ON_PEER = (State.RESTORING, State.BORROWING, State.HELD)


class Admission:
    """The tenant with the smallest share of the node goes next."""

    def __init__(self, cache: Cache, block_size: int, max_num_seqs: int) -> None:
        self._cache = cache
        self._block_size = block_size
        self._max_num_seqs = max_num_seqs
        # Loans queue apart: behind a sequence they would wait for whatever it waits for.
        self._queues = {purpose: WaitingQueue() for purpose in Purpose}
        self._arrivals = count()
        self._per_tenant: Counter[int] = Counter()  # sequences, waiting or admitted
        self._num_generating = 0
        self.admitted: dict[Sequence, None] = {}  # oldest first
        self.blocked: list[list[Sequence]] = []  # the tenants' queues at which the last `admit` stopped

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self._queues.values() for sequence in queue]

    @property
    def is_contended(self) -> bool:
        return len(self._per_tenant) > 1

    @property
    def free_slots(self) -> int:
        return self._max_num_seqs - self._num_generating

    @property
    def free_blocks(self) -> int:
        return self._cache.pool.num_blocks - self._cache.num_in_use

    def shares(self) -> Shares:
        return Shares(self.admitted, self._max_num_seqs, self._cache.pool.num_blocks)

    def blocks_needed(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_size)

    def headroom(self, sequence: Sequence) -> int:
        """A spare block for each sequence that grows, so that admitting one does not preempt another."""
        return 0 if sequence.is_loan else self._num_generating

    def enqueue(self, sequence: Sequence, *, first: bool = False) -> None:
        """With `first`, it goes before its tenant's new sequences of the same priority."""
        arrival = sequence.queue_order[-1] if sequence.queue_order else next(self._arrivals)
        sequence.queue_order = (sequence.order.priority, not first, arrival)
        self._queues[sequence.order.purpose].add(sequence)
        self._per_tenant[sequence.order.tenant] += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.admitted:
            del self.admitted[sequence]
            self._num_generating -= not sequence.is_loan
        else:
            self._queues[sequence.order.purpose].remove(sequence)
        tenant = sequence.order.tenant
        self._per_tenant[tenant] -= 1
        if not self._per_tenant[tenant]:
            del self._per_tenant[tenant]

    def admit(self, *, loans_first: bool) -> Iterator[tuple[Sequence, Reservation | None]]:
        """Yields sequences with their blocks; or a loan with None, which the caller must refuse and remove."""
        self.blocked = []
        computing = (Purpose.PREFILL, Purpose.GENERATE) if loans_first else (Purpose.GENERATE, Purpose.PREFILL)
        # A loan of cached blocks never waits, so it holds nobody up.
        for purpose in (Purpose.SHARE, *computing):
            if (queue := self._queues[purpose]).by_tenant:
                yield from self._admit_from(queue)

    def _admit_from(self, queue: WaitingQueue) -> Iterator[tuple[Sequence, Reservation | None]]:
        shares = self.shares() if len(queue.by_tenant) > 1 else None
        while queue.by_tenant:
            waiting = _next_tenant(queue, shares)
            sequence = waiting[0]
            has_slot = sequence.is_loan or self.free_slots > 0
            if has_slot and (reservation := self._reserve(sequence)):
                queue.remove(sequence)
                self.admitted[sequence] = None
                self._num_generating += not sequence.is_loan
                if shares:
                    shares.by_tenant[sequence.order.tenant] += shares.cost(sequence, len(reservation.blocks))
                yield sequence, reservation
            elif sequence.is_loan and self._would_wait_on_peers(sequence):
                yield sequence, None
            else:
                self.blocked.append(waiting)
                return

    def _reserve(self, sequence: Sequence) -> Reservation | None:
        hashes = sequence.block_keys(0, sequence.skippable // self._block_size, self._block_size)
        if sequence.order.purpose is Purpose.SHARE:
            return self._cache.reserve(hashes, None)
        hashes = hashes if self._cache.enabled else []
        return self._cache.reserve(hashes, self.blocks_needed(sequence), self.headroom(sequence))

    def _would_wait_on_peers(self, loan: Sequence) -> bool:
        """If so, that peer may in turn be waiting for this node, and neither would ever go on."""
        tied = {block for other in self.admitted if other.state in _DEPENDS_ON_PEER for block in other.blocks}
        return self.blocks_needed(loan) > self._cache.pool.num_blocks - len(tied)


def _next_tenant(queue: WaitingQueue, shares: Shares | None) -> list[Sequence]:
    """The queue of the tenant with the smallest share. Of equals, that whose next sequence came first."""
    if shares is None:
        return next(iter(queue.by_tenant.values()))
    by_tenant = queue.by_tenant
    return by_tenant[
        min(by_tenant, key=lambda tenant: (shares.by_tenant[tenant], by_tenant[tenant][0].queue_order[-1]))
    ]
