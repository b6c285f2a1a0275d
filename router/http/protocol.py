"""Extends uvicorn's HTTP protocol with limits on what a connection can hold before it has shown an API key.

uvicorn itself limits neither the size of the headers, nor the time that a request takes to arrive, nor the number of
pipelined requests.
"""

import asyncio
import math
import ssl
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.key_guard import MODEL_PATHS
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.api.sending.connection import ON_ADMITTED, count_head_bytes
from pdserve.router.http.limits import MAX_HEAD_BYTES, MAX_HEADERS, MAX_OTHER_BODY_BYTES, MIN_BYTES_PER_S, HttpLimits
from pdserve.router.http.tls_handshake import BYTES_PER_TLS_CONNECTION, TlsHandshake
from pdserve.router.http.unadmitted import UnadmittedConnections

_BYTES_PER_CONNECTION = 4096
# The model's routes enforce `MAX_BODY_BYTES` themselves. More than that is read, so that the client receives the 413.
_MAX_READ_MODEL_BODY_BYTES = 8 * MAX_BODY_BYTES


class Connections:
    """The open connections of one server, and what they share."""

    def __init__(self, tls: ssl.SSLContext | None, limits: HttpLimits) -> None:
        self.limits = limits
        self.open: set[BoundedProtocol] = set()
        self.unadmitted = UnadmittedConnections(limits.max_unadmitted_bytes)
        self._tls = tls

    def new_protocol(self, **options: Any) -> asyncio.Protocol:
        """uvicorn calls this for each new connection, in place of its own protocol class."""
        new_http = partial(BoundedProtocol, self, **options)
        if self._tls is None:
            return new_http()
        return TlsHandshake(
            self._tls, timeout_s=self.limits.max_silence_s, unadmitted=self.unadmitted, new_http=new_http
        )

    async def close_overdue(self) -> None:
        """Closes the connections that are past their deadline. One loop checks all, so no request needs a timer."""
        message = f"the request stopped for {self.limits.max_silence_s:g} s, or came too slowly"
        while True:
            await asyncio.sleep(self.limits.sweep_interval_s)
            now = self.limits.clock()
            overdue = [connection for connection in self.open if connection.deadline_at < now]
            for connection in overdue:
                connection.refuse(408, message)


class BoundedProtocol(HttpToolsProtocol):
    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self._connections = connections
        self._clock = connections.limits.clock
        self._max_silence_s = connections.limits.max_silence_s
        self.deadline_at = math.inf  # More of the arriving request must have come by this time.
        self._request_began_at: float | None = None
        self._request_bytes = 0
        # The bytes since the head began, or since the last byte of a body. So trailers have the head's limit too.
        self._head_bytes = 0
        self._body_bytes_left = 0
        self._is_in_head = True
        self._is_admitted = False
        self._has_shown_key = False
        self._is_model_route = False
        self._ignores_input = False

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.deadline_at = self._clock() + self._max_silence_s
        self._connections.open.add(self)
        self._count_held_bytes()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.open.discard(self)
        self._connections.unadmitted.forget(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        # A stray line break, which some clients send after a request, begins no new one.
        if self._request_began_at is None and not self._is_answering:
            self._request_began_at = self._clock()
            self._request_bytes = 0
        # The parser buffers a header without calling back, so it is fed only as many bytes as the head may still have.
        start = 0
        while start < len(data) and not self._ignores_input and not self.transport.is_closing():
            piece = data[start : start + MAX_HEAD_BYTES - self._head_bytes]
            start += len(piece)
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self.refuse(431, f"the request's line and headers are over the limit of {MAX_HEAD_BYTES} bytes")
        # Most requests arrive in one piece. They are complete by now, and need no deadline.
        if self._request_began_at is not None and not self._ignores_input:
            self._extend_deadline(len(data))
            self._count_held_bytes()

    def on_message_begin(self) -> None:
        if self._is_answering:
            # A pipelined request would wait in memory. HTTP lets a server close instead, and the client sends it again.
            self.cycle.keep_alive = False
            self._ignore_further_input()
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._ignores_input or not self._is_in_head:  # A trailer must not pass for a header.
            return
        if len(self.headers) == MAX_HEADERS:
            self.refuse(431, f"the request has more than {MAX_HEADERS} headers")
        else:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._ignores_input:
            return
        self.scope[ON_ADMITTED] = self._admit  # type: ignore[literal-required]
        super().on_headers_complete()
        self._head_bytes = 0
        self._is_in_head = False
        self._is_model_route = self.scope["path"].startswith(MODEL_PATHS)
        self._body_bytes_left = _MAX_READ_MODEL_BODY_BYTES if self._is_model_route else MAX_OTHER_BODY_BYTES

    def on_body(self, body: bytes) -> None:
        if self._ignores_input:
            return
        self._head_bytes = 0
        self._body_bytes_left -= len(body)
        if self._body_bytes_left < 0:
            self.refuse(413, f"the request body is over this route's limit of {MAX_OTHER_BODY_BYTES} bytes")
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._ignores_input:
            return
        super().on_message_complete()
        # If the answer was sent before the body had arrived, uvicorn does not start its own timer for idle connections.
        self.deadline_at = math.inf if self._is_answering else self._clock() + self.timeout_keep_alive
        self._request_began_at = None
        self._head_bytes = 0
        self._is_in_head = True

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # A handler that answered early has left the body unread, so it is freed here.
        self.cycle.body = type(self.cycle.body)()
        self._is_admitted = False
        self._count_held_bytes()

    def refuse(self, status: int, message: str) -> None:
        """Sends an error, unless the application has already begun to answer, and closes the connection."""
        cycle = self.cycle
        # While a head is arriving, a completed cycle belongs to the previous request of this connection.
        cycle_is_previous = cycle and self._is_in_head and cycle.response_complete
        is_answered = cycle and cycle.response_started and not cycle_is_previous
        has_request = self._request_began_at is not None
        if has_request and not is_answered and not self.transport.is_closing():
            body = msgspec.json.encode(ApiError(status, message).body())
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        if cycle:
            cycle.disconnected = True  # This keeps the application from writing anything more.
        self._ignore_further_input()
        self.transport.close()

    def _ignore_further_input(self) -> None:
        self._ignores_input = True
        self.deadline_at = math.inf

    def _extend_deadline(self, size_bytes: int) -> None:
        assert self._request_began_at is not None
        self._request_bytes += size_bytes
        # Each byte earns the request some time, so a client cannot hold the connection by trickling bytes.
        earned_s = min(self._request_bytes, MAX_BODY_BYTES) / MIN_BYTES_PER_S
        self.deadline_at = min(self._clock(), self._request_began_at + earned_s) + self._max_silence_s

    def _admit(self) -> None:
        """`KeyGuard` calls this. From then on, the request's memory counts against its API key."""
        self._is_admitted = True
        self._has_shown_key = True
        self._connections.unadmitted.forget(self.transport)

    def _count_held_bytes(self) -> None:
        if self._is_admitted or self not in self._connections.open:
            return
        size_bytes = BYTES_PER_TLS_CONNECTION if self.scheme == "https" else _BYTES_PER_CONNECTION
        size_bytes += self._head_bytes + self.transport.get_write_buffer_size()
        if self.scope:
            size_bytes += count_head_bytes(self.scope)
        # A body for a model route is not counted. It is admitted or dropped within moments, and a burst of such bodies
        # must not push other connections out.
        if self.cycle and not self._is_model_route:
            size_bytes += len(self.cycle.body)
            if not self.cycle.response_complete:
                size_bytes += self._connections.limits.bytes_per_other_request
        self._connections.unadmitted.count(self.transport, size_bytes, has_shown_key=self._has_shown_key)
