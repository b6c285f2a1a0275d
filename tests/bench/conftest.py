"""A small OpenAI-compatible server on loopback. It has its own thread, since the command runs its own event loop."""

import asyncio
import json
import math
import threading

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from pdserve.cli.commands.bench import bench


class Server:
    def __init__(self):
        self.url = None
        self.api_key = None
        self.models = [{"id": "first", "max_model_len": 2000}, {"id": "second", "max_model_len": 50}]
        self.faults = {}  # by max_tokens
        self.gather = 0  # no answer starts until this many requests are in flight
        self.quota = math.inf  # requests answered after each listing of the models, with which a trial begins
        self.bodies = []
        self._used = 0
        self.in_flight = 0
        self.most_in_flight = 0
        self.stalled = threading.Event()
        self._gathered = asyncio.Event()

    async def list_models(self, request):
        self._used = 0
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": self.models}) if self.models else web.Response(status=404)

    async def complete(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.Response(status=401)
        body = await request.json()
        self.bodies.append(body)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        if self.in_flight >= self.gather:
            self._gathered.set()
        try:
            await self._gathered.wait()
            return await self._answer(request, body)
        finally:
            self.in_flight -= 1

    async def _answer(self, request, body):
        count = body["max_tokens"]
        fault = self.faults.get(count)
        self._used += 1
        if fault == "refuse" or self._used > self.quota:
            return web.json_response({"error": {"message": "[/bold] no \x1b[2Jroom"}}, status=503)
        if fault == "unstreamed":
            return web.json_response({"message": "whole"})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(chunk):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        chat = request.path.endswith("/chat/completions")
        prompt = body["messages"][0]["content"] if chat else body["prompt"]
        token = {"delta": {"content": "x"}} if chat else {"text": "x"}
        if fault == "late":
            await asyncio.sleep(1.2)
        for _ in range(count - 1):
            await send({"choices": [token]})
        if fault == "pause":
            await asyncio.sleep(1.2)
        if fault == "stall":
            self.stalled.set()
            await asyncio.Event().wait()
        elif fault == "drop":
            request.transport.close()
        elif fault == "error":
            await send({"error": {"message": "node lost"}})
        elif fault != "unfinished":
            await send({"choices": [{**token, "finish_reason": "length"}]})
            prompt_tokens = len(prompt.split() if isinstance(prompt, str) else prompt)
            await send({"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": count}})
            await response.write(b"data: [DONE]\n\n")
        return response


@pytest.fixture
def server():
    server = Server()
    app = web.Application()
    app.router.add_get("/v1/models", server.list_models)
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/chat/completions", server.complete)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def invoke(server):
    app = typer.Typer()
    app.command()(bench)
    return lambda *flags: CliRunner().invoke(app, flags, env={"PDCTL_URL": server.url}, catch_exceptions=False)


@pytest.fixture
def trace(tmp_path):
    def write(*rows):
        path = tmp_path / "trace.jsonl"
        fields = ("timestamp", "input_length", "output_length")
        path.write_text("".join(json.dumps(dict(zip(fields, row, strict=True))) + "\n" for row in rows))
        return str(path)

    return write
