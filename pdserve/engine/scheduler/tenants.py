"""Tracks what each tenant waits for, and how much of a node it holds. A tenant stands for an API key."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from pdserve.engine.scheduler.sequence import Sequence

_QUEUE_ORDER = attrgetter("queue_order")


class WaitingQueue:
    """A queue for each tenant, sorted by `Sequence.queue_order`."""

    def __init__(self) -> None:
        self.by_tenant: dict[int, list[Sequence]] = {}

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self.by_tenant.values())

    def add(self, sequence: Sequence) -> None:
        insort(self.by_tenant.setdefault(sequence.request.tenant, []), sequence, key=_QUEUE_ORDER)

    def remove(self, sequence: Sequence) -> None:
        queue = self.by_tenant[sequence.request.tenant]
        del queue[bisect_left(queue, sequence.queue_order, key=_QUEUE_ORDER)]
        if not queue:
            del self.by_tenant[sequence.request.tenant]


class ReusedBlocks:
    """The cached blocks that each tenant's admitted sequences began with, and how many of them use each."""

    def __init__(self) -> None:
        self._users: dict[int, Counter[int]] = {}  # For each tenant, the number of its sequences that use each block.
        self._of_sequence: dict[Sequence, list[int]] = {}

    def add(self, sequence: Sequence) -> None:
        if blocks := sequence.cache.reused_blocks:
            self._of_sequence[sequence] = blocks
            self._users.setdefault(sequence.request.tenant, Counter()).update(blocks)

    def remove(self, sequence: Sequence) -> None:
        if blocks := self._of_sequence.pop(sequence, None):
            users = self._users[sequence.request.tenant]
            for block in blocks:
                users[block] -= 1
                if not users[block]:
                    del users[block]
            if not users:
                del self._users[sequence.request.tenant]

    def count_distinct(self, tenant: int) -> int:
        return len(self._users.get(tenant, ()))

    def count_own(self, sequence: Sequence) -> int:
        """Counts the blocks that the sequence did not find in the cache."""
        return sequence.cache.num_blocks - len(self._of_sequence.get(sequence, ()))

    def count_unshared(self, sequence: Sequence) -> int:
        """Counts the blocks that the sequence's tenant would no longer hold without it."""
        reused = self._of_sequence.get(sequence, [])
        # A sequence that shares a block also shares all blocks before it, so the shared ones are a prefix.
        shared = bisect_left(reused, True, key=lambda block: self._users[sequence.request.tenant][block] == 1)
        return sequence.cache.num_blocks - shared


class Shares:
    """A tenant's share is its fraction of the batch plus its fraction of the KV pool. A common prefix counts once.

    Both fractions are scaled to whole numbers, so that equal shares compare as equal.
    """

    def __init__(self, admitted: Iterable[Sequence], reused: ReusedBlocks, max_num_seqs: int, num_blocks: int) -> None:
        self._reused = reused
        self._slot_cost = num_blocks
        self._block_cost = max_num_seqs
        self.by_tenant: defaultdict[int, int] = defaultdict(int)
        for sequence in admitted:
            self.by_tenant[sequence.request.tenant] += self.cost(sequence, reused.count_own(sequence))
        for tenant in self.by_tenant:
            self.by_tenant[tenant] += reused.count_distinct(tenant) * self._block_cost

    def cost(self, sequence: Sequence, num_blocks: int) -> int:
        """Returns what a sequence with this many blocks adds to its tenant's share. A loan takes no batch slot."""
        return num_blocks * self._block_cost + (0 if sequence.is_loan else self._slot_cost)

    def cost_of_admitted(self, sequence: Sequence) -> int:
        return self.cost(sequence, self._reused.count_unshared(sequence))
