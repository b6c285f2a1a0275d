"""A node past its capacity, on a fake clock: who gets a first token in time, and that nobody is starved."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import pytest

from pdserve.common.profile import read_profile
from pdserve.common.prompt import Prompt
from pdserve.engine import messages
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.step import work_of, work_of_shape
from pdserve.engine.timing import first_model

PROFILE = read_profile("h100-qwen3-8b")


@dataclass
class Request:
    at_s: float
    prompt_len: int
    answer_len: int = 1
    ttft_target_s: float | None = 1.0
    tenant: int = 0
    priority: int = 0
    token: int | None = None  # Prompts of the same token share their prefix.
    tokens_s: list = field(default_factory=list)

    @property
    def ttft_s(self):
        return self.tokens_s[0] - self.at_s

    @property
    def longest_gap_s(self):
        return max(later - earlier for earlier, later in pairwise(self.tokens_s))


def serve(requests, itl_target_s=0.03, max_seqs=256, caching=False, slowdown=1):
    """Runs the requests to their ends, with the profile's step times."""
    lifecycle = SequenceLifecycle(CacheManager(PrefixCache(1500, enabled=caching), 256), max_seqs)
    scheduler = Scheduler(lifecycle, 8192, max_seqs)
    scheduler.step_time = first_model(lambda shape: PROFILE.step_s(work_of_shape(shape)), 1024, 32, 3.6e-5)
    coming = sorted(enumerate(requests), key=lambda each: -each[1].at_s)
    while coming or lifecycle.sequences:
        if not lifecycle.sequences:
            scheduler.now = max(scheduler.now, coming[-1][1].at_s)
        while coming and coming[-1][1].at_s <= scheduler.now:
            number, request = coming.pop()
            tokens = [request.token or number] * request.prompt_len
            submit = messages.Submit(
                number, messages.Purpose.GENERATE, Prompt(tokens), len(tokens), len(tokens) + request.answer_len
            )
            submit.itl_target_s = itl_target_s
            submit.deadline_s = request.ttft_target_s and request.at_s + request.ttft_target_s
            submit.tenant = request.tenant
            submit.priority = request.priority
            lifecycle.submit(submit)
        scheduler.admit()
        step = scheduler.schedule()
        duration_s = slowdown * PROFILE.step_s(work_of(step))
        scheduler.now += duration_s
        scheduler.settle([0] * sum(item.sampling is not None for item in step), duration_s)
        for event in lifecycle.events:
            if isinstance(event, messages.Sampled):
                requests[event.id].tokens_s.append(scheduler.now)
        lifecycle.events.clear()
    assert all(len(request.tokens_s) == request.answer_len for request in requests)
    return requests


def steady(rate, seconds, *lengths, **fields):
    return [Request(number / rate, *lengths, **fields) for number in range(rate * seconds)]


def share_in_time(requests):
    return sum(request.ttft_s <= 1.01 for request in requests) / len(requests)


def test_at_one_and_a_half_times_capacity_most_prompts_are_in_time_and_in_arrival_order_few_are():
    assert share_in_time(serve(steady(16, 30, 4000))) > 0.55
    assert share_in_time(serve(steady(16, 30, 4000, ttft_target_s=None))) < 0.1


@pytest.mark.parametrize(("lengths", "max_seqs"), [((4000, 1), 256), ((10, 50), 4)])
def test_late_requests_keep_being_served_oldest_first_while_the_overload_lasts(lengths, max_seqs):
    requests = serve(steady(20, 30, *lengths), max_seqs=max_seqs)
    firsts_s = [request.tokens_s[0] for request in requests if request.ttft_s > 1.2]
    assert all(later > earlier - 0.5 for earlier, later in pairwise(firsts_s))
    assert all(any(second <= first_s < second + 2 for first_s in firsts_s) for second in range(6, 30, 2))
    assert share_in_time(requests) > 0.4


def test_a_prompt_too_long_for_the_target_does_not_make_the_next_ones_late():
    long, *others = serve([Request(0, 40_000), *(Request(0.1 * number, 500) for number in range(1, 9))])
    assert share_in_time(others) == 1 and long.ttft_s < 2.5


def test_a_prompt_whose_prefix_is_cached_is_not_taken_for_late():
    crowd = [Request(5.0 + 0.001 * number, 4000) for number in range(40)]
    _, again, *_ = serve([Request(0, 32_000, token=9999), Request(5.0045, 32_010, token=9999), *crowd], caching=True)
    assert again.ttft_s < 1


def test_being_late_changes_neither_a_tenant_s_share_nor_a_priority():
    other_tenant = Request(5, 4000, ttft_target_s=0.01, tenant=1)
    urgent = Request(8, 4000, ttft_target_s=0.01, priority=-1)
    serve([*steady(20, 10, 4000), other_tenant, urgent])
    assert other_tenant.ttft_s < 0.5 and urgent.ttft_s < 0.5


def test_answers_begin_only_while_those_under_way_keep_within_the_itl_target():
    requests = serve(steady(24, 8, 4000, 150, token=9999), itl_target_s=0.015, caching=True)
    assert max(request.longest_gap_s for request in requests) < 0.015
    assert 0.55 < share_in_time(requests) < 1


def test_a_tenant_that_fills_the_steps_does_not_keep_another_s_answer_from_beginning():
    newcomer = Request(1.5, 100, 5, tenant=1)
    serve([*steady(60, 1, 4000, 300, token=9999), newcomer], itl_target_s=0.015, caching=True)
    assert newcomer.ttft_s < 0.1


@pytest.mark.parametrize(("itl_target_s", "slowdown"), [(0.005, 1), (0.012, 3)])
def test_an_itl_target_that_no_step_can_meet_does_not_make_answers_take_turns(itl_target_s, slowdown):
    """The second node could meet it when it was timed, and has slowed since."""
    requests = serve(steady(10, 2, 10, 300, ttft_target_s=math.inf), itl_target_s, slowdown=slowdown)
    assert max(request.ttft_s for request in requests) < 0.5
