"""The simulator against arithmetic that can be done by hand, and the planner inside it."""

import math
import random
from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from pdserve.bench.goodput import Slo
from pdserve.bench.load.requests import poisson_arrivals
from pdserve.bench.load.traces import Arrival
from pdserve.bench.sim import Scenario, cluster, simulate
from pdserve.bench.sim import node as sim_node
from pdserve.bench.sim.host import REQUEST_S, Host
from pdserve.common.profile import read_profile
from pdserve.common.settings import Role
from pdserve.engine.step import work_of_shape
from pdserve.router.scaling.planner import Decision, Planner

P, D, M = Role.PREFILL, Role.DECODE, Role.MIXED
PROFILE = msgspec.structs.replace(read_profile("assumed-70b"), startup_s=20.0)
SLO = Slo(1.0, 0.03)


def load(*phases):
    """Each phase is (seconds, requests a second, tokens in, tokens out)."""
    arrivals, began_s = [], 0
    for seconds, rate, input_len, output_len in phases:
        drawn = poisson_arrivals(int(2 * seconds * rate), input_len, output_len, seed=began_s, rate=rate)
        arrivals += [each._replace(at_s=each.at_s + began_s) for each in drawn if each.at_s < seconds]
        began_s += seconds
    return arrivals


def step_s(*shape):
    return PROFILE.step_s(work_of_shape(list(shape)))


def counts_at(result, moment_s):
    return [counts for at_s, counts in result.roles if at_s <= moment_s][-1]


def test_a_lone_request_takes_the_sum_of_its_steps():
    (served,) = simulate(Scenario(PROFILE, {M: 1}, noise=0, host=Host(delay_s=0)), [Arrival(0, 1000, 300)]).requests
    assert served.ttft_s == pytest.approx(REQUEST_S + step_s((0, 1000)))
    assert served.last_s - served.first_s == pytest.approx(sum(step_s((1000 + n, 1)) for n in range(299)))


def test_a_loan_adds_its_bytes_over_the_link_s_rate():
    def ttft_s(rate):
        scenario = Scenario(PROFILE, {P: 1, D: 1}, link_bytes_per_s=rate, noise=0)
        return simulate(scenario, [Arrival(0, 2049, 2)]).requests[0].ttft_s

    assert ttft_s(1e9) - ttft_s(math.inf) == pytest.approx(2048 * PROFILE.kv_token_bytes / 1e9)


@pytest.mark.parametrize("depth", [1, 2])
def test_cruising_over_unchanged_steps_gives_the_times_of_single_steps(monkeypatch, depth):
    profile = msgspec.structs.replace(PROFILE, steps_in_flight=depth)
    scenario, arrivals = Scenario(profile, {M: 1}, Slo(1, 0.016)), load((60, 1, 300, 400))
    fast = simulate(scenario, arrivals).requests
    monkeypatch.setattr(sim_node, "_MIN_CRUISE_STEPS", math.inf)
    slow = simulate(scenario, arrivals).requests
    assert [each.last_s for each in fast] == pytest.approx([each.last_s for each in slow], abs=1e-9)
    assert [each.long_gaps for each in fast] == [each.long_gaps for each in slow] and any(e.long_gaps for e in fast)


def test_a_whole_prompt_in_one_step_is_a_long_gap_unless_chunks_are_sized():
    arrivals = [Arrival(0, 100, 90), Arrival(0.5, 4000, 1)]
    for size_chunks, long_gaps in ((False, 1), (True, 0)):
        first, _ = simulate(Scenario(PROFILE, {M: 1}, SLO, size_chunks=size_chunks, noise=0), arrivals).requests
        assert (first.long_gaps, first.met) == (long_gaps, size_chunks)


def test_equal_hash_ids_hit_the_cache_and_too_long_a_request_misses():
    arrivals = [Arrival(0, 2100, 1, (1, 2, 3, 4, 5)), Arrival(5, 2100, 1, (1, 2, 3, 9, 10)), Arrival(9, 200_000, 1)]
    result = simulate(Scenario(PROFILE, {M: 3}, SLO), arrivals)
    assert result.prompt_tokens_computed == 2 * 2100 - 3 * 512
    assert [each.met for each in result.requests] == [True, True, False]


def test_an_overloaded_run_stops_early_and_runs_repeat_exactly():
    scenario, arrivals = Scenario(PROFILE, {M: 2}, SLO), load((30, 40, 2000, 10))
    result = simulate(scenario, arrivals, stop_early=True)
    assert result.stopped and not result.attains and len(result.requests) < len(arrivals) / 2
    assert simulate(scenario, arrivals, stop_early=True) == result


def test_no_requests_are_no_trouble_for_the_planner():
    assert simulate(Scenario(PROFILE, {M: 2}, SLO, planner=True), []).attains


def test_every_gap_is_counted_once_while_nodes_with_tiny_pools_switch_come_and_go(monkeypatch):
    def at_random(*_, **__):
        roles = Counter(rng.choices(list(Role), k=rng.randint(1, 3)))
        return Decision({role: roles[role] for role in Role}, "", {})

    monkeypatch.setattr(Planner, "decide", at_random)
    monkeypatch.setattr(cluster, "_PLAN_INTERVAL_S", 0.07)
    profile = msgspec.structs.replace(PROFILE, kv_tokens=256, startup_s=0.1)
    migrations = preemptions = 0
    for seed in range(10):
        rng = random.Random(seed)
        arrivals = [Arrival(n / 5, rng.choice([1, 2, 16, 17, 70]), rng.choice([1, 2, 90, 170])) for n in range(20)]
        # No step is as short as this target, so every gap is a long one.
        scenario = Scenario(profile, {M: 2}, Slo(1, 0.005), planner=True, remote_prefill_min_tokens=seed % 2)
        result = simulate(scenario, arrivals)
        assert [each.long_gaps for each in result.requests] == [each.output_len - 1 for each in arrivals], seed
        migrations += result.migrations
        preemptions += result.preemptions
    assert migrations > 100 and preemptions > 30


@pytest.mark.slow
def test_roles_follow_a_shift_there_and_back_with_streams_migrated():
    prompts, answers = (60, 18, 3000, 20), (130, 9, 100, 900)
    result = simulate(Scenario(PROFILE, {M: 6}, SLO, planner=True), load(prompts, answers, prompts))
    assert [counts_at(result, at_s)[P] for at_s in (59, 189, 249)] in ([5, 1, 5], [5, 0, 5])
    assert result.attains and result.migrations and len(result.switches_s) < 16
    assert "prompts are 9" in result.decisions[0][1].reason and result.decisions[0][1].figures["prefill_nodes"] > 2.5


def test_without_overflow_the_split_follows_a_shift():
    scenario = Scenario(PROFILE, {P: 2, D: 1}, SLO, planner=True, remote_prefill_min_tokens=0)
    result = simulate(scenario, load((10, 6, 3000, 10), (15, 30, 100, 350)))
    assert [counts_at(result, at_s)[P] for at_s in (9, 24)] == [2, 1]
    assert "every prompt goes to a prefill node" in result.decisions[0][1].reason


def test_a_steady_load_settles():
    result = simulate(Scenario(PROFILE, {M: 4}, SLO, planner=True), load((150, 6, 1200, 200)))
    assert result.switches_s and max(result.switches_s) < 30


@pytest.mark.slow
def test_with_no_overflow_the_planner_attains_where_no_fixed_split_does():
    arrivals = load((40, 17, 3000, 10), (40, 85, 300, 350), (60, 17, 3000, 10))
    fixed = Scenario(PROFILE, {P: 5, D: 1}, SLO, remote_prefill_min_tokens=0)

    def attains(scenario):
        """For long prompts and for long answers, each by themselves."""
        return simulate(scenario, arrivals, group_of=lambda each: int(each.output_len > 10), stop_early=True).attains

    assert attains(replace(fixed, planner=True))
    for prefill in range(1, 6):
        assert not attains(replace(fixed, counts={P: prefill, D: 6 - prefill}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"link_bytes_per_s": 1e9}, "times as long as computing"), ({"slo": Slo(5, 0.5)}, "room for prefill")],
)
def test_all_mixed_is_chosen_over_a_slow_link_or_under_a_loose_target(change, cause):
    result = simulate(replace(Scenario(PROFILE, {P: 2, D: 2}, SLO, planner=True), **change), load((60, 4, 2000, 50)))
    assert result.roles[-1][1] == {P: 0, D: 0, M: 4} and cause in result.decisions[-1][1].reason


def test_the_total_grows_with_start_up_counted_and_shrinks_after_the_load_does():
    arrivals = load((100, 16, 3000, 20), (340, 1, 1000, 200))
    result = simulate(Scenario(PROFILE, {M: 2}, SLO, planner=True, total=range(1, 13)), arrivals)
    sizes = [sum(counts_at(result, at_s).values()) for at_s in (20, 99, 439)]
    assert sizes[0] == 2 and 4 <= sizes[1] <= 10 and sizes[2] == 1
    assert all(each.last_s < math.inf for each in result.requests)
    met = [each.met for each in result.requests if 80 < each.at_s < 100]
    assert sum(met) >= 0.9 * len(met) > 0
