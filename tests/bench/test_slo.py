"""`pdctl bench` against an SLO: attainment at one load, and the search for goodput."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from pdserve.bench.goodput import Slo
from pdserve.bench.load import search
from pdserve.bench.load.attainment import judge, p99_itl_s
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.results import Report, Search, Trial
from pdserve.bench.load.target import Target
from pdserve.bench.report.text import as_text, conclusion
from pdserve.common.errors import UserError

SEARCH = ("--find-goodput", "--slo-ttft-ms=60000", "--input-len=5", "--output-len=2", "--seed=1", "--json")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not make these searches conclude that the generator is too slow."""
    monkeypatch.setattr(search, "_REST_S", 0.1)
    monkeypatch.setattr("pdserve.bench.load.summary.LATE_S", 60)


def answer(ttft_s, itls_s, **fields):
    chunks_s = [ttft_s + sum(itls_s[:count]) for count in range(len(itls_s) + 1)]
    return Outcome(sent_s=0.0, chunks_s=chunks_s, ended_s=chunks_s[-1], **fields)


def test_each_request_is_judged_by_its_own_gaps_and_a_failure_misses():
    outcomes = [
        answer(0.5, [0.01] * 99 + [0.2], input_tokens=10),  # One long gap in 100 is allowed,
        answer(0.5, [0.01] * 98 + [0.2], input_tokens=20),  # and one in 99 is not.
        answer(0.5, [], input_tokens=30),
        answer(0.5, [0.01], input_tokens=40, error="broke"),
        answer(1.5, [0.01], input_tokens=50),
    ]
    shares = judge(outcomes, Slo.from_ms(1000, 30))
    assert (shares.met, shares.attainment, shares.ttft_attainment, shares.itl_attainment) == (2, 0.4, 0.6, 0.6)
    assert (shares.longest_tenth_from, shares.longest_tenth_attainment) == (50, 0)
    assert [p99_itl_s(outcome) for outcome in outcomes[:3]] == pytest.approx([0.01, 0.2, 0])
    assert judge(outcomes, Slo.from_ms(None, 30)).attainment == 0.6


def test_attainment_is_measured_on_the_wire(invoke, server, trace):
    server.faults = {3: "late", 4: "pause"}
    path = trace(*[(0, 10, 2)] * 7, (0, 20, 4), (0, 20, 4), (0, 900, 3))
    slo = json.loads(invoke("--trace", path, "--slo-ttft-ms=1000", "--slo-itl-ms=700", "--json").stdout)["slo"]
    assert (slo["attainment"], slo["ttft_attainment"], slo["itl_attainment"]) == (0.7, 0.9, 0.8)
    assert (slo["longest_tenth_from"], slo["longest_tenth_attainment"]) == (900, 0)


def test_a_rate_overlays_copies_of_the_trace_without_its_longest_prompts(invoke, server, trace):
    path = trace((0, 10, 2), (100, 11, 2), (150, 500, 2), (200, 12, 2), (300, 13, 2))
    result = invoke("--trace", path, "--max-input-len=100", "--request-rate=30", "--slo-ttft-ms=60000")
    assert sorted(len(body["prompt"]) for body in server.bodies) == sorted(3 * [10, 11, 12, 13])
    assert "100.0% of requests had TTFT within 60,000 ms" in result.stdout


def test_the_search_finds_the_rate_at_which_a_tenth_fail(invoke, server):
    server.quota = 90
    result = invoke(*SEARCH, "--warmup=0", "--duration=0.5", "--request-rate=170")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["version"], found["is_lower_bound"]) == (0, 1, False)
    assert found["goodput_per_s"] == pytest.approx(100 / 0.5, rel=0.06)
    assert all(trial["passed"] == (trial["slo"]["attainment"] >= 0.9) for trial in found["trials"])
    assert len({tuple(body["prompt"]) for body in server.bodies}) == len(server.bodies)
    assert f"Trial {len(found['trials'])}: " in result.stderr


def test_a_trial_stops_once_it_has_missed_and_no_goodput_is_an_error(invoke, server):
    server.quota = 0
    result = invoke(*SEARCH, "--warmup=0.1", "--duration=1", "--request-rate=12")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["goodput_per_s"]) == (1, 0)
    assert all(trial["stopped_early"] and trial["failed"] < trial["requests"] for trial in found["trials"])


def test_a_search_that_the_server_did_not_end_gives_a_lower_bound():
    slo = Slo(1.0)
    report = Report.of(Target("url"), 0, 1, [answer(0.1, [])], slo)
    passed, missed = Trial(5, 5, True, True, report), Trial(9, 9, False, True, report)
    found = Search("url", "model", 0, slo, False, [missed, passed])
    assert conclusion(found).startswith("Goodput: 5.00 requests/s, the highest rate")
    assert "at least 5.00 requests/s" in conclusion(replace(found, interrupted=True))
    assert "generator could go no faster" in conclusion(
        replace(found, trials=[passed, replace(missed, generator_kept_up=False)])
    )


def test_a_goodput_from_a_poor_sample_says_so():
    trial = Trial(20, 5, True, True, Report.of(Target("url"), 0, 50, [answer(0.1, [])] * 50, Slo(1.0)))
    text = as_text(Search("url", "model", 0, Slo(1.0), False, [trial]))
    assert "only 50 requests" in text
    assert "whose mean was 20.0 requests/s" in text


def test_the_report_never_replaces_the_trace(invoke, trace):
    path = trace((0, 10, 2))
    with pytest.raises(UserError, match="would overwrite an input"):
        invoke("--trace", path, "--html", path)
    assert "input_length" in Path(path).read_text()
