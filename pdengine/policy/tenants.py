"""What each tenant waits for, and how much of a node it holds. A tenant stands for an API key."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from pdengine.policy.sequence import Sequence

_QUEUE_ORDER = attrgetter("queue_order")


class WaitingQueue:
    """A queue for each tenant, sorted by `Sequence.queue_order`."""

    def __init__(self) -> None:
        self.by_tenant: dict[int, list[Sequence]] = {}

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self.by_tenant.values())

    def add(self, sequence: Sequence) -> None:
        insort(self.by_tenant.setdefault(sequence.order.tenant, []), sequence, key=_QUEUE_ORDER)

    def remove(self, sequence: Sequence) -> None:
        queue = self.by_tenant[sequence.order.tenant]
        del queue[bisect_left(queue, sequence.queue_order, key=_QUEUE_ORDER)]
        if not queue:
            del self.by_tenant[sequence.order.tenant]


class Shares:
    """A tenant's share is its fraction of the batch plus its fraction of the KV pool.

    Both fractions are scaled to whole numbers, so that equal shares compare as equal.
    """

    def __init__(self, admitted: Iterable[Sequence], max_num_seqs: int, num_blocks: int) -> None:
        self._slot_cost = num_blocks
        self._block_cost = max_num_seqs
        self.by_tenant: defaultdict[int, int] = defaultdict(int)
        for sequence in admitted:
            self.by_tenant[sequence.order.tenant] += self.cost(sequence, len(sequence.blocks))

    def cost(self, sequence: Sequence, num_blocks: int) -> int:
        """What a sequence with this many blocks adds to its tenant's share. A loan takes no slot in the batch."""
        return num_blocks * self._block_cost + (0 if sequence.is_loan else self._slot_cost)
