"""Computes which requests of a live run met an SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.bench.goodput import Slo, allowed_long_gaps, longest_tenth
from pdserve.bench.load.outcome import Outcome


@dataclass(frozen=True)
class Attainment:
    """The shares of requests that met the SLO and each of its targets. These fields are written to the JSON report.

    A failed request misses both targets. The shares are NaN if there was no request.
    """

    ttft_ms: float
    itl_ms: float
    met: int
    attainment: float
    ttft_attainment: float
    itl_attainment: float
    longest_tenth_attainment: float
    longest_tenth_from: int  # The fewest prompt tokens that a request in the longest tenth has.


def ttft_s(outcome: Outcome) -> float:
    """Returns the time to first token, which is infinite for a request that failed."""
    if outcome.error is not None or outcome.sent_s is None:
        return math.inf
    return outcome.chunks_s[0] - outcome.sent_s


def p99_itl_s(outcome: Outcome) -> float:
    """Returns the request's own p99 ITL. It is 0 for an answer of one chunk, and infinite for a request that failed."""
    if outcome.error is not None:
        return math.inf
    longest_first = sorted(outcome.itls_s, reverse=True)
    if not longest_first:
        return 0.0
    return longest_first[allowed_long_gaps(len(longest_first))]


def meets(outcome: Outcome, slo: Slo) -> bool:
    if outcome.error is not None:
        return False
    itls_s = outcome.itls_s
    num_over_target = sum(itl_s > slo.itl_s for itl_s in itls_s)
    return slo.is_met(ttft_s(outcome), len(itls_s), num_over_target)


def judge(outcomes: Sequence[Outcome], slo: Slo) -> Attainment:
    min_long_tokens = longest_tenth([outcome.input_tokens for outcome in outcomes]) if outcomes else 0
    longest = [outcome for outcome in outcomes if outcome.input_tokens >= min_long_tokens]
    return Attainment(
        ttft_ms=round(1000 * slo.ttft_s, 6),
        itl_ms=round(1000 * slo.itl_s, 6),
        met=sum(meets(outcome, slo) for outcome in outcomes),
        attainment=_share_meeting(outcomes, slo),
        ttft_attainment=_share_meeting(outcomes, Slo(ttft_s=slo.ttft_s)),
        itl_attainment=_share_meeting(outcomes, Slo(itl_s=slo.itl_s)),
        longest_tenth_attainment=_share_meeting(longest, slo),
        longest_tenth_from=min_long_tokens,
    )


def _share_meeting(outcomes: Sequence[Outcome], slo: Slo) -> float:
    if not outcomes:
        return math.nan
    return sum(meets(outcome, slo) for outcome in outcomes) / len(outcomes)
