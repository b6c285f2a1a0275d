import asyncio

import grpc

from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire import node_pb2_grpc
from pdserve.common.wire.conversation import converse
from tests.support.members import CREDENTIALS, serving


class HastyLender(node_pb2_grpc.NodeServicer):
    async def Borrow(self, _, context):
        await CREDENTIALS.admit(context, self.member)
        async with converse(context, pb.LenderMessage(), lambda: True) as talk:
            await talk.next()
            talk.outbox.put_nowait(pb.LenderMessage(refusal="no"))
            while not talk.outbox.empty():
                await asyncio.sleep(0)


async def test_a_handler_that_ends_during_its_first_write_still_ends_the_call(caplog):
    async def read_to_the_end(call):
        await call.write(pb.BorrowerMessage(finished_reading=True))
        while await call.read() is not grpc.aio.EOF:
            pass
        return await call._call.code()

    async with serving(HastyLender()) as lender, asyncio.timeout(30):
        channel = CREDENTIALS.connect(lender.member.id, lender.member.address)
        codes = await asyncio.gather(*(read_to_the_end(channel.call("Borrow")) for _ in range(20)))
        await channel.close()
    assert set(codes) == {grpc.StatusCode.OK} and not caplog.records
