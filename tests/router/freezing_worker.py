"""A worker that only sends one heartbeat, and then freezes."""

import asyncio
import os
import signal

from pdserve.common.runtime.process import read_parent_config
from pdserve.router.workers import private_socket, worker_pb2, worker_pb2_grpc


async def main(config):
    stub = worker_pb2_grpc.SupervisorStub(private_socket.connect(config["socket_fd"]))
    call = stub.ShareCounts()
    await call.read()  # The test asks for counts once the first process has seen this call.
    await call.write(worker_pb2.Counts(metrics=[{"key": "tokens", "value": 7}]))
    await stub.Heartbeat(worker_pb2.LatencySamples())
    os.kill(os.getpid(), signal.SIGSTOP)


if __name__ == "__main__":
    asyncio.run(main(read_parent_config(dict)))
