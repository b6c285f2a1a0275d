"""A sequence as the scheduler sees it, and its lifecycle. A loan is a sequence that never samples."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pdcluster.registry.records import SUSPECT_TOKENS
from pdengine.messages import Purpose, Submit


class State(Enum):
    WAITING = auto()  # has no blocks
    RESTORING = auto()  # its prefix is coming back from the host tier
    BORROWING = auto()
    RUNNING = auto()
    HELD = auto()  # has its KV, and waits for the router to release it
    LENT = auto()  # all of its blocks are announced, and the borrower is reading
    ENDED = auto()


_AFTER_KV_ARRIVES = {State.RUNNING, State.HELD, State.LENT, State.ENDED}
_TRANSITIONS = {
    State.WAITING: {State.RESTORING, State.BORROWING, *_AFTER_KV_ARRIVES},
    State.RESTORING: {State.BORROWING, *_AFTER_KV_ARRIVES},
    State.BORROWING: _AFTER_KV_ARRIVES,
    State.RUNNING: {State.WAITING, State.HELD, State.LENT, State.ENDED},
    State.HELD: {State.RUNNING, State.ENDED},
    State.LENT: {State.ENDED},
    State.ENDED: set(),
}


@dataclass(slots=True, eq=False)
class Sequence:
    order: Submit
    tokens: list[int]
    samples: bool  # False for a loan, and for a held sequence until its release
    may_borrow: bool
    tokens_to_run_alone: int
    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    computed: int = 0  # positions whose KV is finished
    scheduled: int = 0  # the same, once the steps in flight end
    published: int = 0  # leading blocks that were offered to the cache
    announced: int = 0  # of a loan: the position up to which the borrower knows its blocks
    confirmed: int | None = None  # of a borrower: the outcome, while its last reads are still going
    samples_in_flight: int = 0
    sample_row: int = -1  # where its newest sample lies among those of its step
    busy: int = 0  # steps and transfers in flight that touch its blocks

    @classmethod
    def of(cls, order: Submit) -> "Sequence":
        return cls(
            order,
            list(order.tokens),
            samples=order.purpose is Purpose.GENERATE and not order.held,
            may_borrow=order.borrow_min_tokens is not None,
            tokens_to_run_alone=SUSPECT_TOKENS if order.suspect else 0,
            announced=order.lend_from,
        )

    @property
    def is_loan(self) -> bool:
        return self.order.purpose is not Purpose.GENERATE

    @property
    def reusable(self) -> int:
        """How many positions' KV may come from elsewhere. The last token gives the logits, so it is computed here."""
        return len(self.tokens) if self.is_loan else len(self.tokens) - 1

    @property
    def known(self) -> int:
        """The position that `scheduled` has to catch up with."""
        if not self.samples:
            return self.reusable
        return min(len(self.tokens) + self.samples_in_flight, self.order.max_len - 1)

    def move_to(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state
