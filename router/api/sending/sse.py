"""Writes server-sent events straight to ASGI."""

import asyncio
import logging
from collections.abc import Awaitable

import msgspec
from starlette.types import Send

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.errors import ApiError, as_api_error
from pdserve.router.api.sending.lazy_json import encode_in_blocks
from pdserve.router.streams.generation import ClusterError

log = logging.getLogger(__name__)

# The encoded JSON before a chunk's text and after it. Chunks that differ only in their text can share it.
TextFrame = tuple[bytes, bytes]

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this header, nginx holds events back.
]
_encode = msgspec.json.Encoder().encode


class EventStream:
    """Each write waits while the client's buffer is full."""

    def __init__(self, send: Send, *, keep_alive_s: float) -> None:
        self._send = send
        self._keep_alive_s = keep_alive_s
        self._is_quiet = True
        self._is_within_event = False

    async def open(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})

    def write(self, event: object) -> Awaitable[None]:
        self._is_quiet = False
        return self._send({"type": "http.response.body", "body": b"data: %b\n\n" % _encode(event), "more_body": True})

    async def write_in_blocks(self, event: object) -> None:
        """Writes an event that may be large, or have lazy arrays. No other event may be written until it returns."""
        self._is_quiet = False
        self._is_within_event = True
        async for block in encode_in_blocks(event, before=b"data: ", after=b"\n\n"):
            await self._send({"type": "http.response.body", "body": block, "more_body": True})
        self._is_within_event = False

    def write_text(self, frame: TextFrame, text: str) -> Awaitable[None]:
        """The fast path for a chunk of plain text: only the text is encoded."""
        self._is_quiet = False
        before, after = frame
        body = b"data: %b%b%b\n\n" % (before, _encode(text), after)
        return self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def write_named(self, name: str, event: object) -> None:
        self._is_quiet = False
        body = b"event: %b\ndata: %b\n\n" % (name.encode(), _encode(event))
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def keep_alive(self) -> None:
        """Writes comments into a quiet stream until it is cancelled. It polls a flag, so an event costs no timer."""
        while True:
            await asyncio.sleep(self._keep_alive_s)
            if self._is_quiet and not self._is_within_event:
                await self._send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
            self._is_quiet = True

    async def close(self, last_bytes: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": last_bytes, "more_body": False})


def abandon_stream(answer: Answer, error: Exception) -> ApiError:
    """Stops an answer that failed after its status was sent. Returns the error that its last event should report."""
    if not isinstance(error, ClusterError | ApiError):
        log.error("a stream failed", exc_info=error)
    # The work is stopped before the last event is written, because a slow client can hold up that write.
    answer.close()
    return as_api_error(error)
