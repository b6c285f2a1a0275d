"""Computes a run's latencies and throughput from its outcomes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pdserve.bench.load.outcome import Outcome

LATE_S = 0.05


@dataclass(frozen=True)
class Distribution:
    """Every field is NaN when there was nothing to measure."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Summary:
    duration_s: float
    completed: int
    failed: int
    input_tokens: int
    output_tokens: int
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    ttft_ms: Distribution
    tpot_ms: Distribution
    gap_ms: Distribution
    errors: dict[str, int]
    sent_late: int
    max_late_ms: float
    ended_early: int
    without_usage: int


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    """Only completed requests give tokens and latencies, but the time that failed ones took is in the duration."""
    sent = [(outcome.sent_s, outcome) for outcome in outcomes if outcome.sent_s is not None]
    done = [outcome for _, outcome in sent if outcome.error is None]
    duration_s = max(outcome.ended_s for _, outcome in sent) - min(sent_s for sent_s, _ in sent) if sent else 0.0
    input_tokens = sum(outcome.input_tokens for outcome in done)
    output_tokens = sum(outcome.output_tokens for outcome in done)
    return Summary(
        duration_s=duration_s,
        completed=len(done),
        failed=len(outcomes) - len(done),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests_per_s=len(done) / duration_s if duration_s else 0.0,
        input_tokens_per_s=input_tokens / duration_s if duration_s else 0.0,
        output_tokens_per_s=output_tokens / duration_s if duration_s else 0.0,
        ttft_ms=_in_ms(outcome.chunks_s[0] - sent_s for sent_s, outcome in sent if outcome.error is None),
        tpot_ms=_in_ms(
            (outcome.ended_s - outcome.chunks_s[0]) / (outcome.output_tokens - 1)
            for outcome in done
            if outcome.output_tokens > 1
        ),
        gap_ms=_in_ms(gap_s for outcome in done for gap_s in outcome.gaps_s),
        errors=_by_cause(outcome.error for outcome in outcomes if outcome.error is not None),
        sent_late=sum(outcome.late_s > LATE_S for outcome in outcomes),
        max_late_ms=1000 * max((outcome.late_s for outcome in outcomes), default=0.0),
        ended_early=sum(outcome.has_usage and outcome.output_tokens < outcome.max_tokens for outcome in done),
        without_usage=sum(not outcome.has_usage for outcome in done),
    )


def _in_ms(samples_s: Iterable[float]) -> Distribution:
    samples_ms = np.fromiter(samples_s, dtype=np.float64) * 1000
    if not samples_ms.size:
        return Distribution(*[math.nan] * 5)
    return Distribution(float(samples_ms.mean()), *np.percentile(samples_ms, [50, 90, 99, 100]).tolist())


def _by_cause(errors: Iterable[str]) -> dict[str, int]:
    """Commonest first. Messages that differ only in lengths or ids are one cause, shown as the first of them."""
    groups = defaultdict(list)
    for error in errors:
        kind, _, detail = error.partition(": ")
        groups[kind, re.sub(r"[\w-]*\d[\w-]*", "", detail)].append(error)
    return {group[0]: len(group) for group in sorted(groups.values(), key=len, reverse=True)}
