"""What a router hears of a node's cache, and that its call ends when it is cancelled."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from pdserve.common.wire import node_pb2 as pb
from pdserve.engine import messages
from pdserve.node.reports import Reporter


@contextlib.asynccontextmanager
async def watching(reporter):
    reports = asyncio.Queue()
    call = asyncio.create_task(reporter.serve(SimpleNamespace(write=reports.put)))
    try:
        yield call, reports
    finally:
        call.cancel()


async def test_a_router_gets_a_snapshot_and_then_only_changes_that_still_stand():
    reporter = Reporter(pb.Report)
    reporter.on_status(messages.CacheChanged([1, 2, 3], []))
    async with watching(reporter) as (_, reports):
        assert sorted((await reports.get()).cached) == [1, 2, 3]
        reporter.on_status(messages.CacheChanged([3, 4, 5], [1, 2]))
        reporter.on_status(messages.CacheChanged([1], [5, 6]))
        assert await reports.get() == pb.Report(number=1, cached=[4], evicted=[2])


@pytest.mark.parametrize("turns", range(5))
async def test_a_call_that_is_cancelled_just_as_a_report_falls_due_writes_no_more(turns):
    reporter = Reporter(pb.Report)
    async with watching(reporter) as (call, reports):
        await reports.get()
        reporter.report_soon()
        for _ in range(turns):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call], timeout=10)
        assert call.cancelled() and not reporter.is_watched
