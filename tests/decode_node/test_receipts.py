"""A node gathers its tokens for a router that has fallen behind."""

import asyncio
from unittest.mock import AsyncMock, Mock

import grpc

from pdserve.common.wire import node_pb2 as pb
from pdserve.decode_node.outbox import Receipts
from pdserve.decode_node.session import Session
from pdserve.engine import messages
from tests.router.rig import request, running_rig, settle


async def test_steps_that_the_router_has_not_caught_up_with_go_in_one_message():
    orders, written = asyncio.Queue(), []

    async def read_orders():
        while True:
            yield await orders.get()

    async def write(progress):
        written.append(progress)

    session = Session(Mock(), Mock(), Mock(), Receipts(max_lag_s=-1))
    serving = asyncio.create_task(session.serve(read_orders(), Mock(write=write)))
    for position in range(100):
        session._on_event(1, messages.Sampled(0, position, token=7, last=False))
        await settle()
    assert [progress.wants_receipt for progress in written] == [False] * 7 + [True]
    orders.put_nowait(pb.Commands(receipt=True))
    await settle()
    serving.cancel()
    assert len(written) == 9
    assert [position for progress in written for position in progress.positions] == list(range(100))


async def test_a_router_that_has_left_ends_the_call_without_an_error():
    async def no_commands():
        yield await asyncio.Future()

    session = Session(Mock(), Mock(), Mock())
    write = AsyncMock(side_effect=grpc.aio.InternalError("the connection is gone"))
    session._on_event(1, messages.Sampled(0, 0, token=7, last=False))
    await session.serve(no_commands(), Mock(write=write))
    write.assert_awaited_once()


async def test_a_router_gives_the_receipt_that_is_asked_for():
    async with running_rig() as rig:
        node = await rig.add()
        rig.dispatcher.start([request()])
        await settle()
        written = []
        node.connection.write = lambda orders: asyncio.sleep(0, written.append(orders))
        node.connection.progress.put_nowait(pb.Progress(wants_receipt=True))
        await settle()
        assert written == [pb.Commands(receipt=True)]
