"""The simulator, the arithmetic of plans and the planner's demand, for models with windows or states."""

import math
import random

import pytest
from msgspec.structs import replace

from pdserve.bench.goodput import Slo
from pdserve.bench.load.traces import Arrival
from pdserve.bench.plan.arithmetic import work_out
from pdserve.bench.sim import Scenario, simulate
from pdserve.bench.sim.blocks import Blocks
from pdserve.bench.sim.clock import Clock
from pdserve.bench.sim.coasting import FILLER_TOKEN, CoastingScheduler
from pdserve.bench.sim.host import REQUEST_S, Host
from pdserve.bench.sim.node import SimNode
from pdserve.bench.sim.scenario import Result, Served
from pdserve.bench.sim.traffic import Traffic
from pdserve.common.cache_shape import CacheShape
from pdserve.common.profile import read_profile
from pdserve.common.prompt import Prompt
from pdserve.common.settings import Role
from pdserve.common.steptime import ITL_AIM, StepTime
from pdserve.engine import messages
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.step import work_of_shape
from pdserve.router.nodes import placement
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.demand import MAX_KV_SHARE, DemandMeter

P, D, M = Role.PREFILL, Role.DECODE, Role.MIXED
_ANY = replace(read_profile(), version=2, kv_token_bytes=32_768, key_s=1.1e-8, pair_s=2e-10)
STATES = replace(_ANY, cache_shape=CacheShape(state_blocks=99), sequence_s=35e-6)
WINDOWS = replace(_ANY, cache_shape=CacheShape(window=200, window_blocks=5))
ONLY_WINDOWS = replace(_ANY, cache_shape=CacheShape(has_full=False, window=200, window_blocks=1))
each_kind = pytest.mark.parametrize(
    "profile", [STATES, WINDOWS, ONLY_WINDOWS], ids=["states", "windows", "only windows"]
)


class Cluster:
    """Simulated nodes with an engine's own blocks, and the router's default settings."""

    def __init__(self, profile, roles):
        scenario = Scenario(profile, {}, Slo(math.inf, math.inf))
        blocks = Blocks(profile.block_size, caching=True, shape=profile.cache_shape)
        self.clock = Clock()
        self.traffic = Traffic(scenario, self.clock, Result([]), on_end=lambda group, met: None)
        self.nodes = [
            SimNode(f"n{number}", role, scenario, self.clock, self.traffic.on_event, blocks)
            for number, role in enumerate(roles)
        ]
        self.views = [node.view for node in self.nodes]
        self.traffic.nodes = dict(zip(self.views, self.nodes, strict=True))
        self.traffic.node_index = NodeIndex(self.views)

    @property
    def computed(self):
        return sum(node.scheduler.prompt_tokens_computed for node in self.nodes)

    def start(self, tokens, output_len):
        self.traffic._prompt = lambda arrival: tokens
        served = Served(self.clock.now, len(tokens), output_len)
        assert self.traffic.arrive(Arrival(self.clock.now, len(tokens), output_len), served, None)
        return served

    def reused(self, tokens, output_len):
        """Serves a request, and returns how many of its tokens no node computed."""
        before = self.computed
        self.start(tokens, output_len)
        self.clock.run()
        return len(tokens) - (self.computed - before)


@pytest.fixture
def rng(monkeypatch):
    """Also makes placement choose its decode and prefill nodes at random, as other load would."""
    rng = random.Random(0)
    monkeypatch.setattr(placement, "_crowding_s", lambda job, node: 1000 * rng.random())
    monkeypatch.setattr(NodeView, "prefill_s", lambda view, start, tokens: rng.random() / 10)
    return rng


def words(rng, count):
    return rng.choices(range(1, 10**6), k=count)


@each_kind
@pytest.mark.parametrize("roles", [(P, P, D, D), (M, M, M)], ids=["split", "mixed"])
def test_a_later_turn_recomputes_at_most_64_shared_tokens_wherever_it_is_placed(rng, profile, roles):
    cluster = Cluster(profile, roles)
    for _ in range(12):
        tokens = []
        for _ in range(6):
            shared = len(tokens)
            tokens = tokens + words(rng, rng.choice([rng.randint(5, 70), rng.randint(70, 600)]))
            output_len = rng.randint(1, 100)
            assert shared - cluster.reused(tokens, output_len) <= 64
            # A client may send the answer back without its end, or leave it out together with the reply's opening.
            with_answer = tokens + [FILLER_TOKEN] * max(0, output_len - rng.randint(0, 8))
            tokens = rng.choice([with_answer, with_answer, tokens[:-4]])
    assert all(node.scheduler.prompt_tokens_computed for node in cluster.nodes)


@each_kind
@pytest.mark.parametrize("roles", [(P, P, D, D), (M, M, M)], ids=["split", "mixed"])
def test_a_system_prompt_is_reused_from_the_third_request_on(rng, profile, roles):
    cluster = Cluster(profile, roles)
    for length in [*range(60, 130, 7), 500, 1023, 3000]:
        system = words(rng, length)
        reused = [cluster.reused(system + words(rng, rng.choice([1, 9, 40, 400])), 3) for _ in range(6)]
        assert min(reused[2:]) >= length - 64, (length, reused)


@each_kind
def test_a_stream_migrates_without_computing_its_prompt_again(profile):
    cluster = Cluster(profile, [M, M])
    served = cluster.start(list(range(1, 2001)), 300)
    cluster.clock.at(1.0, lambda: cluster.traffic.migrate_from(set(cluster.nodes)))
    cluster.clock.run()
    assert served.last_s < math.inf
    assert all(node.scheduler.load().decode_tokens > 100 for node in cluster.nodes)
    assert cluster.computed == 2000


@each_kind
def test_a_lone_request_takes_the_sum_of_its_steps_as_it_fills_its_window(profile):
    def step_s(start, tokens):
        return profile.step_s(work_of_shape([(start, tokens)], profile.counter))

    (served,) = simulate(Scenario(profile, {M: 1}, noise=0, host=Host(delay_s=0)), [Arrival(0, 40, 600)]).requests
    assert served.ttft_s == pytest.approx(REQUEST_S + step_s(0, 40))
    assert served.last_s - served.first_s == pytest.approx(sum(step_s(40 + n, 1) for n in range(599)), rel=1e-9)


@each_kind
def test_coasting_sequences_do_and_hold_what_an_engine_s_would(profile):
    def history(kind):
        lifecycle = Blocks(16, caching=False, shape=profile.cache_shape).lifecycle(5000, 8)
        scheduler = kind(lifecycle, 256, 8)
        scheduler.step_time = StepTime(counter=profile.counter)
        for number, length in enumerate([5, 190, 700], 1):
            prompt = Prompt([number] * length)
            lifecycle.submit(messages.Submit(number, messages.Purpose.GENERATE, prompt, length, length + 400))
        works = []
        in_use = []
        while scheduler.admit() or (step := scheduler.schedule()) is not None:
            works.append(scheduler.work[0])
            in_use.append(lifecycle.cache.num_in_use)
            scheduler.settle([FILLER_TOKEN] * len(step))
        assert lifecycle.cache.num_in_use == 0
        return works, in_use

    works, in_use = history(Scheduler)
    coasted_works, coasted_in_use = history(CoastingScheduler)
    assert coasted_works == works
    # A coasting sequence gives a page up one step later.
    assert sum(coasted_in_use) == pytest.approx(sum(in_use), rel=0.01)


@each_kind
@pytest.mark.parametrize("length", [1000, 20_000])
def test_larger_blocks_hold_and_lend_about_as_many_bytes(profile, length):
    def ttft_s(rate):
        scenario = Scenario(profile, {P: 1, D: 1}, link_bytes_per_s=rate, noise=0, remote_prefill_min_tokens=0)
        return simulate(scenario, [Arrival(0, length, 2)]).requests[0].ttft_s

    shape = profile.cache_shape
    blocks = Blocks.suiting([Arrival(0, length, 2)], profile)
    assert blocks.shape.blocks_held(length, blocks.size) * blocks.size == pytest.approx(
        shape.blocks_held(length, 16) * 16, rel=0.06
    )
    # The link is so slow that the time to compute hardly counts.
    lent_bytes = (ttft_s(1e3) - ttft_s(math.inf)) * 1e3
    assert lent_bytes == pytest.approx(shape.blocks_lent(length, 16) * 16 * profile.kv_token_bytes, rel=0.08)


@each_kind
def test_every_request_ends_while_small_pools_preempt_and_the_planner_moves_streams(profile):
    rng = random.Random(0)
    small = replace(profile, kv_tokens=16 * profile.cache_shape.max_blocks(900, 16))
    arrivals = [Arrival(n / 20, rng.randint(1, 400), rng.randint(1, 500)) for n in range(24)]
    result = simulate(Scenario(small, {P: 1, D: 2}, Slo(1, 0.02), planner=True), arrivals)
    assert all(each.last_s < math.inf for each in result.requests)
    assert result.preemptions


@pytest.mark.parametrize(("profile", "held_keys"), [(STATES, 8100 + 1584), (WINDOWS, 9100), (ONLY_WINDOWS, 200)])
def test_arithmetic_fills_a_batch_until_its_caches_fill_the_pool(profile, held_keys):
    profile = replace(profile, kv_tokens=held_keys * 81 // 2)
    arithmetic = work_out([Arrival(0, 8000, 200)], profile, Slo(5, 1))
    step_s = profile.step_s(work_of_shape([(8099, 1)] * 40, profile.counter))
    assert arithmetic.decode_per_s == pytest.approx(40 / step_s / 199)
    assert not arithmetic.unservable


@each_kind
def test_the_planner_s_need_for_memory_is_what_the_answers_hold_and_a_loan_costs_its_real_bytes(profile):
    profile = replace(profile, kv_tokens=16 * 21 * profile.cache_shape.blocks_held(6000, 16))
    cluster = Cluster(profile, [P, D])
    meter = DemandMeter(ttft_target_s=0, itl_target_s=0.04, memory_s=0.2)
    meter.read(cluster.views, 0)
    for number in range(20):
        cluster.clock.at(0.4 * number, cluster.start, [number + 1] * 5200, 1500)
    readings = []

    def read():
        report = cluster.views[1].report
        readings.append((meter.read(cluster.views, cluster.clock.now), report))

    for tenth in range(82, 95):
        cluster.clock.at(tenth / 10, read)
    cluster.clock.run()
    demand, report = readings[-1]
    step_s = report.running / demand.output_tokens_per_s
    # The same rate of tokens would take more sequences at once if steps were as long as the ITL target allows.
    planned_step_s = ITL_AIM * 0.04
    pool_share = report.kv_blocks_in_use / cluster.views[1].member.kv_blocks
    assert demand.decode_bound == "KV memory"
    assert demand.decode_nodes * MAX_KV_SHARE == pytest.approx(pool_share * planned_step_s / step_s, rel=0.1)
    loan_s = profile.cache_shape.blocks_lent(5200, 16) * 16 * profile.kv_token_bytes / 50e9
    assert demand.move_share == pytest.approx(loan_s / (5200 * report.step_token_s), rel=0.15)
