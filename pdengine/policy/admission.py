"""Which waiting sequences get blocks. Each takes all that its tokens need at once, or goes on waiting."""

from collections import deque
from collections.abc import Iterator

from pdengine.messages import Purpose
from pdengine.policy.cache import Cache, Reservation
from pdengine.policy.sequence import Sequence, State

# Blocks in these states are freed only by the progress of another node.
_DEPENDS_ON_PEER = (State.RESTORING, State.BORROWING, State.HELD)


class Admission:
    def __init__(self, cache: Cache, block_size: int, max_num_seqs: int) -> None:
        self._cache = cache
        self._block_size = block_size
        self._max_num_seqs = max_num_seqs
        # Loans queue apart: behind a sequence they would wait for whatever it waits for.
        self._loans: deque[Sequence] = deque()
        self._generating: deque[Sequence] = deque()
        self.admitted: dict[Sequence, None] = {}  # oldest first
        self._num_generating = 0

    @property
    def waiting(self) -> list[Sequence]:
        return [*self._loans, *self._generating]

    def enqueue(self, sequence: Sequence, *, first: bool = False) -> None:
        queue = self._loans if sequence.is_loan else self._generating
        # A loan of cached blocks never waits, so it holds nobody up.
        if first or sequence.order.purpose is Purpose.SHARE:
            queue.appendleft(sequence)
        else:
            queue.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.admitted:
            del self.admitted[sequence]
            self._num_generating -= not sequence.is_loan
        else:
            (self._loans if sequence.is_loan else self._generating).remove(sequence)

    def admit(self, *, loans_first: bool) -> Iterator[tuple[Sequence, Reservation | None]]:
        """Yields sequences with their blocks; or a loan with None, which the caller must refuse and remove."""
        for queue in (self._loans, self._generating) if loans_first else (self._generating, self._loans):
            while queue and (queue is self._loans or self._num_generating < self._max_num_seqs):
                sequence = queue[0]
                if reservation := self._reserve(sequence):
                    self.admitted[queue.popleft()] = None
                    self._num_generating += not sequence.is_loan
                    yield sequence, reservation
                elif sequence.is_loan and self._would_wait_on_peers(sequence):
                    yield sequence, None
                else:
                    break

    def _reserve(self, sequence: Sequence) -> Reservation | None:
        hashes = sequence.block_keys(0, sequence.skippable // self._block_size, self._block_size)
        if sequence.order.purpose is Purpose.SHARE:
            return self._cache.reserve(hashes, None)
        # A block of headroom for each sequence that grows, so that admitting one does not preempt another.
        headroom = 0 if sequence.is_loan else self._num_generating
        return self._cache.reserve(hashes if self._cache.enabled else [], self._blocks_needed(sequence), headroom)

    def _would_wait_on_peers(self, loan: Sequence) -> bool:
        """If so, that peer may in turn be waiting for this node, and neither would ever go on."""
        tied = {block for other in self.admitted if other.state in _DEPENDS_ON_PEER for block in other.blocks}
        return self._blocks_needed(loan) > self._cache.pool.num_blocks - len(tied)

    def _blocks_needed(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_size)
