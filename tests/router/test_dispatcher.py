"""Streams through every kind of change to the nodes, in one process and without a clock."""

import asyncio
import random
from dataclasses import replace

import pytest

from pdserve.common.wire import node_pb2 as pb
from pdserve.router.observability.status import count_streams
from pdserve.router.streams.generation import GenerationError
from pdserve.router.streams.milestones import Milestone
from pdserve.router.streams.retries import Backoff
from tests.router.rig import PROMPT, TIMINGS, request, running_rig, settle, token_at


def answer(count):
    return [token_at(len(PROMPT) + place) for place in range(count)]


async def test_the_status_and_the_metrics_count_the_same_resumes_and_migrations():
    async with running_rig() as rig:
        await rig.add()
        (stream,) = rig.dispatcher.start([request()])
        await rig.step(2)
        await rig.add()
        await rig.give("node-0", "mixed", drained=True)
        await rig.step(2)
        await rig.kill("node-1")
        await rig.add()
        await rig.step(2)
        assert await stream.read() == (answer(6), None)
        counts = count_streams(rig.dispatcher)
        assert (counts["migrated"], counts["resumed"], counts["node-2 decoding"]) == (1, 1, 1)
        assert (rig.metric("pdserve:migrations_total"), rig.metric("pdserve:resumes_total")) == (1, 1)


async def test_a_node_is_told_a_request_s_deadline_and_how_late_its_own_tokens_have_come():
    async with running_rig(slo_ttft_ms=3_600_000, slo_itl_ms=30) as rig:
        connection = (await rig.add()).connection
        rig.dispatcher.start([request()])
        await settle()
        assert 3000 < connection.last_start.due_in_s < 3600 and connection.last_start.overrun_s == 0
        for _ in range(101):  # They are for a stream that has gone, and come a minute after their steps were to end.
            connection.progress.put_nowait(pb.Progress(attempts=[10**9], positions=[0], tokens=[0], planned_s=-60))
        await settle()
        rig.dispatcher.start([request()])
        await settle()
        assert connection.last_start.overrun_s >= 60
        rig.fleet.metrics.watch(lambda: rig.fleet.views)
        assert rig.metric("pdserve:step_overrun_seconds", node="node-0") == connection.last_start.overrun_s


async def test_no_stream_is_looked_at_while_all_are_on_nodes_that_suit_them():
    class Watched(set):
        looks = 0

        def __iter__(self):
            self.looks += 1
            return super().__iter__()

    async with running_rig() as rig:
        rig.dispatcher.streams = streams = Watched()
        await rig.add("decode")
        await rig.add("prefill")
        rig.dispatcher.start([request()])
        await rig.step()
        assert not streams.looks
        await rig.give("node-0", "decode", drained=True)
        assert streams.looks


@pytest.mark.parametrize("seed", range(3))
async def test_whatever_befalls_the_nodes_every_answer_is_whole_and_nothing_is_left(seed):
    rng, got, endings = random.Random(seed), {}, {}

    async def read(stream):
        reading = asyncio.create_task(stream.read())
        await asyncio.sleep(0)
        if reading.done():
            tokens, endings[stream] = reading.result()
            got[stream] += tokens
        reading.cancel()

    async with running_rig(replace(TIMINGS, backoff=Backoff(first_delay_s=0))) as rig:
        while min(rig.dispatcher.milestones[each] for each in Milestone) < 5:
            alive = [name for name, node in rig.nodes.items() if node.state]
            unfinished = [stream for stream in got if not endings.get(stream)]
            name, role = rng.choice(alive or [None]), rng.choice(["prefill", "decode", "mixed"])
            match rng.randrange(9) if len(alive) > 1 else 0:
                case 0:
                    await rig.add(role)
                case 1:
                    await rig.kill(name)
                case 2:
                    await rig.give(name, role, drained=rng.random() < 0.4)
                case 3:
                    rig.nodes[name].become(rng.choice(["ready", "stalled", "stopping"]))
                case 4:  # The connection breaks, and is made again.
                    rig.nodes[name].connection.reports.put_nowait(None)
                case 5 | 6:
                    choices = [request(24, choice, max_unread_tokens=5) for choice in range(rng.randint(1, 3))]
                    got |= {stream: [] for stream in rig.dispatcher.start(choices)}
                case 7 if unfinished:
                    (stream := unfinished.pop(rng.randrange(len(unfinished)))).close()
                    endings[stream] = "closed"
            await rig.step(rng.randrange(3))
            for stream in unfinished:
                if rng.random() < 0.4:
                    await read(stream)

        for node in rig.nodes.values():
            if node.state:
                node.become("ready")
        await rig.add()
        for _ in range(40):
            await rig.step()
            for stream in [stream for stream in got if not endings.get(stream)]:
                await read(stream)
        await settle()

        for stream, tokens in got.items():
            assert tokens == answer(len(tokens) if endings[stream] == "closed" else 24)
        dispatcher = rig.dispatcher
        assert not (
            dispatcher.streams or dispatcher._waiting.in_cluster or dispatcher._other_choices or dispatcher._parked
        )
        assert not any(link.has_attempts for link in rig.fleet.links.values())
        assert not any(node.connection.lengths for node in rig.nodes.values())
        assert rig.fleet.links.keys() == {name for name, node in rig.nodes.items() if node.state}


@pytest.mark.parametrize("turns", range(3))
async def test_a_client_that_leaves_just_as_a_node_comes_is_not_served(turns):
    async with running_rig() as rig:
        has_come = []
        waiting = asyncio.create_task(rig.dispatcher.wait_for(lambda: has_come))
        await settle()
        has_come.append(True)
        rig.fleet.reconcile()
        for _ in range(turns):
            await asyncio.sleep(0)
        was_waiting = waiting.cancel()
        await settle()
        assert waiting.cancelled() == was_waiting


@pytest.mark.parametrize(("kind", "failures"), [(pb.Notice.REFUSED, 1), (pb.Notice.DEAD_END, 0)])
async def test_a_request_that_its_own_rules_end_is_no_failure_of_the_cluster(kind, failures):
    async with running_rig() as rig:
        node = await rig.add()
        (stream,) = rig.dispatcher.start([request()])
        await settle()
        node.notify(kind)
        with pytest.raises(GenerationError):
            await stream.read()
        assert rig.metric("pdserve:request_failures_total", cause="error") == failures
        assert rig.fleet.metrics.latencies.window(0, 1000, 30).ended == failures
        aborted = rig.metric("vllm:request_success_total", model_name="", finished_reason="abort")
        assert aborted == (None if failures else 1)
