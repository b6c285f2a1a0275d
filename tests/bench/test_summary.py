import math
from dataclasses import astuple

import pytest

from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.results import Report
from pdserve.bench.load.summary import summarize
from pdserve.bench.load.target import Target
from pdserve.bench.report.text import as_text


def completed(sent_s, chunks_s, output_tokens, **fields):
    fields = {"input_tokens": 100, "has_usage": True, **fields}
    return Outcome(sent_s=sent_s, chunks_s=chunks_s, ended_s=chunks_s[-1], output_tokens=output_tokens, **fields)


def test_figures_follow_their_definitions():
    summary = summarize([completed(1, [1.1, 1.2, 1.5], 5), completed(2, [2.3, 3], 2)])
    assert (summary.duration_s, summary.requests_per_s) == (2, 1)
    assert (summary.input_tokens_per_s, summary.output_tokens_per_s) == (100, 3.5)
    assert astuple(summary.ttft_ms) == pytest.approx((200, 200, 280, 298, 300))
    assert (summary.tpot_ms.mean, summary.tpot_ms.max) == pytest.approx((400, 700))
    assert (summary.gap_ms.mean, summary.gap_ms.p50, summary.gap_ms.max) == pytest.approx((1100 / 3, 300, 700))


def test_a_failure_adds_its_time_but_no_tokens_or_latencies():
    broken = Outcome(sent_s=0, chunks_s=[3, 3.5], ended_s=4, input_tokens=100, error="broke")
    unsent = Outcome(ended_s=9, error="not sent")
    summary = summarize([completed(0, [1, 2], 2), broken, unsent])
    assert (summary.completed, summary.failed, summary.duration_s) == (1, 2, 4)
    assert (summary.input_tokens, summary.ttft_ms.max, summary.gap_ms.mean) == (100, 1000, 1000)


def test_answers_of_one_token_have_no_tpot():
    summary = summarize([completed(0, [1], 1)])
    assert math.isnan(summary.tpot_ms.mean)
    assert math.isnan(summary.gap_ms.p99)


def test_no_outcomes_give_an_empty_summary():
    summary = summarize([])
    assert (summary.completed, summary.duration_s, summary.output_tokens_per_s) == (0, 0, 0)


def test_errors_that_differ_only_in_numbers_are_one_cause():
    errors = ["HTTP 500: 7 too many", "HTTP 400: 12 too many", "HTTP 400: 345 too many"]
    summary = summarize([Outcome(sent_s=0, error=error) for error in errors])
    assert list(summary.errors.items()) == [("HTTP 400: 12 too many", 2), ("HTTP 500: 7 too many", 1)]


@pytest.mark.parametrize(
    ("fields", "caveat"),
    [
        ({"late_s": 0.2}, "fell behind: 1 of the requests left over 50 ms late, the worst by 200 ms"),
        ({"max_tokens": 3}, "1 of the answers ended early"),
        ({"has_usage": False}, "1 of the answers had no usage"),
    ],
)
def test_the_table_says_what_makes_its_figures_doubtful(fields, caveat):
    def table(outcome):
        return as_text(Report.of(Target("url", "model"), 0, 1, [outcome], None))

    assert caveat in table(completed(0, [1, 2], 2, **fields))
    assert table(completed(0, [1, 2], 2, late_s=0.01, max_tokens=2)).splitlines()[-1].startswith("Gap")
