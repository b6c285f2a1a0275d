"""One side of a two-way gRPC call in which each side shows that it is alive, and gives up on a silent other."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from pdcluster.wire.channels import HEARTBEAT_S, SILENCE_S, describe


class PeerLostError(Exception):
    pass


class Conversation:
    def __init__(self) -> None:
        # The peer's messages, and whatever else the owner wants to wait for in the same place.
        self.inbox: asyncio.Queue[Any] = asyncio.Queue()
        self.outbox: asyncio.Queue[Any] = asyncio.Queue()

    async def next(self) -> Any:
        message = await self.inbox.get()
        if isinstance(message, PeerLostError):
            raise message
        return message


@contextlib.asynccontextmanager
async def converse(stream: Any, blank: object, is_alive: Callable[[], bool]) -> AsyncIterator[Conversation]:
    """`stream` is a call or a servicer's context. `blank` is the message that only shows life, while `is_alive`."""
    talk = Conversation()

    async def write() -> None:
        # The reader reports why a call ended.
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                try:
                    async with asyncio.timeout(HEARTBEAT_S):
                        message = await talk.outbox.get()
                except TimeoutError:
                    if not is_alive():
                        continue
                    message = blank
                await stream.write(message)

    async def read() -> None:
        reason = "it hung up"
        try:
            while True:
                async with asyncio.timeout(SILENCE_S):
                    message = await stream.read()
                if message is grpc.aio.EOF:
                    break
                if message.WhichOneof("message"):
                    talk.inbox.put_nowait(message)
        except (grpc.RpcError, grpc.aio.BaseError, TimeoutError) as error:
            reason = describe(error)
        finally:
            talk.inbox.put_nowait(PeerLostError(reason))

    tasks = [asyncio.create_task(write()), asyncio.create_task(read())]
    try:
        yield talk
    finally:
        for task in tasks:
            task.cancel()
