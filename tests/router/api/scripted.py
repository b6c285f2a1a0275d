"""A cluster that answers from a script, and a real server on loopback in front of it."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import uvicorn

from pdserve.common.sampling import Logprobs

MAX_MODEL_LEN = 512


def scripted_logprobs(token, count):
    """The likeliest tokens are always "A", "B" and so on, and any token scores minus its id."""
    return Logprobs(-float(token), 30, [ord("A") + i for i in range(count)], [-(i + 1) / 4 for i in range(count)])


class ScriptedGeneration:
    """Each read returns the script's next step: some tokens, or an exception. Past the end, it waits for more."""

    def __init__(self, request, script, cached_tokens):
        self.request = replace(request, prompt=list(request.prompt))
        self.steps = asyncio.Queue()
        for step in script:
            self.steps.put_nowait(step)
        self.closed = asyncio.Event()
        self.tokens_read = 0
        self.cached_tokens = cached_tokens
        self.prompt_logprobs = []
        self._logprobs = []

    async def read(self):
        assert not self.closed.is_set()
        request = self.request
        step = await self.steps.get() if request.max_tokens else []
        if request.prompt_logprobs is not None:
            self.prompt_logprobs = [scripted_logprobs(token, request.prompt_logprobs) for token in request.prompt[1:]]
        if isinstance(step, Exception):
            raise step
        tokens = []
        for token in step:
            tokens.append(token)
            self.tokens_read += 1
            if request.origin.budget:
                request.origin.budget.spend_one()
            if request.sampling.logprobs is not None:
                self._logprobs.append(scripted_logprobs(token, request.sampling.logprobs))
            if token in self.request.stop_token_ids:
                return tokens, "stop"
            if self.tokens_read == self.request.max_tokens:
                return tokens, "length"
        return tokens, None if request.max_tokens else "length"

    def take_logprobs(self):
        taken, self._logprobs = self._logprobs, []
        return taken

    def close(self, *, completed=False):
        self.closed.set()


class ScriptedCluster:
    def __init__(self, scripts):
        self.scripts = scripts  # one for each prompt of a request; the last is repeated
        self.generations = []
        self.context_tokens = MAX_MODEL_LEN
        self.cached_tokens = 0
        self.reason = None
        self.refusal = None
        self.has_node = True
        self.has_encoder = True
        self.started = asyncio.Event()
        self.waiting = asyncio.Event()
        self.stopped_waiting = asyncio.Event()

    @property
    def last_request(self):
        return self.generations[-1].request

    def unready_reason(self):
        return self.reason

    def known_max_model_len(self, model_key):
        return self.context_tokens if self.has_node else None

    def is_simulated(self, model_key):
        return False

    def lacks_encoder(self, model_key):
        return not self.has_encoder

    async def max_model_len(self, model_key):
        if not self.has_node:
            self.waiting.set()
            try:
                await asyncio.Future()
            finally:
                self.stopped_waiting.set()
        return self.context_tokens

    def start(self, requests):
        if self.refusal:
            raise self.refusal
        scripts = self.scripts + self.scripts[-1:] * len(requests)
        generations = [ScriptedGeneration(*pair, self.cached_tokens) for pair in zip(requests, scripts, strict=False)]
        self.generations += generations
        self.started.set()
        return generations


class _Server(uvicorn.Server):
    async def main_loop(self):
        """Uvicorn's own looks for its exit flag only ten times a second, which adds up over many tests."""
        self.ready.set()
        await self.stop.wait()

    async def shutdown(self, sockets=None):
        for listener in self.servers:
            listener.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*self.server_state.tasks)


@asynccontextmanager
async def serving(app):
    """Yields the server's URL."""
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
    server.ready, server.stop = asyncio.Event(), asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # asyncio sets this only on sockets that it made itself; without it, each response waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        running = asyncio.create_task(server.serve([listener]))
        await soon(server.ready)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.stop.set()
            await running


def events_of(text):
    """Parses a whole SSE body, which must end with [DONE]."""
    data = [event.removeprefix("data: ") for event in text.split("\n\n") if event.startswith("data: ")]
    assert data.pop() == "[DONE]"
    return [json.loads(event) for event in data]


async def soon(event):
    await asyncio.wait_for(event.wait(), 10)
