"""Predicts how long a step takes, from the steps seen so far. Chunk sizes, placement and hang detection rest on it."""

from dataclasses import dataclass, field
from typing import NamedTuple

# The largest share of the ITL target that steps are sized to. They vary, and one long gap fails a short answer.
GAP_AIM = 0.85
# The smallest share. On a host that stalls for longer than the rest, shorter steps would only starve the prompts.
MIN_GAP_AIM = 0.5
# The smallest share that decodes alone may fill. Holding an answer back costs its first token for certain.
_MIN_DECODE_AIM = 0.75
# Routers measure overruns where tokens reach them. The way on to the client adds to those.
_OVERRUN_FACTOR = 1.2
# A step must be allowed this many times its fixed cost, or it has no room for a batch.
MIN_STEP_TO_FLOOR = 1.25
_LEARNING_RATE = 0.05
_MAX_SURPRISE = 1.0  # so that one step which spanned a pause of the process does not spoil the model
# Each step takes the terms this far back to their first values. A load of one kind cannot tell them apart, and over
# hours they would trade places, until the model was far out for any other load.
_TETHER = 2e-4


class Work(NamedTuple):
    """What a step's duration depends on."""

    tokens: int
    keys: int  # positions whose KV is read, once for each sequence
    pairs: float  # of a query and a key, within chunks
    sequences: int


def chunk_pairs(start: int, tokens: float) -> float:
    return tokens * (start + tokens / 2)


def step_budget_s(gap_target_s: float, overrun_s: float) -> float:
    """How long a step may be planned to take, if its tokens may come `overrun_s` later than planned."""
    return max(MIN_GAP_AIM * gap_target_s, min(GAP_AIM * gap_target_s, gap_target_s - _OVERRUN_FACTOR * overrun_s))


def decode_budget_s(gap_target_s: float, overrun_s: float) -> float:
    """How long a step's decodes may take before the node begins no further answer."""
    return max(_MIN_DECODE_AIM * gap_target_s, step_budget_s(gap_target_s, overrun_s))


@dataclass(slots=True)
class StepTime:
    """A step reads its KV, and then is bound either by reading the weights or by its arithmetic."""

    floor_s: float = 0.01
    overhead_s: float = 0.005
    token_s: float = 0.001
    pair_s: float = 0.0
    key_s: float = 0.0
    _first: tuple[float, float, float, float, float] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._first = self.floor_s, self.overhead_s, self.token_s, self.pair_s, self.key_s

    def free_s(self) -> float:
        """The arithmetic that hides behind the reading of the weights, and so costs nothing.

        It is never more tokens than at first. A step filled up to the floor that overruns raises the floor, so each
        would otherwise make the next one longer, without end.
        """
        floor_s, overhead_s, token_s, _, _ = self._first
        return min(self.floor_s - self.overhead_s, (floor_s - overhead_s) / token_s * self.token_s)

    def predict_s(self, work: Work) -> float:
        arithmetic_s = self.overhead_s + work.tokens * self.token_s + work.pairs * self.pair_s
        return max(self.floor_s, arithmetic_s) + work.keys * self.key_s

    def chunk_s(self, start: int, tokens: int) -> float:
        """What a chunk adds to a step that is bound by arithmetic."""
        return tokens * self.token_s + chunk_pairs(start, tokens) * self.pair_s + (start + tokens) * self.key_s

    def chunk_within(self, start: int, time_s: float) -> int:
        """The inverse of `chunk_s`."""
        time_s -= start * self.key_s
        if time_s <= 0:
            return 0
        linear_s = self.token_s + self.key_s + start * self.pair_s
        return int(2 * time_s / (linear_s + (linear_s * linear_s + 2 * self.pair_s * time_s) ** 0.5))

    def observe(self, work: Work, duration_s: float) -> None:
        """Each term takes a part of the error in proportion to its size, so none can become negative."""
        keys_s = work.keys * self.key_s
        tokens_s = work.tokens * self.token_s
        pairs_s = work.pairs * self.pair_s
        floor_s = self.floor_s
        overhead_s = self.overhead_s
        if floor_s > overhead_s + tokens_s + pairs_s:
            overhead_s = tokens_s = pairs_s = 0.0
        else:
            floor_s = 0.0
        predicted_s = floor_s + overhead_s + tokens_s + pairs_s + keys_s
        error_s = min(duration_s - predicted_s, _MAX_SURPRISE * predicted_s)
        gain = _LEARNING_RATE * error_s / (floor_s**2 + overhead_s**2 + tokens_s**2 + pairs_s**2 + keys_s**2)
        first = self._first
        kept = 1 - _TETHER
        self.floor_s = self.floor_s * (kept + gain * floor_s) + _TETHER * first[0]
        self.overhead_s = self.overhead_s * (kept + gain * overhead_s) + _TETHER * first[1]
        self.token_s = self.token_s * (kept + gain * tokens_s) + _TETHER * first[2]
        self.pair_s = self.pair_s * (kept + gain * pairs_s) + _TETHER * first[3]
        self.key_s = self.key_s * (kept + gain * keys_s) + _TETHER * first[4]
