"""Ties the work for a request to its connection: when the client leaves, the work is cancelled."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

# The listener adds these keys to the ASGI scope.
DIRECT_SEND = "pdserve.send"  # The server's own `send`, which no middleware has wrapped.
ON_ADMITTED = "pdserve.admitted"  # A callback that tells the server that the request has been admitted.
RECEIVE_DISCONNECT = "pdserve.disconnect"  # A `receive` that leaves the body alone, and gives only the disconnect.
REQUEST_ID = "pdserve.request_id"  # The value of the response's X-Request-Id header.

MAX_SEND_BYTES = 2**16

_BYTES_PER_HEADER = 128


def count_head_bytes(scope: Mapping[str, Any]) -> int:
    """Estimates the memory of the parsed request line and headers. The path is held both as bytes and as text."""
    headers = sum(len(name) + len(value) + _BYTES_PER_HEADER for name, value in scope["headers"])
    return headers + 3 * len(scope.get("raw_path", b"")) + 2 * len(scope.get("query_string", b""))


async def send_in_slices(send: Send, message: Message) -> None:
    """Sends a large body in slices. The server would accept it whole, and buffer it uncounted for a slow client."""
    body: bytes = message["body"]
    for start in range(0, len(body), MAX_SEND_BYTES):
        more_body = message.get("more_body", False) or start + MAX_SEND_BYTES < len(body)
        await send({**message, "body": body[start : start + MAX_SEND_BYTES], "more_body": more_body})


class ConnectedResponse(Response):
    """A raw ASGI response that runs `respond`, to be returned once the request's body has been read.

    An exception that `respond` raises before it sends headers reaches the app's handlers.
    """

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Each middleware wraps `send` to learn when the headers go out. A stream's chunks can bypass the wrappers.
        direct_send: Send = scope.get(DIRECT_SEND, send)

        def send_fast(message: Message) -> Awaitable[None]:
            return direct_send(message) if "more_body" in message else send(message)

        with suppress(ClientDisconnect):
            async with while_connected(receive):
                await self._respond(send_fast)


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancels its block and raises `ClientDisconnect` if the client leaves. It drops any body that `receive` gives."""
    async with task_group() as group:
        watcher = group.create_task(_raise_on_disconnect(receive))
        yield
        watcher.cancel()


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first failure unwrapped, since a response can report only one."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def _raise_on_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect
