"""One stream's trouble, and one key's flood, stay their own."""

import asyncio
from dataclasses import replace

import pytest

from pdserve.common.wire import node_pb2 as pb
from pdserve.router.streams.generation import GenerationError, Origin, OverloadedError, UnavailableError
from pdserve.router.streams.milestones import Milestone
from pdserve.router.streams.record import RequestRecord
from pdserve.router.streams.retries import MAX_RESUMES_WITHOUT_PROGRESS, Backoff, MigrationBackoff
from pdserve.router.streams.stream import Stream
from tests.router.rig import PROMPT, TIMINGS, request, running_rig, settle, token_at


async def send_a_wrong_position(node):
    attempts = list(node.connection.lengths)
    node.connection.progress.put_nowait(pb.Progress(attempts=attempts, positions=[999], tokens=[1]))
    await settle()


async def test_resumes_with_no_progress_back_off_and_end():
    async with running_rig(replace(TIMINGS, backoff=Backoff(first_delay_s=3600, max_delay_s=3600))) as rig:
        node = await rig.add()
        (stream,) = rig.dispatcher.start([request()])
        await settle()
        for _ in range(2):
            await send_a_wrong_position(node)
            assert stream.attempt
        while stream in rig.dispatcher.streams:
            await send_a_wrong_position(node)
            assert not stream.attempt
            rig.dispatcher.place(stream)  # The test does not wait for the delay.
            await settle()
        with pytest.raises(UnavailableError, match="no progress"):
            await stream.read()
        assert rig.dispatcher.milestones[Milestone.RESUMED] == MAX_RESUMES_WITHOUT_PROGRESS


def test_migrations_that_keep_failing_are_spaced_out_until_one_succeeds():
    migrations = MigrationBackoff(Backoff(immediate_tries=1, first_delay_s=1, max_delay_s=4))

    def wait_after_a_failure(now):
        migrations.note_failure(now)
        return next(wait_s for wait_s in range(10) if migrations.allows_try(now + wait_s))

    assert [wait_after_a_failure(now) for now in range(0, 50, 10)] == [0, 1, 2, 4, 4]
    migrations.note_success()
    assert wait_after_a_failure(50) == 0


async def test_a_stream_that_makes_progress_is_resumed_any_number_of_times():
    async with running_rig() as rig:
        node = await rig.add()
        (stream,) = rig.dispatcher.start([request()])
        for _ in range(2 * MAX_RESUMES_WITHOUT_PROGRESS):
            await rig.step()
            await send_a_wrong_position(node)
        tokens, _ = await stream.read()
        assert len(tokens) == 2 * MAX_RESUMES_WITHOUT_PROGRESS and stream.attempt


@pytest.mark.parametrize(
    ("kind", "method"), [(RequestRecord, "note_token"), (RequestRecord, "note_placement"), (Stream, "take_notice")]
)
async def test_an_exception_fails_its_own_stream_and_no_other(kind, method, monkeypatch, caplog):
    original = getattr(kind, method)

    def faulty(self, *arguments):
        if self._request.origin.request_id == "unlucky":
            raise KeyError("a fault of ours")
        return original(self, *arguments)

    monkeypatch.setattr(kind, method, faulty)
    async with running_rig() as rig:
        node = await rig.add()
        unlucky, other = rig.dispatcher.start([request(origin=Origin("unlucky")), request(2)])
        await settle()
        node.notify(pb.Notice.PREFILLING)
        await rig.step(2)
        assert await other.read() == ([token_at(len(PROMPT)), token_at(len(PROMPT) + 1)], "length")
        with pytest.raises(GenerationError, match="internal error"):
            while True:
                await unlucky.read()
    assert "a fault of ours" in caplog.text


async def test_a_key_that_fills_the_queue_is_refused_and_another_is_not():
    async with running_rig(max_waiting=8) as rig:
        await rig.add()
        flood, other = request(origin=Origin(tenant=1)), request(origin=Origin(tenant=2))
        rig.dispatcher.start([flood] * 8)
        for _ in range(2):
            with pytest.raises(OverloadedError):
                rig.dispatcher.start([flood])
            rig.dispatcher.start([other])
        with pytest.raises(OverloadedError):
            rig.dispatcher.start([other])


async def test_a_burst_of_starts_is_spread_over_turns_and_another_key_does_not_wait_for_it():
    async with running_rig(replace(TIMINGS, cpu_per_turn_s=1e-9)) as rig:
        await rig.add()
        flood = rig.dispatcher.start([request(origin=Origin(tenant=1))] * 200)
        (other,) = rig.dispatcher.start([request(origin=Origin(tenant=2))])
        while not other.attempt:
            await asyncio.sleep(0)
        assert sum(stream.attempt is not None for stream in flood) < 100
        while not all(stream.attempt for stream in flood):
            await asyncio.sleep(0)


async def test_a_reader_that_is_far_behind_gets_its_tokens_in_pieces():
    async with running_rig() as rig:
        await rig.add()
        (stream,) = rig.dispatcher.start([request(200)])
        await rig.step(200)
        first, second = await stream.read(), await stream.read()
        assert (first[1], second[1]) == (None, "length")
        assert first[0] + second[0] == [token_at(len(PROMPT) + place) for place in range(200)]
