"""A sequence as the scheduler sees it, with its states. A loan is a sequence that never samples."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pdserve.common.media import MediaSpan, Pixels
from pdserve.common.prompt import Prompt
from pdserve.common.registry.records import SUSPECT_TOKENS
from pdserve.engine.cache.manager import CacheManager, SequenceCache
from pdserve.engine.messages import Purpose, Submit
from pdserve.engine.step import Scoring


class State(Enum):
    WAITING = auto()  # It has no blocks.
    RESTORING = auto()  # Its prefix is coming back from the host tier.
    BORROWING = auto()  # Its KV is coming from a lender.
    RUNNING = auto()
    HELD = auto()  # It has its KV, and waits for the router to release it.
    LENT = auto()  # All of the loan's blocks are announced, and the borrower is reading them.
    ENDED = auto()


_AFTER_KV_ARRIVES = {State.RUNNING, State.HELD, State.LENT, State.ENDED}
_TRANSITIONS = {
    State.WAITING: {State.RESTORING, State.BORROWING, *_AFTER_KV_ARRIVES},
    State.RESTORING: {State.WAITING, State.BORROWING, *_AFTER_KV_ARRIVES},
    State.BORROWING: _AFTER_KV_ARRIVES,
    State.RUNNING: {State.WAITING, State.HELD, State.LENT, State.ENDED},
    State.HELD: {State.RUNNING, State.ENDED},
    State.LENT: {State.ENDED},
    State.ENDED: set(),
}


@dataclass(slots=True, eq=False)
class Sequence:
    request: Submit
    prompt: Prompt  # The sequence's own copy, which grows by each sampled token.
    tokens: list[int]  # The same list as `prompt.tokens`.
    cache: SequenceCache
    samples: bool  # False for a loan, and for a held sequence until its release.
    may_borrow: bool
    tokens_to_run_alone: int  # A sequence that is suspected of a crash samples this many in steps of its own.
    lookahead: int = 0  # 1 if a position's KV depends on the token after it.
    state: State = State.WAITING

    # Progress, in positions.
    computed: int = 0  # The KV below this position is finished.
    scheduled: int = 0  # The KV below this position is finished once the steps in flight end.
    cached: int = 0  # The KV below this position came from a cache, here or on its lender.
    announced: int = 0  # A loan's borrower knows the blocks below this position.
    confirmed: int | None = None  # A borrower's lender has vouched for the KV below this position.
    unscored: range = range(0)  # These positions need prompt logprobs, and are in no step yet.
    has_run: bool = False
    # The media items that it has asked for and not yet encoded, by their hashes, with their pixels once those come.
    pixels: dict[bytes, tuple[MediaSpan, Pixels | None]] = field(default_factory=dict)

    # Work in flight.
    busy: int = 0  # The number of steps and transfers in flight that touch its blocks.
    samples_in_flight: int = 0
    sample_row: int = -1  # The index of its newest sample among the samples of that step.
    paused: bool = False  # It gets no step until its grammar's mask is ready.
    drops_sample: bool = False  # Discard the token that its oldest running step samples.
    checkable: int = 0  # Only this many of its drafts in flight may count, since later ones have no logits edits.

    # Its place among the other sequences.
    queue_order: tuple[int, ...] = ()  # Its tenant's queue is sorted by this: priority, rank and arrival number.
    yielding: bool = False  # It gets no more steps, and is preempted for another tenant once those in flight end.
    late: bool = False  # Its first token will miss its deadline, so it lets others go first.
    overtaken: int = 0  # How often others have gone first since its last turn.

    @classmethod
    def create(cls, request: Submit, cache: CacheManager) -> "Sequence":
        tokens = list(request.prompt.tokens)
        prompt = request.prompt.with_tokens(tokens)
        return cls(
            request=request,
            prompt=prompt,
            tokens=tokens,
            # Only a grammar's mask can be late, which is what `pause` is for.
            cache=cache.open(prompt, may_rewind=bool(request.rules and request.rules.grammar)),
            samples=request.purpose is Purpose.GENERATE and not request.held,
            may_borrow=request.borrow_min_tokens is not None,
            tokens_to_run_alone=SUSPECT_TOKENS if request.suspect else 0,
            lookahead=cache.lookahead,
            announced=request.lend_from,
            unscored=range(0 if request.prompt_logprobs is None else request.prompt_len - 1),
        )

    @property
    def is_loan(self) -> bool:
        return self.request.purpose is not Purpose.GENERATE

    @property
    def is_unanswered(self) -> bool:
        """Whether its first output token has yet to be scheduled."""
        return self.samples and len(self.tokens) == self.request.prompt_len and not self.samples_in_flight

    @property
    def awaits_prompt(self) -> bool:
        """Whether its deadline, which is for a first token or a loan's KV, is still to be met."""
        return self.is_unanswered or not self.samples

    @property
    def has_media_ahead(self) -> bool:
        media = self.prompt.media
        return bool(media) and self.scheduled < media[-1].end

    @property
    def reusable(self) -> int:
        """How many positions' KV may come from elsewhere. The last token gives the logits, so it is computed here."""
        return len(self.tokens) - (self.lookahead if self.is_loan else 1)

    @property
    def skippable(self) -> int:
        """How many positions need not be computed here: the reusable ones, up to any that needs prompt logprobs."""
        return self.unscored.start if self.unscored else self.reusable

    @property
    def known(self) -> int:
        """The position that `scheduled` has to catch up with. A sample in flight counts as a known token."""
        if not self.samples:
            return self.cache.loan_end(self.reusable) if self.is_loan else self.reusable
        return min(len(self.tokens) + self.samples_in_flight, self.request.max_len - 1)

    @property
    def blocks_needed(self) -> int:
        return self.cache.blocks_needed(len(self.tokens))

    def take_scoring(self, start: int, end: int) -> Scoring | None:
        """Takes the part of `unscored` that a step over these positions can score."""
        if end <= self.unscored.start:
            return None
        end = min(end, self.unscored.stop)
        self.unscored = range(end, self.unscored.stop)
        return Scoring(self.tokens[start + 1 : end + 1], self.request.prompt_logprobs or 0)

    def pause(self) -> None:
        """Gives up its one sample in flight. That position is computed again after `unpause`."""
        self.paused = True
        self.drops_sample = True
        self.samples_in_flight -= 1
        self.scheduled -= 1

    def unpause(self) -> None:
        self.paused = False

    def move_to(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state
