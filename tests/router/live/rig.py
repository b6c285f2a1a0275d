"""The live page over made-up nodes and a clock that the test turns."""

import asyncio
import contextlib
import json
import socket
import threading

import uvicorn
from fastapi import FastAPI

from pdserve.common.registry.records import Assignment, Fingerprint, Member
from pdserve.common.settings import Role, RouterSettings
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.api.errors import install_error_handlers
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.events import Events
from pdserve.router.observability.live.latency import Latencies
from pdserve.router.observability.live.routes import LivePage
from tests.support.client import wait_until

TOKEN = "the admin's tökén"
SLO = RouterSettings(slo_ttft_ms=1000, slo_itl_ms=30)


class Rig:
    def __init__(self, settings=SLO):
        self.time = 1_800_000_000.0
        self.views, self.events, self.latencies = [], Events(), Latencies()
        self.live = LivePage(lambda: self.views, self.events, self.latencies, settings)
        self.url = self._loop = None

    def add(self, name, role, *, backend="cuda", pod=None, model="model", **load):
        fingerprint = Fingerprint("w", "c", "bfloat16", 16)
        member = Member(name, "a", "host", pod, 1, backend, [], model, model, "", "t", fingerprint, 8192, 1000, 1)
        self.views.append(view := NodeView(member, Assignment(Role(role))))
        view.take_report(pb.Report(state="ready", **load), 0)
        return view

    def tick(self, count=1):
        async def on_loop():
            turn()

        def turn():
            for _ in range(count):
                self.time += 2
                self.live.sample(self.time, self.time)

        asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result() if self._loop else turn()

    def figures(self, since=0):
        return json.loads(self.live.encode(since))

    @contextlib.contextmanager
    def serving(self, port=0):
        """On a thread, since Playwright has this one's event loop."""
        app = FastAPI()
        install_error_handlers(app)
        app.include_router(self.live.routes(TOKEN))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        with socket.create_server(("127.0.0.1", port)) as listener:
            self.port = listener.getsockname()[1]
            self.url, self._loop = f"http://127.0.0.1:{self.port}", asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_until_complete, args=[server.serve([listener])])
            thread.start()
            try:
                wait_until(lambda: server.started)
                yield self
            finally:
                server.should_exit = True
                thread.join()
                self._loop.close()
