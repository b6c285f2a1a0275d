"""`pdctl plan`, on nodes that are slow and so take few requests to fill."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest
import typer
from msgspec.structs import replace
from playwright.sync_api import expect
from typer.testing import CliRunner

from pdserve.bench.goodput import Slo
from pdserve.bench.load.traces import Arrival
from pdserve.bench.load.workload import Poisson, Traced
from pdserve.bench.plan.arithmetic import work_out
from pdserve.bench.plan.layout import Kind, Layout, alternatives
from pdserve.bench.plan.search import Row
from pdserve.bench.plan.study import Study
from pdserve.cli.commands.plan import plan
from pdserve.common.errors import UserError
from pdserve.common.profile import format_profile, read_profile
from tests.support.browser import MARKUP, chromium, watched_page
from tests.support.client import wait_until
from tests.support.cluster import PDCTL

# A step takes 50 ms, and 1 ms more for each token past the 10th.
SLOW = replace(
    read_profile("assumed-70b"),
    description=MARKUP,
    gpus_per_node=2,
    kv_tokens=64_000,
    kv_token_bytes=1000,
    max_model_len=4096,
    max_step_tokens=1010,
    max_num_seqs=8,
    curve_tokens=[1, 10, 1010],
    curve_s=[0.05, 0.05, 1.05],
    key_s=0,
    pair_s=0,
)
LOAD = ("--input-len=400", "--output-len=21", "--slo-ttft-ms=2000", "--duration=16")
TIGHT, LOOSE = "--slo-itl-ms=65", "--slo-itl-ms=2000"


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "slow.json"
    path.write_bytes(format_profile(SLOW))
    return f"--profile={path}"


@pytest.fixture(scope="module")
def invoke(profile):
    app = typer.Typer()
    app.command()(plan)
    return lambda *flags: CliRunner().invoke(app, [profile, *flags], catch_exceptions=False)


@pytest.fixture(scope="module")
def tight(invoke, tmp_path_factory):
    """Within this ITL target, a decoding node can prefill only a few tokens a step."""
    page = tmp_path_factory.mktemp("plan") / "plan.html"
    result = invoke(*LOAD, TIGHT, "--request-rate=2.5", "--json", f"--html={page}")
    result.page = page
    return result


def test_a_tight_gap_needs_disaggregation_and_no_smaller_layout_serves_the_load(tight):
    made = json.loads(tight.stdout)
    fewest = made["fewest"]
    assert (tight.exit_code, made["simulated"], made["disaggregation_helps"]) == (0, True, True)
    assert fewest["kind"] != "mixed"
    assert fewest["gpus"] == 2 * fewest["nodes"]
    assert fewest["attainment"] >= 0.9
    assert [layout["name"] for layout in made["layouts"]] == [
        *("all mixed", "planner"),
        *(f"prefill={count} decode={fewest['nodes'] - count}" for count in range(1, fewest["nodes"])),
    ]
    slo = Slo(2, 0.065)
    study = Study(Poisson(400, 21, 0), 2.5, SLOW, slo, work_out([Arrival(0, 400, 21)], SLOW, slo), 50e9, 16, 16)
    smaller = [Layout(Kind.MIXED, fewest["nodes"] - 1), *alternatives(fewest["nodes"] - 1)]
    assert len(smaller) > 1
    assert not any(study.serve(layout) for layout in smaller)
    assert "all mixed: misses the SLO" in tight.stderr


def test_the_plan_is_the_same_on_one_core(invoke, profile):
    flags = ["--input-len=400", "--output-len=2", LOOSE, "--duration=5", "--request-rate=1", "--nodes=2", "--json"]
    one_core = {min(os.sched_getaffinity(0))}
    on_one_core = subprocess.check_output(
        [*PDCTL, "plan", profile, *flags], text=True, preexec_fn=lambda: os.sched_setaffinity(0, one_core)
    )
    assert all(layout["goodput_per_s"] for layout in json.loads(on_one_core)["layouts"])
    assert on_one_core == invoke(*flags).stdout


def test_goodput_is_the_rate_of_the_requests_that_counted(tight):
    layouts = [layout for layout in json.loads(tight.stdout)["layouts"] if layout["goodput_per_s"]]
    assert layouts
    for layout in layouts:
        assert layout["goodput_per_s"] == pytest.approx(layout["requests"] / layout["duration_s"], abs=1e-3)


def test_a_quiet_stretch_of_a_trace_does_not_pass_for_the_trace_s_mean_rate():
    quiet = [Arrival(at_s, 20, 2) for at_s in range(100)]
    trace = quiet + [Arrival(100, 20, 2)] * 900
    slo = Slo(2, 2)
    study = Study(Traced(trace), 9.99, SLOW, slo, work_out(trace, SLOW, slo), 50e9, 16, duration_s=20)
    layout = Layout(Kind.MIXED, 1)
    assert Row(layout, study.serve(layout)).goodput_per_s == 1


def test_the_report_has_the_answer_and_a_bar_for_each_layout(tight):
    made = json.loads(tight.stdout)
    with chromium() as browser, watched_page(browser) as page:
        page.goto(tight.page.as_uri())
        assert page.requested == [tight.page.as_uri()]
        expect(page.locator(".headline p").first).to_have_text(made["summary"][0])
        expect(page.get_by_text(MARKUP)).to_be_visible()
        widths = [float(bar.get_attribute("width")) for bar in page.locator("figure").first.locator("rect").all()]
    goodputs = [layout["goodput_per_s"] or 0 for layout in made["layouts"]]
    assert [width / max(widths) for width in widths] == pytest.approx([g / max(goodputs) for g in goodputs], abs=0.01)


def test_with_a_loose_gap_it_says_that_disaggregation_does_not_help_and_skips_hopeless_splits(invoke, tmp_path):
    rows = [f"2024-01-01 00:00:{second:02},20,{40 + second}" for second in range(0, 60, 2)]
    (trace := tmp_path / "trace.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    text = invoke(f"--trace={trace}", LOOSE, "--nodes=4", "--duration=10").stdout
    assert "Fewest GPUs that meet the SLO: 2 (1 node, all mixed)." in text
    assert re.search("Disaggregation does not help( much)? on 4 nodes", text)
    assert "`pdctl scale prefill=0 decode=0 mixed=1 --pin`" in text
    assert [line.split()[:2] for line in text.splitlines() if line.endswith("ruled out")] == [
        ["prefill=2", "decode=2"],
        ["prefill=3", "decode=1"],
    ]


def test_a_slow_link_costs_a_split_its_goodput():
    slo = Slo(2, 0.065)
    arithmetic, split = work_out([Arrival(0, 400, 21)], SLOW, slo), Layout(Kind.SPLIT, 3, 2)
    fast, slow = (Study(Poisson(400, 21, 0), 2, SLOW, slo, arithmetic, link, 0, 30) for link in (50e9, 4e5))
    assert (bool(fast.serve(split)), bool(slow.serve(split))) == (True, False)


def test_the_limit_of_decode_nodes_is_close_to_what_they_can_do_and_not_below_it():
    slo = Slo(2, 0.065)
    arithmetic = work_out([Arrival(0, 5, 41)], SLOW, slo)
    assert arithmetic.decode_per_s == pytest.approx(8 / 0.05 / 40)
    found = Study(Poisson(5, 41, 0), 1, SLOW, slo, arithmetic, 50e9, 0, 50).goodput(Layout(Kind.SPLIT, 2, 1), 3, 1.17)
    assert 0.7 < found.rate_per_s / arithmetic.decode_limit_per_s(1) <= 1


def test_a_trial_with_no_request_is_not_taken_for_a_miss():
    slo, mixed = Slo(2, 2), Layout(Kind.MIXED, 1)
    study = Study(Poisson(400, 21, 0), 0.001, SLOW, slo, work_out([Arrival(0, 400, 21)], SLOW, slo), 50e9, 16, 2)
    with pytest.raises(UserError, match="no request of the load falls in the time that counts; raise --duration"):
        study.serve(mixed)


def test_a_large_cluster_is_simulated_as_a_share_of_it():
    splits = alternatives(1000)[1:]
    assert [layout.name for layout in (splits[0], splits[-1])] == ["prefill=62 decode=938", "prefill=938 decode=62"]
    slo = Slo(2, 2)
    study = Study(Poisson(400, 21, 0), 1000, SLOW, slo, work_out([Arrival(0, 400, 21)], SLOW, slo), 50e9, 16, 20)
    measure = study.serve(Layout(Kind.MIXED, 1000))
    assert measure.requests == pytest.approx(16 * 20, rel=0.2)
    assert measure.offered_per_s == pytest.approx(1000, rel=0.2)
    assert study.serve(Layout(Kind.MIXED, 300)) is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--slo-itl-ms=40"], "100.0% decode more slowly than --slo-itl-ms (the shortest step takes 50.0 ms)"),
        ([LOOSE, "--slo-ttft-ms=300"], "100.0% take an idle node longer than --slo-ttft-ms"),
        ([LOOSE, "--input-len=5000"], "100.0% are longer than the 4,096 tokens that a node takes"),
    ],
)
def test_an_slo_out_of_reach_is_explained_without_simulating(invoke, tmp_path, flags, cause):
    result = invoke(*LOAD, "--request-rate=1", *flags, "--json", f"--html={tmp_path / 'plan.html'}")
    made = json.loads(result.stdout)
    assert (result.exit_code, made["fewest"]) == (1, None)
    assert cause in made["summary"][0]
    assert cause in (tmp_path / "plan.html").read_text()


def test_a_few_unservable_requests_are_named_but_are_no_obstacle():
    arithmetic = work_out([Arrival(0, 10, 2)] * 18 + [Arrival(0, 5000, 2)] * 2, SLOW, Slo(1, 1))
    assert "10.0% are longer than the 4,096 tokens" in arithmetic.unservable
    assert arithmetic.obstacle is None


def test_prefix_hits_bring_long_prompts_within_reach():
    slo, ids = Slo(1, 1), tuple(range(6))
    assert work_out([Arrival(0, 3072, 2)] * 20, SLOW, slo).obstacle
    assert not work_out([Arrival(0, 3072, 2, ids)] * 20, SLOW, slo).obstacle


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--request-rate=5"], "describe the load with --trace FILE, or with"),
        (["--trace=any", "--input-len=5"], "--input-len cannot be used with --trace"),
        (["--trace=missing.csv"], "cannot read the trace missing.csv"),
        ([*LOAD, "--request-rate=inf"], "--request-rate must be a finite"),
        ([*LOAD, "--request-rate=1e-9"], "give a --request-rate from 0.001"),
        ([*LOAD, "--request-rate=1", "--link-gb-per-s=0"], "--link-gb-per-s must be above 0"),
        ([*LOAD, "--request-rate=1", "--profile=h200"], "cannot read the profile h200"),
        ([*LOAD, LOOSE, "--request-rate=1", "--duration=1e9"], "lower --request-rate or --duration"),
    ],
)
def test_flags_that_cannot_work_are_refused(invoke, flags, message):
    with pytest.raises(UserError, match=message):
        invoke(*flags)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_worker_outlives_the_command(profile, number, status):
    command = [*PDCTL, "plan", profile, *LOAD, LOOSE, "--request-rate=20", "--duration=50000"]
    # A test run in the background of a shell hands down an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            parent = psutil.Process(process.pid)
            wait_until(lambda: any(child.num_threads() > 1 for child in parent.children()), 60)
            children = parent.children()
            process.send_signal(number)
            assert process.wait(30) == status
        finally:
            process.kill()

    def has_ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, children)), 30)
