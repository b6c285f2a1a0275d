"""A key's tokens are charged as real streams make them, on a fake clock."""

import asyncio

import pytest

from pdserve.router.accounts.keys import ApiKey
from pdserve.router.accounts.limits import RateLimiter
from pdserve.router.accounts.meter import TokenMeter
from pdserve.router.streams.generation import Origin
from pdserve.router.streams.milestones import Milestone
from tests.router.accounts.test_limits import Clock
from tests.router.rig import PROMPT, request, running_rig, token_at

KEY = ApiKey("", {"tokens": 100})


def meter_on(limits, clock):
    def charge(tokens, on_debt):
        on_debt(limits.charge("a", KEY, tokens))

    return TokenMeter(100, charge, clock, batch_interval_s=0, resume_interval_s=0)


@pytest.mark.parametrize("processes", [1, 2])
async def test_streams_stop_at_a_minutes_overdraft_and_go_on_whole_as_the_bucket_refills(processes):
    limits = RateLimiter(None, clock := Clock())
    meters = [meter_on(limits, clock) for _ in range(processes)]
    async with running_rig() as rig:
        await rig.add()
        streams = rig.dispatcher.start([request(60, origin=Origin(budget=meters[n % processes])) for n in range(10)])

        def made():
            return sum(60 - stream.tokens_left for stream in streams)

        await rig.step(60)
        assert 200 <= made() <= 200 + 2 * len(streams) and not any(stream.attempt for stream in streams)
        assert not (await limits.admit("a", KEY)).admitted

        clock.now += 60
        await rig.step(60)
        assert 300 <= made() <= 300 + 2 * len(streams)

        while rig.dispatcher.streams:
            clock.now += 60
            await rig.step(20)
        whole = [token_at(len(PROMPT) + place) for place in range(60)]
        assert await asyncio.gather(*(stream.read() for stream in streams)) == [(whole, "length")] * 10
        pauses = rig.dispatcher.milestones[Milestone.PAUSED]
        assert rig.metric("vllm:generation_tokens_total", model_name="") == 600
        assert rig.metric("vllm:inter_token_latency_seconds_count", model_name="") == 590 - pauses


async def test_a_stream_whose_client_leaves_while_it_is_held_back_is_forgotten():
    meter = meter_on(RateLimiter(None, clock := Clock()), clock)
    meter.spend(200)
    async with running_rig() as rig:
        node = await rig.add()
        (stream,) = rig.dispatcher.start([request(origin=Origin(budget=meter))])
        await rig.step(3)
        stream.close()
        clock.now += 600
        await rig.step()
        assert stream.tokens_left == 99 and not node.connection.lengths and not meter._paused
