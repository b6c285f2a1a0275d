import asyncio
import contextlib

import grpc

from pdcluster.settings import ClusterSettings
from pdcluster.wire import node_pb2 as pb
from pdcluster.wire import node_pb2_grpc
from pdcluster.wire.channels import Credentials
from pdcluster.wire.conversation import converse

CREDENTIALS = Credentials(ClusterSettings(), "token")


class HastyLender(node_pb2_grpc.NodeServicer):
    async def Borrow(self, _, context):
        await CREDENTIALS.admit(context, "node")
        async with converse(context, pb.LenderMessage(), lambda: True) as talk:
            talk.outbox.put_nowait(pb.LenderMessage(refusal="no"))
            while not talk.outbox.empty():
                await asyncio.sleep(0)


@contextlib.asynccontextmanager
async def serving(servicer):
    server, port = CREDENTIALS.listen("127.0.0.1", 0)
    node_pb2_grpc.add_NodeServicer_to_server(servicer, server)
    await server.start()
    channel = CREDENTIALS.connect("node", f"127.0.0.1:{port}")
    try:
        yield channel
    finally:
        await channel.close()
        await server.stop(None)


async def test_a_handler_that_ends_during_its_first_write_still_ends_the_call(caplog):
    async def read_to_the_end(call):
        while await call.read() is not grpc.aio.EOF:
            pass
        return await call.code()

    async with serving(HastyLender()) as channel, asyncio.timeout(30):
        codes = await asyncio.gather(*(read_to_the_end(channel.call("Borrow")) for _ in range(20)))
    assert set(codes) == {grpc.StatusCode.OK} and not caplog.records
