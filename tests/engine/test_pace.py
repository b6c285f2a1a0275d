"""Chunks sized to a gap target, the step-time model behind them, and coasting."""

import random

import pytest

from pdserve.bench.sim.coasting import CoastingScheduler
from pdserve.common.profile import read_profile
from pdserve.common.prompt import Prompt
from pdserve.common.steptime import StepTime
from pdserve.engine import messages
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.step import work_of, work_of_shape
from pdserve.engine.timing import first_model

PROFILE = read_profile("assumed-70b")


def make(kind=Scheduler, blocks=20_000, block_size=16, budget=8192, max_seqs=256):
    scheduler = kind(
        SequenceLifecycle(CacheManager(PrefixCache(blocks, enabled=False), block_size), max_seqs), budget, max_seqs
    )
    scheduler.step_time = first_model(lambda shape: PROFILE.step_s(work_of_shape(shape)), 1024, 32, 2e-5)
    return scheduler


def submit(scheduler, number, prompt_len, answer_len, itl_target_s=0.0):
    submit = messages.Submit(
        number, messages.Purpose.GENERATE, Prompt([number] * prompt_len), prompt_len, prompt_len + answer_len
    )
    submit.itl_target_s = itl_target_s
    scheduler.lifecycle.submit(submit)


def settle(scheduler, duration_s=None):
    scheduler.settle([0] * sum(item.sampling is not None for item in scheduler.in_flight[0]), duration_s)


def step_times(scheduler, slowdown=1.0):
    """Runs to the end. Returns the durations of the steps that have both decodes and a chunk."""
    times_s = []
    while scheduler.admit() or (step := scheduler.schedule()):
        assert scheduler.work[0] == work_of(step)
        duration_s = slowdown * PROFILE.step_s(work_of(step))
        if len(step[0].tokens) == 1 < len(step[-1].tokens):
            times_s.append(duration_s)
        settle(scheduler, duration_s)
    return times_s


@pytest.mark.parametrize("itl_target_s", [0.03, 0.08])
def test_chunks_fill_a_step_up_to_the_target_however_deep_in_a_prompt(itl_target_s):
    scheduler = make()
    for number in range(50):
        submit(scheduler, number, 1000, 900, itl_target_s)
    submit(scheduler, 50, 40_000, 1, itl_target_s)
    times_s = sorted(step_times(scheduler))
    assert 0.75 * itl_target_s < times_s[len(times_s) // 10] and times_s[-1] < 0.9 * itl_target_s


def test_chunks_shrink_when_the_device_turns_out_slower_than_at_start():
    scheduler = make()
    submit(scheduler, 0, 10, 3000, 0.05)
    for number in range(1, 30):
        submit(scheduler, number, 4000, 1, 0.05)
    times_s = step_times(scheduler, slowdown=1.6)
    assert times_s[0] > 0.05 > max(times_s[40:])


@pytest.mark.parametrize(("overrun_s", "longest_s"), [(0.002, 0.068), (0.025, 0.05), (5.0, 0.04)])
def test_steps_leave_room_for_the_overrun_that_the_router_has_measured(overrun_s, longest_s):
    scheduler = make()
    submit(scheduler, 0, 10, 100, 0.08)
    submit(scheduler, 1, 20_000, 1, 0.08)
    scheduler.lifecycle.overrun_s = overrun_s
    assert max(step_times(scheduler)) == pytest.approx(longest_s, rel=0.03)


def test_the_cost_of_attention_is_timed_where_a_long_sequence_leaves_room():
    def model(longest):
        return first_model(lambda shape: PROFILE.step_s(work_of_shape(shape)), 1024, 32, 2e-4, longest)

    for chunk in map(work_of_shape, ([(0, 400)], [(6000, 400)])):
        assert model(8192).predict_s(chunk) == pytest.approx(PROFILE.step_s(chunk), rel=0.02)
    assert model(2048).predict_s(chunk) > 2 * PROFILE.step_s(chunk)


def test_prompts_advance_under_a_target_that_decodes_alone_exceed():
    scheduler = make()
    submit(scheduler, 0, 10, 500, 0.001)
    submit(scheduler, 1, 3000, 1, 0.001)
    assert 0 < len(step_times(scheduler)) < 3000 / 16 and not scheduler.lifecycle.sequences


def test_steps_filled_up_to_the_floor_do_not_grow_on_a_device_that_has_slowed():
    scheduler = make()
    submit(scheduler, 0, 10, 3000, 0.016)
    for number in range(1, 40):
        submit(scheduler, number, 4000, 1, 0.016)
    assert max(step_times(scheduler, slowdown=1.15)) < 0.018


def test_hours_of_short_prompts_leave_the_model_fit_for_long_ones():
    profile, rng = read_profile("h100-qwen3-8b"), random.Random(0)
    model = first_model(lambda shape: profile.step_s(work_of_shape(shape)), 1024, 32, 3e-5)
    shapes = [[(1400, 1)] * rng.randint(1, 60) + [(0, rng.randint(20, 900))] * (n % 7 == 0) for n in range(1000)]
    for work, duration_s in [(work, profile.step_s(work)) for work in map(work_of_shape, shapes)] * 300:
        model.observe(work, duration_s)
    long = work_of_shape([(8000, 4096)])
    assert model.predict_s(long) == pytest.approx(profile.step_s(long), rel=0.1)
    assert model.token_s == pytest.approx(profile.curve_s[-1] / profile.curve_tokens[-1], rel=0.2)


def test_one_paused_step_does_not_spoil_the_model():
    model, work = StepTime(), work_of_shape([(0, 100)])
    before_s = model.predict_s(work)
    model.observe(work, 3600)
    assert before_s < model.predict_s(work) < 1.1 * before_s


def history(kind, seed, jumps):
    """Each step's work and the blocks in use under it, and the step in which each sequence ended."""
    rng = random.Random(seed)
    sizes = {
        "blocks": rng.randint(12, 80),
        "block_size": 8,
        "budget": rng.choice([5, 40]),
        "max_seqs": rng.randint(2, 9),
    }
    scheduler, depth, itl_target_s = make(kind, **sizes), rng.randint(1, 2), rng.choice([0, 0.02])
    arrivals = sorted((rng.randint(0, 400), number, rng.randint(1, 30), rng.randint(1, 60)) for number in range(30))
    steps, ended, jumped = [], {}, 0
    while arrivals or scheduler.lifecycle.sequences:
        while arrivals and (arrivals[0][0] <= len(steps) or not scheduler.lifecycle.sequences):
            submit(scheduler, *arrivals.pop(0)[1:], itl_target_s)
        scheduler.admit()
        until_arrival = arrivals[0][0] - len(steps) - 1 if arrivals else 99
        if (
            jumps
            and len(scheduler.in_flight) == depth - 1
            and (many := min(scheduler.unchanged_steps(), until_arrival)) > 0
        ):
            work, in_use = scheduler.next_work(), scheduler.load().kv_blocks_in_use
            steps += [(work._replace(keys=work.keys + index * work.sequences), in_use) for index in range(many)]
            scheduler.advance(many)
            jumped += many
        elif len(scheduler.in_flight) < depth and scheduler.schedule() is not None:
            steps.append((scheduler.work[-1], scheduler.load().kv_blocks_in_use))
        else:
            assert scheduler.work[0] == steps[-len(scheduler.work)][0]
            settle(scheduler)
            done = [
                event.id for event in scheduler.lifecycle.events if isinstance(event, messages.Sampled) and event.last
            ]
            ended |= dict.fromkeys(done, len(steps) - len(scheduler.in_flight))
            scheduler.lifecycle.events.clear()
    return (steps, ended, scheduler.load()), jumped


def test_coasting_and_advancing_many_steps_at_once_equal_single_steps():
    jumped = preemptions = 0
    for seed in range(60):
        expected, _ = history(Scheduler, seed, jumps=False)
        assert history(CoastingScheduler, seed, jumps=False)[0] == expected, seed
        actual, steps = history(CoastingScheduler, seed, jumps=True)
        assert actual == expected, seed
        jumped, preemptions = jumped + steps, preemptions + expected[2].preemptions
    assert jumped > 1000 and preemptions > 20
