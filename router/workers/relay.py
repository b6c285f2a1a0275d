"""Has the first process answer an HTTP request that a worker accepted, by carrying its ASGI messages over the pipe."""

import itertools
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.router.workers.pipe import Handlers, Pipe

_SCOPE = ("type", "asgi", "http_version", "method", "scheme", "root_path", "path", "raw_path", "query_string")


class Relay:
    """The worker's side: an ASGI application."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Receive, Send]] = {}
        self.handlers: Handlers = {"receive": self._receive, "send": self._send}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open[number := next(self._numbers)] = receive, send
        try:
            await self._pipe.call("http", number, {name: scope[name] for name in _SCOPE}, scope["headers"])
        finally:
            del self._open[number]

    async def _receive(self, number: int) -> Message | None:
        return await self._open[number][0]() if number in self._open else None

    async def _send(self, number: int, message: Message) -> None:
        if number in self._open:
            await self._open[number][1](message)


def answer_relayed(pipe: Pipe, app: ASGIApp) -> Handlers:
    """The first process's side."""

    async def http(number: int, scope: dict[str, Any], headers: list[list[bytes]]) -> None:
        async def receive() -> Message:
            return await pipe.call("receive", number) or {"type": "http.disconnect"}

        await app({**scope, "headers": list(map(tuple, headers))}, receive, lambda m: pipe.call("send", number, m))

    return {"http": http}
