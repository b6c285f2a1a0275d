"""Extends uvicorn's HTTP protocol with limits on what a connection can hold before it has shown an API key.

uvicorn itself limits neither the size of the headers, nor the time that a request takes to arrive, nor the number of
pipelined requests. It also drops the body of a request that offers an upgrade, sends chunks to HTTP/1.0 clients, and
gives its own errors no request id.
"""

import asyncio
import math
import select
import ssl
import sys
from functools import partial
from http import HTTPStatus
from typing import Any

import httptools
import msgspec
from starlette.types import Message
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from pdserve.router.api.errors import ApiError, has_anthropic_errors
from pdserve.router.api.guards.key_guard import MODEL_PATHS
from pdserve.router.api.limits import MAX_BODY_BYTES, MAX_MEDIA_BODY_BYTES
from pdserve.router.api.sending.connection import ON_ADMITTED, RECEIVE_DISCONNECT, REQUEST_ID, count_head_bytes
from pdserve.router.http.limits import MAX_HEAD_BYTES, MAX_HEADERS, MAX_OTHER_BODY_BYTES, MIN_BYTES_PER_S, HttpLimits
from pdserve.router.http.paths import route_path
from pdserve.router.http.request_id import REQUEST_ID_HEADER, choose_request_id
from pdserve.router.http.tls_handshake import BYTES_PER_TLS_CONNECTION, TlsHandshake
from pdserve.router.http.unadmitted import UnadmittedConnections

_BYTES_PER_CONNECTION = 4096
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")
# The model's routes enforce their limits themselves. More than that is read, so that the client receives the 413.
_MAX_READ_MODEL_BODY_BYTES = MAX_MEDIA_BODY_BYTES + 8 * MAX_BODY_BYTES


class Connections:
    """The open connections of one server, and what they share."""

    def __init__(self, tls: ssl.SSLContext | None, limits: HttpLimits, *, root_path: str) -> None:
        self.limits = limits
        self.root_path = root_path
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
            for connection in self.open:
                connection.excuse_pause(now)
                connection.close_if_client_left()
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
        self._is_replaying_head = False
        self._is_lost = asyncio.Event()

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
        self._is_lost.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._ignores_input:
            return
        self._unset_keepalive_if_required()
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
            self._parse(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self.refuse(431, f"the request's line and headers are over the limit of {MAX_HEAD_BYTES} bytes")
        # Most requests arrive in one piece. They are complete by now, and need no deadline.
        if self._request_began_at is not None and not self._ignores_input:
            self._extend_deadline(len(data))
            self._count_held_bytes()

    def _parse(self, data: bytes) -> None:
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self._ignores_input:
                    self._decline_upgrade()
                    head_end = upgrade.args[0]
                    self._parse(data[head_end:])
        except httptools.HttpParserError as error:
            if self._ignores_input:
                return
            if self.parser.get_method() == b"PRI":  # An HTTP/2 connection opens with this method.
                self.refuse(505, "HTTP/2 is not supported; use HTTP/1.1")
            else:
                cause = "its target is malformed" if isinstance(error, httptools.HttpParserCallbackError) else error
                self.refuse(400, f"the request is not valid HTTP: {cause}")

    def _decline_upgrade(self) -> None:
        """Goes on in HTTP/1.1 after the head of a request that offers another protocol.

        httptools takes whatever follows such a head for the new protocol. So a new parser is given a head that has only
        the headers which frame the body, and then reads the body as usual.
        """
        framing = [b"%b: %b\r\n" % (name, value) for name, value in self.headers if name in _FRAMING_HEADERS]
        self.parser = httptools.HttpRequestParser(self)
        self._is_replaying_head = True
        self.parser.feed_data(b"POST / HTTP/1.1\r\n%b\r\n" % b"".join(framing))
        self._is_replaying_head = False

    def on_message_begin(self) -> None:
        if self._is_replaying_head:
            return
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
        if self._ignores_input or self._is_replaying_head:
            return
        if self.parser.get_method() == b"CONNECT":
            self.refuse(501, "CONNECT is not supported, since the router is no proxy")
            return
        if not self.url.startswith(b"/") and httptools.parse_url(self.url).path is None:
            self.url = b"/"  # An absolute target such as http://host has no path, which uvicorn does not expect.
        is_http_1_0 = self.parser.get_http_version() == "1.0"
        if is_http_1_0:
            self.expect_100_continue = False  # HTTP/1.0 has no interim responses.
        request_id = choose_request_id(self.headers)
        self.scope[REQUEST_ID] = request_id  # type: ignore[literal-required]
        self.scope[ON_ADMITTED] = self._admit  # type: ignore[literal-required]
        self.scope[RECEIVE_DISCONNECT] = self._receive_disconnect  # type: ignore[literal-required]
        super().on_headers_complete()
        # The application's task has been created, but starts only after these changes.
        self.cycle.default_headers = [*self.cycle.default_headers, (REQUEST_ID_HEADER, request_id.encode())]
        self.scope["path"] = route_path(self.scope["path"], self._connections.root_path)
        if has_anthropic_errors(self.scope["path"]):  # Anthropic's SDKs read the id from a header of their own.
            self.cycle.default_headers.append((b"request-id", request_id.encode()))
        if is_http_1_0:
            _send_without_chunks(self.cycle)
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
        # The parser ends a request that offers an upgrade at its head. `_decline_upgrade` has the real end follow.
        if self._ignores_input or self.parser.should_upgrade():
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
            path = "" if self._is_in_head else self.scope["path"]  # The path is known once the head is complete.
            body = msgspec.json.encode(ApiError(status, message).body_for(path))
            request_id = choose_request_id(self.headers or [])
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nx-request-id: {request_id}\r\n"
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

    def excuse_pause(self, now: float) -> None:
        """While an admitted request waits for memory, its body is not read, and that time is not its client's fault."""
        if self._is_admitted and self.flow.read_paused and self._request_began_at is not None:
            delay_s = max(0.0, now + self._max_silence_s - self.deadline_at)
            self._request_began_at += delay_s
            self.deadline_at += delay_s

    def close_if_client_left(self) -> None:
        """The event loop does not watch a socket whose reading is paused, so the kernel is asked."""
        if not self._is_admitted or not self.flow.read_paused or self.transport.is_closing():
            return
        connection = self.transport.get_extra_info("socket")
        if connection is None or connection.fileno() < 0:  # A TLS transport learns of its socket's end a little later.
            return
        poller = select.poll()
        poller.register(connection.fileno(), select.POLLRDHUP)
        if poller.poll(0):
            self.transport.abort()

    async def _receive_disconnect(self) -> Message:
        await self._is_lost.wait()
        return {"type": "http.disconnect"}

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


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks. A body of unknown length ends with the connection, which uvicorn closes in any case."""
    send = cycle.send

    async def send_as_it_is(message: Any) -> None:
        # Without chunks, uvicorn checks each part of the body against the length that is still to come.
        is_last = not message.get("more_body", False)
        cycle.expected_content_length = len(message.get("body", b"")) if is_last else sys.maxsize
        await send(message)

    cycle.chunked_encoding = False
    cycle.send = send_as_it_is  # type: ignore[method-assign]
