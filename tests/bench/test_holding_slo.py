"""The whole policy in the simulator: placement, chunk sizes, overload and autoscale against measured latency."""

from dataclasses import replace

import msgspec

from pdserve.bench.goodput import Slo
from pdserve.bench.sim import Scenario, simulate
from pdserve.bench.sim.host import Host
from pdserve.common.profile import read_profile
from tests.bench.test_simulator import PROFILE, SLO, D, M, P, counts_at, load

# Three `sim` nodes on two cores. They start from the cost of attention of SmolLM2, which is nine times their profile's.
SMALL_HOST = Scenario(
    read_profile("h100-qwen3-8b"),
    {P: 1, D: 1, M: 1},
    SLO,
    planner=True,
    assumed_attention_share=3.26e-4,
    host=Host(delay_s=0.0015, shared_cores=2),
    noise=0,
)


def after_warm_up(arrival):
    return 0 if arrival.at_s >= 15 else None


def test_long_prompts_on_a_small_host_miss_the_itl_target_without_feedback_and_meet_it_with():
    arrivals = load((45, 12, 4000, 50))
    blind = simulate(replace(SMALL_HOST, feedback=False), arrivals, group_of=after_warm_up)
    assert 0.35 < blind.attainment < 0.7 and max(request.ttft_s for request in blind.requests) < 0.5
    assert simulate(SMALL_HOST, arrivals, group_of=after_warm_up).attainment >= 0.95


def test_a_lone_node_learns_the_delays_of_its_host():
    scenario = Scenario(SMALL_HOST.profile, {M: 1}, Slo(1, 0.04), host=Host(delay_s=0.003))
    arrivals = load((60, 5, 4000, 50))
    assert simulate(replace(scenario, feedback=False), arrivals, group_of=after_warm_up).attainment < 0.7
    assert simulate(scenario, arrivals, group_of=after_warm_up).attainment >= 0.95


def test_shared_cores_slow_first_tokens_down():
    def mean_ttft_s(host):
        requests = simulate(replace(SMALL_HOST, planner=False, host=host), load((8, 25, 200, 100))).requests
        return sum(request.ttft_s for request in requests) / len(requests)

    assert mean_ttft_s(Host(shared_cores=1)) > 1.2 * mean_ttft_s(Host())


def test_an_overloaded_split_serves_most_requests_in_time_and_the_rest_afterwards():
    scenario, arrivals = Scenario(PROFILE, {P: 2, D: 1}, SLO), load((40, 21, 3000, 10))
    result = simulate(scenario, arrivals)
    assert result.attainment > 0.5 and max(request.last_s for request in result.requests) < 70
    assert simulate(replace(scenario, feedback=False), arrivals).attainment < 0.15


def test_a_rate_at_which_a_few_requests_queue_without_end_is_no_goodput():
    arrivals = load((120, 24, 500, 1))
    arrivals[::14] = [arrival._replace(input_len=5000) for arrival in arrivals[::14]]
    result = simulate(Scenario(PROFILE, {M: 1}, SLO), arrivals)
    assert result.attainment > 0.9 and not result.attains


def test_autoscale_keeps_its_nodes_through_lulls_if_they_are_slow_to_start():
    bursts = [each._replace(at_s=each.at_s + 200 * n) for n in range(4) for each in load((12, 16, 3000, 5))]

    def run(startup_s):
        profile = msgspec.structs.replace(PROFILE, startup_s=startup_s)
        scenario = Scenario(profile, {M: 1}, SLO, planner=True, total=range(1, 9))
        return simulate(scenario, bursts, group_of=lambda arrival: 0 if arrival.at_s > 150 else None)

    slow = run(startup_s=100)
    assert slow.attainment > 0.85 and 3 <= sum(counts_at(slow, 599).values()) <= 4
    assert sum(counts_at(run(startup_s=2), 599).values()) == 1
