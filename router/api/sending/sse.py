"""Writes server-sent events straight to ASGI."""

import asyncio
from collections.abc import Awaitable

import msgspec
from starlette.types import Send

from pdserve.router.api.sending.lazy_json import blocks_of

# A quiet stream gets a comment after one to two of these; proxies commonly close a line after 30 or 60 s.
KEEP_ALIVE_S = 5.0

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
_encode = msgspec.json.Encoder().encode


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._quiet = True
        self._is_within_event = False

    async def open(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})

    def write(self, event: object) -> Awaitable[None]:
        """Waits while the client's buffer is full."""
        self._quiet = False
        return self._send({"type": "http.response.body", "body": b"data: %b\n\n" % _encode(event), "more_body": True})

    async def write_in_pieces(self, event: object) -> None:
        """For an event that may be large. The caller must write no other until it returns."""
        self._quiet = False
        self._is_within_event = True
        async for block in blocks_of(event, before=b"data: ", after=b"\n\n"):
            await self._send({"type": "http.response.body", "body": block, "more_body": True})
        self._is_within_event = False

    def write_between(self, frame: tuple[bytes, bytes], text: str) -> Awaitable[None]:
        self._quiet = False
        body = b"data: %b%b%b\n\n" % (frame[0], _encode(text), frame[1])
        return self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def write_named(self, name: str, event: object) -> None:
        self._quiet = False
        body = b"event: %b\ndata: %b\n\n" % (name.encode(), _encode(event))
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def keep_alive(self) -> None:
        """Runs until cancelled. It looks at a flag now and then, so an event costs no timer."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._quiet and not self._is_within_event:
                await self._send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
            self._quiet = True

    async def close(self, *, done: bool = True) -> None:
        await self._send(
            {"type": "http.response.body", "body": b"data: [DONE]\n\n" if done else b"", "more_body": False}
        )
