"""Shares a busy node evenly among tenants: who gives up its blocks, and whose prompt is computed next.

An idle node goes whole to whoever asks, so a tenant that comes later must be able to take its share back.
"""

from collections import defaultdict
from itertools import count

from pdserve.engine import messages
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.scheduler.tenants import Shares

# A tenant with less than this fraction of an even share is underserved.
_UNDERSERVED = 0.5


class Fairness:
    def __init__(self, lifecycle: SequenceLifecycle) -> None:
        self._lifecycle = lifecycle
        self._admission = lifecycle.admission
        self._yielding: list[Sequence] = []
        self._last_turn: dict[int, int] = {}  # For each tenant, when its prompts last came first in a step.
        self._turns = count(1)

    def make_way(self) -> int:
        """Preempts sequences for a tenant that waits with less than its share. Returns how many."""
        if not self._yielding and self._admission.is_contended:
            for blocked in self._admission.blocked:
                self._yielding = self._yielding or self._victims_for(blocked)
        if not self._yielding:
            return 0
        victims = self._yielding
        self._yielding = []
        preempted = 0
        for victim in victims:
            victim.yielding = False
            if victim.is_loan and _is_announced(victim):
                # Its borrower may be reading, so the blocks cannot be lent again under the same loan.
                self._lifecycle.refuse(victim, "another key needs its blocks")
                preempted += 1
            elif victim.state is State.BORROWING:
                # Reads and a confirmation may still come for these blocks, so the sequence cannot keep its id.
                self._lifecycle.events.append(messages.Evicted(victim.request.id))
                self._lifecycle.end(victim)
                preempted += 1
            elif victim.state is State.RUNNING and victim.busy:
                victim.yielding = True
                self._yielding.append(victim)
            elif victim.state is State.RUNNING:
                self._lifecycle.preempt(victim)
                preempted += 1
        return preempted

    def relieve_full_pool(self) -> None:
        """Preempts the youngest sequence of the lowest priority, from the tenant with the largest share.

        A loan grows only if others have come to share the pages of its window. It goes only if no sequence can.
        """
        shares = self._admission.shares().by_tenant
        running = [sequence for sequence in reversed(self._admission.admitted) if sequence.state is State.RUNNING]
        victim = max(running, key=lambda each: (not each.is_loan, shares[each.request.tenant], each.request.priority))
        if victim.is_loan:
            self._lifecycle.refuse(victim, "its pool is full")
        else:
            self._lifecycle.preempt(victim)

    def in_chunk_order(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Tenants take turns at being first in a step. One tenant's prompts go by priority, and then oldest first."""
        last_turn = {
            sequence.request.tenant: self._last_turn.get(sequence.request.tenant, 0) for sequence in prefilling
        }

        def sort_key(sequence: Sequence) -> tuple[int, int, int]:
            request = sequence.request
            return last_turn[request.tenant], request.tenant, request.priority

        ordered = sorted(prefilling, key=sort_key)
        last_turn[ordered[0].request.tenant] = next(self._turns)
        self._last_turn = last_turn
        return ordered

    def underserved(self) -> set[int]:
        """Returns the tenants that hold far less than an even share of what is admitted."""
        if not self._admission.is_contended:
            return set()
        shares = self._admission.shares().by_tenant
        total = sum(shares.values())
        return {tenant for tenant, share in shares.items() if share * len(shares) < _UNDERSERVED * total}

    def _victims_for(self, claimants: list[Sequence]) -> list[Sequence]:
        """Chooses victims to make room for one tenant's waiting sequences, until its share would exceed theirs."""
        admission = self._admission
        shares = admission.shares()
        tenant = claimants[0].request.tenant
        if shares.by_tenant[tenant] >= max(shares.by_tenant.values()):
            return []
        candidates = self._candidates(without=tenant)
        free_slots = admission.free_slots
        free_blocks = admission.free_blocks
        victims: list[Sequence] = []
        for claimant in claimants:
            needed = claimant.blocks_needed
            shares.by_tenant[tenant] += shares.cost(claimant, needed)
            free_slots -= not claimant.is_loan
            free_blocks -= needed
            headroom = admission.headroom(claimant)
            taken: list[Sequence] = []
            while free_slots < 0 or free_blocks < headroom:
                victim = _take_victim(candidates, shares, min_share=shares.by_tenant[tenant])
                if victim is None:
                    return victims
                taken.append(victim)
                free_slots += not victim.is_loan
                free_blocks += admission.reused.count_unshared(victim)
            victims += taken
        return victims

    def _candidates(self, without: int) -> dict[int, list[Sequence]]:
        """Lists each other tenant's sequences that can give up their blocks. The last in a list goes first."""
        candidates: defaultdict[int, list[Sequence]] = defaultdict(list)
        for sequence in sorted(self._admission.admitted, key=lambda sequence: sequence.request.priority):
            if sequence.request.tenant != without and _can_yield(sequence):
                candidates[sequence.request.tenant].append(sequence)
        return candidates


def _take_victim(candidates: dict[int, list[Sequence]], shares: Shares, min_share: int) -> Sequence | None:
    """The victim's tenant keeps at least `min_share`, or the two tenants would preempt each other in turn."""
    for tenant in sorted(candidates, key=shares.by_tenant.__getitem__, reverse=True):
        if sequences := candidates[tenant]:
            share_left = shares.by_tenant[tenant] - shares.cost_of_admitted(sequences[-1])
            if share_left >= min_share:
                shares.by_tenant[tenant] = share_left
                return sequences.pop()
    return None


def _can_yield(sequence: Sequence) -> bool:
    has_computed = sequence.scheduled > sequence.cached
    # A victim may get its blocks back at once. If it lost its pixels each time, it would fetch them for ever.
    if sequence.pixels and not has_computed:
        return False
    if sequence.is_loan:  # A loan gives way only while it has computed nothing.
        return sequence.state is State.RUNNING and not has_computed
    return sequence.state in (State.RUNNING, State.BORROWING)


def _is_announced(loan: Sequence) -> bool:
    return loan.announced > loan.request.lend_from
