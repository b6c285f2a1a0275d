"""What drafts add to a step's duration, and which of them are worth that."""

from collections.abc import Callable
from typing import NamedTuple

from pdserve.common.steptime import StepTime, Work

# The weights' first values, which are low, so that drafting is tried and its real cost is seen.
_FIRST = (0.1, 0.1, 0.1)
_LEARNING_RATE = 0.1
_TETHER = 5e-4  # for each step, so that a cost that was seen on a busy machine is tried again in time
_LEAST_GAIN = 1.05  # The estimates are no better than this.


class Extra(NamedTuple):
    """What a step does for drafts."""

    drafts: int = 0
    keys: int = 0  # the sum of their contexts
    passes: int = 0  # of the model's prediction layer, for the next drafts


class DraftTime:
    """The step-time model counts a draft as a token of a chunk. This learns what it costs beyond that.

    The first term is for drafting at all, which takes other kernels and keeps steps from overlapping. The second is
    for each draft's logits and its reading of the context, and the third for each pass of a prediction layer.
    """

    def __init__(self) -> None:
        self._weights = list(_FIRST)

    def surcharge_s(self, model: StepTime, step_s: float, extra: Extra) -> float:
        """`step_s` is the model's time for the step's decodes."""
        if not (extra.drafts or extra.passes):
            return 0.0
        once, each, layer = self._weights
        return (once + layer * extra.passes) * step_s + each * _own_s(model, extra)

    def observe(self, model: StepTime, step_s: float, extra: Extra, error_s: float) -> None:
        terms = step_s, _own_s(model, extra), extra.passes * step_s
        # One step that spanned a pause of the process must not end drafting.
        gain = _LEARNING_RATE * min(error_s, step_s) / sum(term * term for term in terms)
        self._weights = [max(0.0, weight + gain * term) for weight, term in zip(self._weights, terms, strict=True)]

    def relax(self) -> None:
        self._weights = [now + _TETHER * (first - now) for now, first in zip(self._weights, _FIRST, strict=True)]


def _own_s(model: StepTime, extra: Extra) -> float:
    return extra.drafts * model.token_s + extra.keys * model.key_s


def with_drafts(work: Work, extra: Extra) -> Work:
    return Work(work.tokens + extra.drafts, work.keys + extra.drafts, work.pairs + extra.keys, work.sequences)


class Offer(NamedTuple):
    """One sequence's drafts."""

    chances: list[float]  # falling, since each includes those before it
    context: int


def allot(offers: list[Offer], decodes: int, room: int, time_s: Callable[[int, int, int], float]) -> list[int]:
    """How many of each offer's drafts to take, the likeliest first, for the most tokens a second.

    `time_s` is given their number, the sum of their contexts, and the most that one sequence has. It is infinite for
    a step that would be too long.
    """
    ranked = sorted((-chance, index, row) for row, o in enumerate(offers) for index, chance in enumerate(o.chances))
    best_count = 0
    best_rate = _LEAST_GAIN * decodes / time_s(0, 0, 0)
    tokens = float(decodes)
    keys = 0
    depth = 0
    for count, (negated, index, row) in enumerate(ranked[:room], 1):
        tokens = tokens - negated
        keys = keys + offers[row].context
        depth = max(depth, index + 1)
        if (rate := tokens / time_s(count, keys, depth)) > best_rate:
            best_count = count
            best_rate = rate
    counts = [0] * len(offers)
    for _, _, row in ranked[:best_count]:
        counts[row] += 1
    return counts
