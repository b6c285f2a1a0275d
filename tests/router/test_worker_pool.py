"""The first process's hold on a worker that is only its end of the pipe."""

import asyncio
import signal
import sys

from pdserve.common.settings import ClusterSettings, ModelSettings, RouterSettings
from pdserve.router.accounts.accounts import HeldAccounts
from pdserve.router.config import RouterConfig
from pdserve.router.http.listener import HttpListener
from pdserve.router.observability.live.latency import Latencies
from pdserve.router.workers import worker_pool as crew

FREEZING_WORKER = """
import asyncio, os, signal, socket, sys
from router.workers.pipe import Pipe

async def ping():
    asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGSTOP)

async def main():
    pipe = await Pipe.open(socket.socket(fileno=int(sys.argv[1])))
    pipe.call("serving")
    await pipe.run({"ping": ping})

asyncio.run(main())
"""


async def test_a_frozen_worker_is_killed_and_replaced(monkeypatch):
    settings, stop, started = RouterSettings(port=0, workers=2), asyncio.Event(), []

    async def spawn(module, config, pass_fds):
        command = (sys.executable, "-c", FREEZING_WORKER, str(config.pipe_fd))
        started.append(await asyncio.create_subprocess_exec(*command, pass_fds=pass_fds))
        if len(started) == 2:
            stop.set()
        return started[-1]

    monkeypatch.setattr(crew, "spawn", spawn)
    monkeypatch.setattr(crew, "_BEAT_S", 0.001)
    monkeypatch.setattr(crew, "_FIRST_ANSWER_BEATS", 10**6)
    config = RouterConfig(ModelSettings(), settings, ClusterSettings())
    await crew.WorkerPool(config, HttpListener(settings), None, HeldAccounts(), Latencies()).run(stop)
    assert len(started) == 2 and started[0].returncode == -signal.SIGKILL
