"""uvicorn's HTTP protocol, with bounds on what a connection can hold before it has shown a key.

uvicorn has none on the size of headers, on the time that a request takes to arrive, or on pipelined requests.
"""

import asyncio
import time
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from router.api.connection import ON_ADMITTED
from router.api.errors import ApiError
from router.api.key_guard import MODEL_PATHS
from router.api.limits import MAX_BODY_BYTES

MAX_HEAD_BYTES = 2**15  # the request line and the headers
MAX_HEADERS = 256
MAX_OTHER_BODY_BYTES = 2**16  # on any route but the model's, which read their bodies before they check a token
MAX_SILENCE_S = 20.0  # within a request, and before a connection's first
MIN_BYTES_PER_S = 2**14  # of a request, once it has taken `MAX_SILENCE_S`
MAX_UNADMITTED_BYTES = 2**26  # for all connections that have no admitted request

_BYTES_PER_CONNECTION = 4096
_BYTES_PER_HEADER = 128
_SWEEP_S = 1.0


class Connections:
    """What one server's connections share."""

    def __init__(self) -> None:
        self.open: set[BoundedProtocol] = set()
        self._unadmitted: dict[BoundedProtocol, int] = {}  # the bytes that each holds, the longest silent first
        self._unadmitted_bytes = 0

    def protocol(self) -> type["BoundedProtocol"]:
        return type("Protocol", (BoundedProtocol,), {"shared": self})

    def count(self, connection: "BoundedProtocol", size_bytes: int) -> None:
        """Makes room by dropping others, since refusing the newest would let a stranger lock out every client."""
        self.forget(connection)
        self._unadmitted[connection] = size_bytes
        self._unadmitted_bytes += size_bytes
        while self._unadmitted_bytes > MAX_UNADMITTED_BYTES:
            oldest = next(iter(self._unadmitted))
            self.forget(oldest)
            oldest.transport.abort()

    def forget(self, connection: "BoundedProtocol") -> None:
        self._unadmitted_bytes -= self._unadmitted.pop(connection, 0)

    async def close_overdue(self) -> None:
        """One sweep for all, so that a request costs no timer."""
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            for connection in [connection for connection in self.open if connection.deadline_at < now]:
                connection.refuse(408, f"the request stopped for {MAX_SILENCE_S:g} s, or came too slowly")


class BoundedProtocol(HttpToolsProtocol):
    shared: Connections

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.deadline_at = float("inf")  # for the request that is arriving
        self._request_began: float | None = None
        self._request_bytes = 0
        self._head_bytes = 0  # since the head began, or since the last byte of a body: trailers count too
        self._body_bytes_left = 0
        self._is_in_head = True
        self._is_admitted = False
        self._is_deaf = False  # what the client still sends is dropped

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.deadline_at = time.monotonic() + MAX_SILENCE_S
        self.shared.open.add(self)
        self._count_held_bytes()

    def connection_lost(self, exc: Exception | None) -> None:
        self.shared.open.discard(self)
        self.shared.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        if not (self._is_in_head and self._is_answering):  # Some clients send a stray line break after a request.
            self._extend_deadline(len(data))
        # The parser gathers a header without a word to us, so it is given only as much as the head may still have.
        start = 0
        while start < len(data) and not self._is_deaf and not self.transport.is_closing():
            piece = data[start : start + MAX_HEAD_BYTES - self._head_bytes]
            start += len(piece)
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self.refuse(431, f"the request's line and headers are over the limit of {MAX_HEAD_BYTES} bytes")
        self._count_held_bytes()

    def on_message_begin(self) -> None:
        if self._is_answering:
            # A pipelined request would wait in memory. HTTP lets a server close instead, and the client sends it again.
            self.cycle.keep_alive = False
            self._stop_listening()
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_deaf or not self._is_in_head:  # A trailer must not pass for a header.
            return
        if len(self.headers) == MAX_HEADERS:
            self.refuse(431, f"the request has more than {MAX_HEADERS} headers")
        else:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._is_deaf:
            return
        self.scope[ON_ADMITTED] = self._admit  # type: ignore[literal-required]
        super().on_headers_complete()
        self._head_bytes = 0
        self._is_in_head = False
        # The model's routes have their own limit. Past it, some more is read so that the client can hear the 413.
        is_for_model = self.scope["path"].startswith(MODEL_PATHS)
        self._body_bytes_left = 8 * MAX_BODY_BYTES if is_for_model else MAX_OTHER_BODY_BYTES

    def on_body(self, body: bytes) -> None:
        if self._is_deaf:
            return
        self._head_bytes = 0
        self._body_bytes_left -= len(body)
        if self._body_bytes_left < 0:
            self.refuse(413, f"the request body is over this route's limit of {MAX_OTHER_BODY_BYTES} bytes")
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_deaf:
            return
        super().on_message_complete()
        # After an answer that did not wait for the body, uvicorn's own timer for idle connections is not set.
        self.deadline_at = float("inf") if self._is_answering else time.monotonic() + self.timeout_keep_alive
        self._request_began = None
        self._head_bytes = 0
        self._is_in_head = True

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._is_admitted = False
        self._count_held_bytes()

    def refuse(self, status: int, message: str) -> None:
        """Answers unless the application has begun to, and closes."""
        cycle = self.cycle
        is_answered = cycle and cycle.response_started and not (self._is_in_head and cycle.response_complete)
        has_request = self._request_began is not None
        if has_request and not is_answered and not self.transport.is_closing():
            body = msgspec.json.encode(ApiError(status, message).body())
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        if cycle:
            cycle.disconnected = True  # so that the application writes nothing after this
        self._stop_listening()
        self.transport.close()

    def _stop_listening(self) -> None:
        self._is_deaf = True
        self.deadline_at = float("inf")

    def _extend_deadline(self, size_bytes: int) -> None:
        now = time.monotonic()
        if self._request_began is None:
            self._request_began = now
            self._request_bytes = 0
        self._request_bytes += size_bytes
        earned_until = self._request_began + min(self._request_bytes, MAX_BODY_BYTES) / MIN_BYTES_PER_S
        self.deadline_at = min(now, earned_until) + MAX_SILENCE_S

    def _admit(self) -> None:
        """From here on the request's memory is counted against its key."""
        self._is_admitted = True
        self.shared.forget(self)

    def _count_held_bytes(self) -> None:
        if self._is_admitted or self not in self.shared.open:
            return
        size_bytes = _BYTES_PER_CONNECTION + self._head_bytes + self.transport.get_write_buffer_size()
        size_bytes += sum(len(name) + len(value) + _BYTES_PER_HEADER for name, value in self.headers or ())
        if self.cycle:
            size_bytes += len(self.cycle.body) + len(self.url)
        self.shared.count(self, size_bytes)
