"""Computes a run's latencies and throughput from its outcomes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pdserve.bench.load.outcome import Outcome

LATE_S = 0.05  # A request that the load generator sends this much after its time counts as late.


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
    """The figures of a run. These fields are written to the JSON report."""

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
    gap_ms: Distribution  # The inter-token latency (ITL).
    errors: dict[str, int]
    sent_late: int
    max_late_ms: float
    ended_early: int
    without_usage: int


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    """Only completed requests give tokens and latencies, but the time that failed ones took is in the duration."""
    send_times_s = []
    end_times_s = []
    completed = []
    ttfts_s = []
    tpots_s = []
    for outcome in outcomes:
        if outcome.sent_s is None:
            continue
        send_times_s.append(outcome.sent_s)
        end_times_s.append(outcome.ended_s)
        if outcome.error is not None:
            continue
        completed.append(outcome)
        first_token_s = outcome.chunks_s[0]
        ttfts_s.append(first_token_s - outcome.sent_s)
        if outcome.output_tokens > 1:
            tpots_s.append((outcome.ended_s - first_token_s) / (outcome.output_tokens - 1))
    duration_s = max(end_times_s, default=0.0) - min(send_times_s, default=0.0)
    input_tokens = sum(outcome.input_tokens for outcome in completed)
    output_tokens = sum(outcome.output_tokens for outcome in completed)
    return Summary(
        duration_s=duration_s,
        completed=len(completed),
        failed=len(outcomes) - len(completed),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests_per_s=len(completed) / duration_s if duration_s else 0.0,
        input_tokens_per_s=input_tokens / duration_s if duration_s else 0.0,
        output_tokens_per_s=output_tokens / duration_s if duration_s else 0.0,
        ttft_ms=_distribution_ms(ttfts_s),
        tpot_ms=_distribution_ms(tpots_s),
        gap_ms=_distribution_ms(itl_s for outcome in completed for itl_s in outcome.itls_s),
        errors=_count_by_cause(outcome.error for outcome in outcomes if outcome.error is not None),
        sent_late=sum(outcome.late_s > LATE_S for outcome in outcomes),
        max_late_ms=1000 * max((outcome.late_s for outcome in outcomes), default=0.0),
        ended_early=sum(outcome.has_usage and outcome.output_tokens < outcome.max_tokens for outcome in completed),
        without_usage=sum(not outcome.has_usage for outcome in completed),
    )


def _distribution_ms(samples_s: Iterable[float]) -> Distribution:
    samples_ms = np.fromiter(samples_s, dtype=np.float64) * 1000
    if not samples_ms.size:
        return Distribution(mean=math.nan, p50=math.nan, p90=math.nan, p99=math.nan, max=math.nan)
    p50, p90, p99 = np.percentile(samples_ms, [50, 90, 99]).tolist()
    return Distribution(mean=float(samples_ms.mean()), p50=p50, p90=p90, p99=p99, max=float(samples_ms.max()))


def _count_by_cause(errors: Iterable[str]) -> dict[str, int]:
    """Counts the errors, commonest first. Messages that differ only in numbers or ids count under the first one."""
    groups = defaultdict(list)
    for error in errors:
        kind, _, detail = error.partition(": ")
        without_numbers = re.sub(r"[\w-]*\d[\w-]*", "", detail)
        groups[kind, without_numbers].append(error)
    return {group[0]: len(group) for group in sorted(groups.values(), key=len, reverse=True)}
