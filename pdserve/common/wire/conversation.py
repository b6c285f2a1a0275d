"""One side of a two-way gRPC call with heartbeats: each side sends them, and gives up on a peer that is silent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from pdserve.common.wire.channels import HEARTBEAT_S, SILENCE_S, NodeCall, describe

_CALL_ERRORS = (grpc.RpcError, grpc.aio.BaseError, ConnectionError, TimeoutError)
# A write raises one of these if the other side has left, which is an ordinary way for a call to end.
WRITE_ERRORS = (*_CALL_ERRORS, asyncio.InvalidStateError)


class PeerLostError(Exception):
    """The peer hung up or fell silent, or the call failed. The message says which."""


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
    """Reads and writes `stream`, which is a call or a servicer's context, through a `Conversation`'s queues.

    `blank` is the heartbeat: an empty message, which is sent when there is nothing else to send and `is_alive` holds.

    A call may be opened ahead of need, so for the servicer the conversation begins with the caller's first message.
    """
    conversation = Conversation()
    begun = asyncio.Event()
    if isinstance(stream, NodeCall):
        begun.set()

    async def write() -> None:
        # The reader reports why a call ended.
        with contextlib.suppress(*WRITE_ERRORS):
            await begun.wait()
            while True:
                try:
                    async with asyncio.timeout(HEARTBEAT_S):
                        message = await conversation.outbox.get()
                except TimeoutError:
                    if not is_alive():
                        continue
                    message = blank
                await stream.write(message)

    async def read() -> None:
        reason = "it hung up"
        try:
            while True:
                async with asyncio.timeout(SILENCE_S if begun.is_set() else None):
                    message = await stream.read()
                begun.set()
                if message is grpc.aio.EOF:
                    break
                if message.WhichOneof("message"):  # A heartbeat has no content.
                    conversation.inbox.put_nowait(message)
        except _CALL_ERRORS as error:
            reason = describe(error)
        finally:
            conversation.inbox.put_nowait(PeerLostError(reason))

    tasks = [asyncio.create_task(write()), asyncio.create_task(read())]
    try:
        yield conversation
    finally:
        for task in tasks:
            task.cancel()
