"""Holds the outcomes of a live run against an SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.bench.goodput import Slo, allowed_long_gaps, longest_tenth
from pdserve.bench.load.outcome import Outcome


@dataclass(frozen=True)
class Attainment:
    """Shares of all requests, of which a failed one misses both targets. They are NaN if there was no request."""

    ttft_ms: float
    itl_ms: float
    met: int
    attainment: float
    ttft_attainment: float
    itl_attainment: float
    longest_tenth_attainment: float
    longest_tenth_from: int  # prompt tokens


def ttft_s(outcome: Outcome) -> float:
    """Infinite for a request that failed."""
    return math.inf if outcome.error is not None or outcome.sent_s is None else outcome.chunks_s[0] - outcome.sent_s


def p99_gap_s(outcome: Outcome) -> float:
    """0 for an answer of one chunk, and infinite for a request that failed."""
    if outcome.error is not None:
        return math.inf
    gaps_s = sorted(outcome.gaps_s, reverse=True)
    return gaps_s[allowed_long_gaps(len(gaps_s))] if gaps_s else 0.0


def meets(outcome: Outcome, slo: Slo) -> bool:
    gaps_s = outcome.gaps_s
    return outcome.error is None and slo.is_met(ttft_s(outcome), len(gaps_s), sum(gap > slo.itl_s for gap in gaps_s))


def judge(outcomes: Sequence[Outcome], slo: Slo) -> Attainment:
    def share(part: Slo, among: Sequence[Outcome] = outcomes) -> float:
        return sum(meets(outcome, part) for outcome in among) / len(among) if among else math.nan

    long_from = longest_tenth([outcome.input_tokens for outcome in outcomes]) if outcomes else 0
    return Attainment(
        ttft_ms=round(1000 * slo.ttft_s, 6),
        itl_ms=round(1000 * slo.itl_s, 6),
        met=sum(meets(outcome, slo) for outcome in outcomes),
        attainment=share(slo),
        ttft_attainment=share(Slo(ttft_s=slo.ttft_s)),
        itl_attainment=share(Slo(itl_s=slo.itl_s)),
        longest_tenth_attainment=share(slo, [outcome for outcome in outcomes if outcome.input_tokens >= long_from]),
        longest_tenth_from=long_from,
    )
