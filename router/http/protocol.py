"""uvicorn's HTTP protocol, with bounds on what a connection can hold before it has shown a key.

uvicorn has none on the size of headers, on the time that a request takes to arrive, or on pipelined requests.
"""

import asyncio
import ssl
import time
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.key_guard import MODEL_PATHS
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.api.sending.connection import ON_ADMITTED, count_head_bytes
from pdserve.router.http.tls_handshake import BYTES_PER_TLS_CONNECTION, TlsHandshake
from pdserve.router.http.unadmitted import Unadmitted

MAX_HEAD_BYTES = 2**15  # the request line and the headers
MAX_HEADERS = 256
MAX_OTHER_BODY_BYTES = 2**16  # on any route but the model's, which read their bodies before they check a token
MAX_SILENCE_S = 20.0  # within a request, and before a connection's first
MIN_BYTES_PER_S = 2**14  # of a request, once it has taken `MAX_SILENCE_S`

_BYTES_PER_CONNECTION = 4096
_SWEEP_S = 1.0


class Connections:
    """What one server's connections share."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self.open: set[BoundedProtocol] = set()
        self.unadmitted = Unadmitted()
        self._tls = tls

    def new_protocol(self, **options: Any) -> asyncio.Protocol:
        """Takes the place of uvicorn's protocol class."""
        new_http = partial(BoundedProtocol, self, **options)
        return TlsHandshake(self._tls, MAX_SILENCE_S, self.unadmitted, new_http) if self._tls else new_http()

    async def close_overdue(self) -> None:
        """One sweep for all, so that a request costs no timer."""
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            for connection in [connection for connection in self.open if connection.deadline_at < now]:
                connection.refuse(408, f"the request stopped for {MAX_SILENCE_S:g} s, or came too slowly")


class BoundedProtocol(HttpToolsProtocol):
    def __init__(self, shared: Connections, **options: Any) -> None:
        super().__init__(**options)
        self._shared = shared
        self.deadline_at = float("inf")  # for the request that is arriving
        self._request_began: float | None = None
        self._request_bytes = 0
        self._head_bytes = 0  # since the head began, or since the last byte of a body: trailers count too
        self._body_bytes_left = 0
        self._is_in_head = True
        self._is_admitted = False
        self._has_shown_key = False
        self._is_for_model = False
        self._is_deaf = False  # what the client still sends is dropped

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.deadline_at = time.monotonic() + MAX_SILENCE_S
        self._shared.open.add(self)
        self._count_held_bytes()

    def connection_lost(self, exc: Exception | None) -> None:
        self._shared.open.discard(self)
        self._shared.unadmitted.forget(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        # A stray line break, which some clients send after a request, begins no new one.
        if self._request_began is None and not self._is_answering:
            self._request_began = time.monotonic()
            self._request_bytes = 0
        # The parser gathers a header without a word to us, so it is given only as much as the head may still have.
        start = 0
        while start < len(data) and not self._is_deaf and not self.transport.is_closing():
            piece = data[start : start + MAX_HEAD_BYTES - self._head_bytes]
            start += len(piece)
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self.refuse(431, f"the request's line and headers are over the limit of {MAX_HEAD_BYTES} bytes")
        if self._request_began is not None and not self._is_deaf:  # Most requests come whole, and skip this.
            self._extend_deadline(len(data))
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
        self._is_for_model = self.scope["path"].startswith(MODEL_PATHS)
        self._body_bytes_left = 8 * MAX_BODY_BYTES if self._is_for_model else MAX_OTHER_BODY_BYTES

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
        self.cycle.body = type(self.cycle.body)()  # An answer that came early has left it unread.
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
        assert self._request_began is not None
        self._request_bytes += size_bytes
        earned_until = self._request_began + min(self._request_bytes, MAX_BODY_BYTES) / MIN_BYTES_PER_S
        self.deadline_at = min(time.monotonic(), earned_until) + MAX_SILENCE_S

    def _admit(self) -> None:
        """From here on the request's memory is counted against its key."""
        self._is_admitted = True
        self._has_shown_key = True
        self._shared.unadmitted.forget(self.transport)

    def _count_held_bytes(self) -> None:
        if self._is_admitted or self not in self._shared.open:
            return
        size_bytes = BYTES_PER_TLS_CONNECTION if self.scheme == "https" else _BYTES_PER_CONNECTION
        size_bytes += self._head_bytes + self.transport.get_write_buffer_size()
        if self.scope:
            size_bytes += count_head_bytes(self.scope)
        # A body for the model is admitted or dropped within moments, and a burst of those must not push others out.
        if self.cycle and not self._is_for_model:
            size_bytes += len(self.cycle.body)
        self._shared.unadmitted.count(self.transport, size_bytes, has_shown_key=self._has_shown_key)
