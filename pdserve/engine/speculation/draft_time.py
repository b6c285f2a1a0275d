"""Predicts what drafts add to a step's duration, and chooses those that are worth it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from pdserve.common.steptime import StepTime, Work

# The weights start low, so that drafting is tried and its real cost is seen.
_INITIAL_WEIGHT = 0.1
_LEARNING_RATE = 0.1
# Each step moves the weights this far back to their start, so that a cost seen on a busy machine is tested again.
_RELAX_RATE = 5e-4
# Drafts must promise this gain in tokens a second, since the estimates are no more exact than that.
_MIN_GAIN = 1.05


class DraftWork(NamedTuple):
    """What a step does for drafts."""

    drafts: int = 0
    keys: int = 0  # The sum of the drafts' context lengths.
    passes: int = 0  # The proposer's forward passes, which make the next drafts.


class DraftTime:
    """The step-time model counts a draft as a token of a chunk. This model learns what a draft costs beyond that.

    Its first weight is for drafting at all, which takes other kernels and keeps steps from overlapping. The second is
    for each draft's logits and its reading of the context. The third is for each pass of the proposer.
    """

    def __init__(self) -> None:
        self._weights = [_INITIAL_WEIGHT] * 3

    def surcharge_s(self, model: StepTime, decodes_s: float, draft_work: DraftWork) -> float:
        """Returns the cost that `model` does not count. `decodes_s` is its prediction for the step's decodes."""
        if not draft_work.drafts and not draft_work.passes:
            return 0.0
        per_step, per_draft, per_pass = self._weights
        return (per_step + per_pass * draft_work.passes) * decodes_s + per_draft * _arithmetic_s(model, draft_work)

    def added_s(
        self, model: StepTime, work: Work, decodes_s: float, draft_work: DraftWork, limit_s: float | None
    ) -> float:
        """Returns how much longer the drafts make a step of this `work`, or infinity if it then exceeds the limit."""
        total_s = model.predict_s(with_drafts(work, draft_work)) + self.surcharge_s(model, decodes_s, draft_work)
        if limit_s is not None and any(draft_work) and total_s > limit_s:
            return math.inf
        return total_s - model.predict_s(work)

    def observe(self, model: StepTime, decodes_s: float, draft_work: DraftWork, error_s: float) -> None:
        terms = (decodes_s, _arithmetic_s(model, draft_work), draft_work.passes * decodes_s)
        # The error is capped, since one step that spanned a pause of the process must not end drafting.
        gain = _LEARNING_RATE * min(error_s, decodes_s) / sum(term * term for term in terms)
        self._weights = [max(0.0, weight + gain * term) for weight, term in zip(self._weights, terms, strict=True)]

    def relax(self) -> None:
        self._weights = [weight + _RELAX_RATE * (_INITIAL_WEIGHT - weight) for weight in self._weights]


def _arithmetic_s(model: StepTime, draft_work: DraftWork) -> float:
    return draft_work.drafts * model.token_s + draft_work.keys * model.key_s


def with_drafts(work: Work, draft_work: DraftWork) -> Work:
    return Work(
        tokens=work.tokens + draft_work.drafts,
        keys=work.keys + draft_work.drafts,
        pairs=work.pairs + draft_work.keys,
        sequences=work.sequences,
    )


class Offer(NamedTuple):
    """The drafts that one sequence could have in a step."""

    chances: list[float]  # They fall, since a draft counts only if all before it are right.
    context_len: int


def allot(offers: list[Offer], num_decodes: int, max_drafts: int, time_s: Callable[[DraftWork], float]) -> list[int]:
    """Returns how many drafts to take of each offer, the likeliest first, for the most tokens a second.

    `time_s` gives the step's time with some drafts, whose `passes` are the most that any one sequence has. It is
    infinite for a step that would be too long.
    """
    ranked = sorted(
        (-chance, depth, row) for row, offer in enumerate(offers) for depth, chance in enumerate(offer.chances)
    )
    best_count = 0
    best_rate = _MIN_GAIN * num_decodes / time_s(DraftWork())
    expected_tokens = float(num_decodes)
    keys = 0
    passes = 0
    for count, (_, depth, row) in enumerate(ranked[:max_drafts], 1):
        expected_tokens += offers[row].chances[depth]
        keys += offers[row].context_len
        passes = max(passes, depth + 1)
        rate = expected_tokens / time_s(DraftWork(count, keys, passes))
        if rate > best_rate:
            best_count = count
            best_rate = rate
    counts = [0] * len(offers)
    for _, _, row in ranked[:best_count]:
        counts[row] += 1
    return counts
