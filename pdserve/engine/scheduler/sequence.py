"""A sequence as the scheduler sees it, and its lifecycle. A loan is a sequence that never samples."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pdserve.common.hashing import extend_hashes
from pdserve.common.registry.records import SUSPECT_TOKENS
from pdserve.engine.messages import Purpose, Submit
from pdserve.engine.step import Scoring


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
    lookahead: int = 0  # 1 if a position's KV depends on the token after it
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
    cached: int = 0  # positions that no node computed for its sake
    has_run: bool = False
    unscored: range = range(0)  # positions whose logits are wanted for prompt logprobs, and are in no step yet
    queue_order: tuple[int, ...] = ()  # its place in its tenant's queue; the last element counts arrivals
    yielding: bool = False  # it gets no more steps, and is preempted for another tenant once those in flight end
    late: bool = False  # its first token will miss its deadline, so it lets others go first
    overtaken: int = 0  # how often it has done so since its last turn
    paused: bool = False
    drops_sample: bool = False  # that of its oldest step in flight
    checkable: int = 0  # how many of its drafts in flight may count: those after which its rules are applied

    @classmethod
    def of(cls, order: Submit, lookahead: int = 0) -> "Sequence":
        return cls(
            order,
            list(order.tokens),
            samples=order.purpose is Purpose.GENERATE and not order.held,
            may_borrow=order.borrow_min_tokens is not None,
            tokens_to_run_alone=SUSPECT_TOKENS if order.suspect else 0,
            lookahead=lookahead,
            announced=order.lend_from,
            unscored=range(0 if order.prompt_logprobs is None else order.prompt_len - 1),
        )

    @property
    def is_loan(self) -> bool:
        return self.order.purpose is not Purpose.GENERATE

    @property
    def is_unanswered(self) -> bool:
        """Whether its answer's first token is in no step yet."""
        return self.samples and len(self.tokens) == self.order.prompt_len and not self.samples_in_flight

    @property
    def awaits_prompt(self) -> bool:
        """Whether a deadline still concerns it."""
        return self.is_unanswered or not self.samples

    @property
    def reusable(self) -> int:
        """How many positions' KV may come from elsewhere. The last token gives the logits, so it is computed here."""
        return len(self.tokens) - (self.lookahead if self.is_loan else 1)

    @property
    def skippable(self) -> int:
        """The same, less the positions whose logits it still needs."""
        return self.unscored.start if self.unscored else self.reusable

    @property
    def known(self) -> int:
        """The position that `scheduled` has to catch up with."""
        if not self.samples:
            return self.reusable
        return min(len(self.tokens) + self.samples_in_flight, self.order.max_len - 1)

    def block_keys(self, first: int, stop: int, block_size: int) -> list[bytes]:
        """What these full blocks are cached under: their hashes, followed by any later token that is in their KV."""
        hashes = extend_hashes(self.hashes, self.tokens, block_size, self.order.salt)[first:stop]
        if not self.lookahead:
            return hashes
        following = self.tokens[(first + 1) * block_size : stop * block_size + 1 : block_size]
        return [each + token.to_bytes(4) for each, token in zip(hashes, following, strict=True)]

    def score(self, start: int, end: int) -> Scoring | None:
        """Takes what a step over these positions can do of `unscored`."""
        if end <= self.unscored.start:
            return None
        end = min(end, self.unscored.stop)
        self.unscored = range(end, self.unscored.stop)
        return Scoring(self.tokens[start + 1 : end + 1], self.order.prompt_logprobs or 0)

    def pause(self) -> None:
        """Gives up its one sample in flight. That position is computed again after `unpause`."""
        self.paused = self.drops_sample = True
        self.samples_in_flight -= 1
        self.scheduled -= 1

    def unpause(self) -> None:
        self.paused = False

    def move_to(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state
