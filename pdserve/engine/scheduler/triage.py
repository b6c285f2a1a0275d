"""Past capacity, lets the prompts that can still get their first token in time go before those that cannot.

In order of arrival, a queue that is longer than the TTFT target makes every request late. A prompt that is late
anyway therefore steps aside. It gets what the others leave, and one turn in eight whatever they leave, so it is never
starved. All of this happens among one tenant's sequences of equal priority.
"""

from collections.abc import Collection

from pdserve.common.steptime import StepTime
from pdserve.engine.scheduler.sequence import Sequence, State

# Late sequences go first once they have been overtaken this many times.
MAX_OVERTAKEN = 7
# A tenant's late prompts may hold this share of the batch and of the KV pool. The others wait without blocks.
_LATE_SHARE = 0.25
_MIN_LATE_SEQUENCES = 2
# A prompt is done only when its last step ends, and predictions err. One that just misses wastes its turn.
_WORK_MARGIN = 1.2


class Triage:
    def __init__(self, max_num_seqs: int, num_blocks: int) -> None:
        self._max_late_sequences = max(_MIN_LATE_SEQUENCES, _LATE_SHARE * max_num_seqs)
        self._max_late_blocks = _LATE_SHARE * num_blocks
        self._prompts: list[Sequence] = []  # The admitted sequences whose prompts are unfinished.
        self._model = StepTime()
        self._slowdown = 1.0
        self._earliest_s = 0.0

    def look_ahead(self, earliest_s: float, model: StepTime, slowdown: float) -> None:
        """`earliest_s` is when the next step could end. A prompt takes `slowdown` times as long as its arithmetic."""
        self._earliest_s = earliest_s
        self._model = model
        self._slowdown = slowdown
        self._prompts = [sequence for sequence in self._prompts if _is_unfinished(sequence)]
        mark_overdue(self._prompts, earliest_s)

    def would_be_late(self, sequence: Sequence, cached_tokens: int) -> bool:
        """Whether a waiting sequence would miss its deadline if it were admitted now."""
        request = sequence.request
        assert request.deadline_s is not None
        if sequence.may_borrow:
            return self._earliest_s + request.loan_s > request.deadline_s
        computing = [other for other in self._prompts if other.state is State.RUNNING]
        work_s = self._model.chunk_s(cached_tokens, sequence.reusable - cached_tokens)
        for other in computing:
            if _is_ahead_of(other, sequence) and not other.late:
                work_s += self._model.chunk_s(other.scheduled, other.known - other.scheduled)
        tenants = {request.tenant, *(other.request.tenant for other in computing)}
        return self._earliest_s + _WORK_MARGIN * work_s * self._slowdown * len(tenants) > request.deadline_s

    def has_room_for_late(self, sequence: Sequence) -> bool:
        """Loans are counted separately, or late borrowers on two nodes could keep each other's loans out."""
        alike = [other for other in self._prompts if other.late and other.is_loan == sequence.is_loan]
        late = [other for other in alike if _is_ahead_of(other, sequence)]
        blocks = sum(other.cache.num_blocks for other in late)
        return len(late) < self._max_late_sequences and blocks < self._max_late_blocks

    def note_admitted(self, sequence: Sequence) -> None:
        sequence.overtaken = 0
        if sequence.request.deadline_s is not None and sequence not in self._prompts:
            self._prompts.append(sequence)


def mark_overdue(sequences: list[Sequence], earliest_s: float) -> None:
    """Marks the sequences as late whose deadline comes before the next step could end."""
    for sequence in sequences:
        deadline_s = sequence.request.deadline_s
        if deadline_s is not None and deadline_s < earliest_s:
            sequence.late = sequence.awaits_prompt


def on_time_first(sequences: list[Sequence]) -> list[Sequence]:
    """Late sequences go last, or first when it is their turn. Sorting the result by tenant and priority keeps that."""
    if not any(sequence.late for sequence in sequences):
        return sequences
    has_turn = {_queue_of(sequence) for sequence in sequences if sequence.late and sequence.overtaken >= MAX_OVERTAKEN}
    return sorted(sequences, key=lambda sequence: sequence.late != (_queue_of(sequence) in has_turn))


def count_overtaking(sequences: list[Sequence], served: Collection[Sequence]) -> None:
    """Notes which late sequences got nothing of a step in which others of their queue were served."""
    if late := [sequence for sequence in sequences if sequence.late]:
        overtakers = {_queue_of(sequence) for sequence in sequences if sequence in served and not sequence.late}
        had_turn = {_queue_of(sequence) for sequence in late if sequence in served}
        for sequence in late:
            if _queue_of(sequence) in had_turn:
                sequence.overtaken = 0
            elif _queue_of(sequence) in overtakers:
                sequence.overtaken += 1


def _queue_of(sequence: Sequence) -> tuple[int, int]:
    return sequence.request.tenant, sequence.request.priority


def _is_ahead_of(other: Sequence, sequence: Sequence) -> bool:
    return other.request.tenant == sequence.request.tenant and other.request.priority <= sequence.request.priority


def _is_unfinished(sequence: Sequence) -> bool:
    state = sequence.state
    if state is State.RUNNING:
        return sequence.is_unanswered if sequence.samples else sequence.scheduled < sequence.known
    return state is State.BORROWING or state is State.RESTORING
