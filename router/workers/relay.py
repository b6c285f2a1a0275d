"""Has the first process answer an HTTP request that a worker accepted, over one gRPC call for each request.

Each side reads the next part only when it has passed on the one before, so gRPC's flow control carries a slow client's
back-pressure to the application. A client that leaves reaches the application as ASGI's `http.disconnect`.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.common.wire.channels import Context
from pdserve.router.workers import worker_pb2 as pb
from pdserve.router.workers import worker_pb2_grpc

# The measured memory of one open call, in the worker and the first process together.
BYTES_PER_RELAY = 72 * 1024


class RelayApp:
    """The worker's side, which is an ASGI application."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = worker_pb2_grpc.HttpStub(channel)  # type: ignore[no-untyped-call]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._stub.Relay(_request_parts(scope, receive))
        try:
            async for part in call:
                if part.HasField("head"):
                    headers = _read_headers(part.head.headers)
                    await send({"type": "http.response.start", "status": part.head.status, "headers": headers})
                await send({"type": "http.response.body", "body": part.body.data, "more_body": part.body.has_more})
        finally:
            call.cancel()


class RelayService(worker_pb2_grpc.HttpServicer):
    """The first process's side. If the worker cancels the call or dies, the application is cancelled."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def Relay(self, requests: AsyncIterator[pb.RequestPart], context: Context) -> None:
        first: pb.RequestPart = await context.read()
        exchange = _Exchange(context)
        try:
            await self._app(_read_scope(first.head), exchange.receive, exchange.send)
            if exchange.has_responded:
                await exchange.discard_request()
        finally:
            exchange.close()


class _Exchange:
    """ASGI's `receive` and `send` for one relayed request."""

    def __init__(self, context: Context) -> None:
        self.has_responded = False
        self._context = context
        self._unsent_head: pb.ResponseHead | None = None
        self._pending_read: asyncio.Task[Any] | None = None

    async def receive(self) -> Message:
        # An application may cancel `receive` and call it again, but a gRPC read that is cancelled loses its message.
        if self._pending_read is None:
            self._pending_read = asyncio.create_task(self._context.read())
        part = await asyncio.shield(self._pending_read)
        if part is grpc.aio.EOF:
            return {"type": "http.disconnect"}
        self._pending_read = None
        return {"type": "http.request", "body": part.body.data, "more_body": part.body.has_more}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # The head goes with the first part of the body. Alone it can be a whole response, such as that to HEAD,
            # and the worker would take the client's next request for a pipelined one and close the connection.
            headers = _write_headers(message.get("headers", ()))
            self._unsent_head = pb.ResponseHead(status=message["status"], headers=headers)
        else:
            body = _write_body(message)
            part = pb.ResponsePart(head=self._unsent_head, body=body)
            self._unsent_head = None
            await self._context.write(part)
            self.has_responded = not body.has_more

    async def discard_request(self) -> None:
        """Waits for the worker to close its side. A call that ended during a write of the worker's would fail there."""
        while (await self.receive())["type"] != "http.disconnect":
            pass

    def close(self) -> None:
        if self._pending_read:
            self._pending_read.cancel()


async def _request_parts(scope: Scope, receive: Receive) -> AsyncIterator[pb.RequestPart]:
    """Ends when the client has left or has the whole response. ASGI reports both as a disconnect."""
    yield pb.RequestPart(head=_write_scope(scope))
    while (message := await receive())["type"] == "http.request":
        yield pb.RequestPart(body=_write_body(message))


def _write_scope(scope: Scope) -> pb.RequestHead:
    return pb.RequestHead(
        asgi=scope["asgi"],
        http_version=scope["http_version"],
        method=scope["method"],
        scheme=scope["scheme"],
        root_path=scope["root_path"],
        path=scope["path"],
        raw_path=scope["raw_path"],
        query_string=scope["query_string"],
        headers=_write_headers(scope["headers"]),
    )


def _read_scope(head: pb.RequestHead) -> Scope:
    return {
        "type": "http",
        "asgi": dict(head.asgi),
        "http_version": head.http_version,
        "method": head.method,
        "scheme": head.scheme,
        "root_path": head.root_path,
        "path": head.path,
        "raw_path": head.raw_path,
        "query_string": head.query_string,
        "headers": _read_headers(head.headers),
    }


def _write_body(message: Message) -> pb.Body:
    return pb.Body(data=bytes(message.get("body", b"")), has_more=message.get("more_body", False))


def _write_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[pb.Header]:
    return [pb.Header(name=name, value=value) for name, value in headers]


def _read_headers(headers: Iterable[pb.Header]) -> list[tuple[bytes, bytes]]:
    return [(header.name, header.value) for header in headers]
