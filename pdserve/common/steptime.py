"""Predicts how long a step takes, from the steps seen so far. Chunk sizes, placement and hang detection use this."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from pdserve.common.cache_shape import CacheShape

# Steps are planned to take at most this share of the ITL target. Their times vary, and a single long gap between
# tokens makes a short answer miss the SLO.
ITL_AIM = 0.85
# Steps may always take this share of the target. If a host stalls for longer than the remainder, shorter steps would
# only starve the prompts.
MIN_ITL_AIM = 0.5
# Decodes may always fill this share of the target, because an answer that is held back is sure to miss its TTFT target.
_MIN_DECODE_AIM = 0.75
# Routers measure overruns when tokens reach them. This factor allows for the rest of the way to the client.
_OVERRUN_FACTOR = 1.2
# A step has room for a batch only if it may take this many times as long as the shortest step.
MIN_STEP_TO_FLOOR = 1.25
_LEARNING_RATE = 0.05
# An error counts up to this multiple of the prediction, so that one pause of the process does not spoil the model.
_MAX_RELATIVE_ERROR = 1.0
# Each step moves every term this share of the way back to its initial value. A uniform load cannot tell the terms
# apart, so over hours they would drift until the model was wrong for any other load.
_DECAY_TO_INITIAL = 2e-4
_MAX_CHUNK_TOKENS = 2**20  # This only bounds a search. No step has so many tokens.


class Work(NamedTuple):
    """The quantities that decide how long a step takes."""

    tokens: int
    keys: int  # The positions whose KV is read, counted once for each sequence. `WorkCounter` has the unit.
    pairs: float  # The query-key pairs that the prefill chunks attend over.
    sequences: int


def chunk_pairs(start: float, tokens: float) -> float:
    """The query-key pairs of a chunk of `tokens` that follows `start` earlier tokens."""
    return tokens * (start + tokens / 2)


@dataclass(frozen=True, slots=True)
class WorkCounter:
    """Counts keys and pairs for a model's kind of cache.

    A key is one token's share of a block, so that the keys of every kind of layer stand for the same bytes and cost
    about the same time. A position in a window is therefore as many keys as the window's pages have blocks.
    """

    has_full: bool = True
    window: int = 0
    window_blocks: int = 0
    state_size: int = 0  # The size of a recurrent state, in keys.

    @classmethod
    def of(cls, shape: CacheShape, block_size: int) -> "WorkCounter":
        return cls(
            has_full=shape.has_full,
            window=shape.window,
            window_blocks=shape.window_blocks,
            state_size=shape.state_blocks * block_size,
        )

    @property
    def state_keys(self) -> int:
        """What a state adds for each sequence in a step, which both reads and writes it."""
        return 2 * self.state_size

    def keys(self, start: int, tokens: int) -> int:
        """The keys that a step reads in order to compute `tokens` that follow `start` earlier ones."""
        keys = self.has_full * (start + tokens) + self.state_keys
        if self.window:
            keys += self.window_blocks * (min(start, self.window - 1) + tokens)
        return keys

    def decode_keys(self, starts: list[int]) -> int:
        """The sum of `keys` over decodes at these positions."""
        keys = self.has_full * sum(starts) + len(starts) * (self.has_full + self.window_blocks + self.state_keys)
        if self.window:
            reach = self.window - 1
            keys += self.window_blocks * sum([start if start < reach else reach for start in starts])
        return keys

    def pairs(self, start: float, tokens: float) -> float:
        """The query-key pairs of a chunk of `tokens` that follows `start` earlier tokens."""
        if not self.window:
            return chunk_pairs(start, tokens)
        # The tokens that come before the window is full attend to all earlier ones.
        early_tokens = min(tokens, max(0, self.window - start))
        in_window = chunk_pairs(start, early_tokens) + (tokens - early_tokens) * self.window
        return self.has_full * chunk_pairs(start, tokens) + self.window_blocks * in_window


FULL_ATTENTION = WorkCounter()


def step_budget_s(itl_target_s: float, overrun_s: float) -> float:
    """How long a step may be planned to take, if its tokens may come `overrun_s` later than planned."""
    budget_s = min(ITL_AIM * itl_target_s, itl_target_s - _OVERRUN_FACTOR * overrun_s)
    return max(MIN_ITL_AIM * itl_target_s, budget_s)


def decode_budget_s(itl_target_s: float, overrun_s: float) -> float:
    """How long a step's decodes may take before the node begins no further answer."""
    return max(_MIN_DECODE_AIM * itl_target_s, step_budget_s(itl_target_s, overrun_s))


class _Terms(NamedTuple):
    floor_s: float
    overhead_s: float
    token_s: float
    pair_s: float
    key_s: float


@dataclass(slots=True)
class StepTime:
    """A roofline model. A step reads its KV, and then takes as long as its weights or its arithmetic, if longer."""

    floor_s: float = 0.01  # The time to read the weights.
    overhead_s: float = 0.005  # The fixed cost of a step that is bound by arithmetic.
    token_s: float = 0.001
    pair_s: float = 0.0
    key_s: float = 0.0
    counter: WorkCounter = FULL_ATTENTION
    _initial: _Terms = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._initial = _Terms(self.floor_s, self.overhead_s, self.token_s, self.pair_s, self.key_s)

    def free_s(self) -> float:
        """The arithmetic that overlaps the reading of the weights, and so adds no time.

        It never covers more tokens than it did initially. A step that is filled up to the floor and overruns raises
        the floor, so without that limit each such step would make the next one longer.
        """
        initial = self._initial
        initial_free_tokens = (initial.floor_s - initial.overhead_s) / initial.token_s
        return min(self.floor_s - self.overhead_s, initial_free_tokens * self.token_s)

    def predict_s(self, work: Work) -> float:
        arithmetic_s = self.overhead_s + work.tokens * self.token_s + work.pairs * self.pair_s
        return max(self.floor_s, arithmetic_s) + work.keys * self.key_s

    def chunk_s(self, start: int, tokens: int) -> float:
        """The time that a chunk adds to a step that is bound by arithmetic."""
        pairs = self.counter.pairs(start, tokens)
        return tokens * self.token_s + pairs * self.pair_s + self.counter.keys(start, tokens) * self.key_s

    def chunk_within(self, start: int, time_s: float) -> int:
        """The tokens of the longest chunk that adds at most `time_s`."""
        if self.counter.window:
            return bisect_right(range(1, _MAX_CHUNK_TOKENS), time_s, key=partial(self.chunk_s, start))
        # Without a window, `chunk_s` is a quadratic.
        time_s -= self.counter.keys(start, 0) * self.key_s
        if time_s <= 0:
            return 0
        linear_s = self.token_s + self.key_s + start * self.pair_s
        discriminant = linear_s * linear_s + 2 * self.pair_s * time_s
        return int(2 * time_s / (linear_s + discriminant**0.5))

    def observe(self, work: Work, duration_s: float) -> None:
        """Learns from one step. Each term changes in proportion to its part in that step, so none becomes negative."""
        keys_s = work.keys * self.key_s
        tokens_s = work.tokens * self.token_s
        pairs_s = work.pairs * self.pair_s
        floor_s = self.floor_s
        overhead_s = self.overhead_s
        # Only the side of the roofline that bound this step learns from it.
        if floor_s > overhead_s + tokens_s + pairs_s:
            overhead_s = tokens_s = pairs_s = 0.0
        else:
            floor_s = 0.0
        predicted_s = floor_s + overhead_s + tokens_s + pairs_s + keys_s
        error_s = min(duration_s - predicted_s, _MAX_RELATIVE_ERROR * predicted_s)
        gain = _LEARNING_RATE * error_s / (floor_s**2 + overhead_s**2 + tokens_s**2 + pairs_s**2 + keys_s**2)
        initial = self._initial
        kept = 1 - _DECAY_TO_INITIAL
        self.floor_s = self.floor_s * (kept + gain * floor_s) + _DECAY_TO_INITIAL * initial.floor_s
        self.overhead_s = self.overhead_s * (kept + gain * overhead_s) + _DECAY_TO_INITIAL * initial.overhead_s
        self.token_s = self.token_s * (kept + gain * tokens_s) + _DECAY_TO_INITIAL * initial.token_s
        self.pair_s = self.pair_s * (kept + gain * pairs_s) + _DECAY_TO_INITIAL * initial.pair_s
        self.key_s = self.key_s * (kept + gain * keys_s) + _DECAY_TO_INITIAL * initial.key_s
