"""Fetches the pixels that the engine asks for, from the router that holds them."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from pdserve.common.media import MAX_ITEM_BYTES, Pixels
from pdserve.common.runtime.tasks import first_of
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import SILENCE_S, Context
from pdserve.common.wire.conversation import WRITE_ERRORS
from pdserve.engine import messages
from pdserve.engine.client import EngineClient


class _NoPixelsError(Exception):
    pass


@dataclass
class _Answer:
    result: asyncio.Future[Pixels | None]  # It is None if the call ends first.
    pieces: list[bytes] = field(default_factory=list)
    size_bytes: int = 0


class _RouterCall:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._requests: asyncio.Queue[pb.MediaRequest] = asyncio.Queue()
        self._answers: dict[int, _Answer] = {}

    async def ask(self, item_hash: bytes) -> Pixels | None:
        """Waits as long as the router lives, since it may have to decode the file again behind many others."""
        number = next(self._numbers)
        answer = _Answer(asyncio.get_running_loop().create_future())
        self._answers[number] = answer
        self._requests.put_nowait(pb.MediaRequest(number=number, hash=item_hash))
        try:
            return await answer.result
        finally:
            del self._answers[number]

    async def write(self, context: Context) -> None:
        while True:
            request = await self._requests.get()
            try:
                if request.number in self._answers:
                    await context.write(request)
            except WRITE_ERRORS:
                return

    def take(self, piece: pb.MediaPiece) -> None:
        answer = self._answers.get(piece.number)
        if answer is None or answer.result.done():
            return
        expected_bytes = 3 * piece.frames * piece.height * piece.width
        answer.pieces.append(piece.data)
        answer.size_bytes += len(answer.pieces[-1])
        if piece.refusal:
            answer.result.set_exception(_NoPixelsError(piece.refusal))
        elif not 0 < answer.size_bytes <= expected_bytes <= MAX_ITEM_BYTES:
            answer.result.set_exception(_NoPixelsError("its router sent an item of a wrong size"))
        elif answer.size_bytes == expected_bytes:
            answer.result.set_result(Pixels(piece.frames, piece.height, piece.width, b"".join(answer.pieces)))

    def end(self) -> None:
        for answer in self._answers.values():
            if not answer.result.done():
                answer.result.set_result(None)


class MediaFetcher:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._calls: dict[str, _RouterCall] = {}  # By the router's `media_source`.
        self._has_new_call = asyncio.Event()

    async def serve(self, pieces: AsyncIterator[pb.MediaPiece], context: Context) -> None:
        """Serves one router's `Media` call."""
        call = _RouterCall()

        async def read() -> None:
            async for piece in pieces:
                if piece.source:
                    self._calls[piece.source] = call
                    self._has_new_call.set()
                else:
                    call.take(piece)

        try:
            await first_of(read(), call.write(context))
        finally:
            self._calls = {source: other for source, other in self._calls.items() if other is not call}
            call.end()

    async def fetch(self, source: str, wanted: messages.WantsMedia) -> None:
        """Gives the engine each item, or the reason why it cannot have it."""

        async def fetch_one(item_hash: bytes) -> None:
            try:
                self._engine.send(messages.Media(wanted.id, item_hash, await self._pixels(source, item_hash)))
            except _NoPixelsError as error:
                self._engine.send(messages.Media(wanted.id, item_hash, error=str(error)))

        await asyncio.gather(*map(fetch_one, wanted.hashes))

    async def _pixels(self, source: str, item_hash: bytes) -> Pixels:
        pixels = None
        while pixels is None:
            # A router that is connecting, or connecting again, has its call open in a moment.
            try:
                async with asyncio.timeout(SILENCE_S):
                    while source not in self._calls:
                        self._has_new_call.clear()
                        await self._has_new_call.wait()
            except TimeoutError:
                raise _NoPixelsError("its router is not connected to this node") from None
            pixels = await self._calls[source].ask(item_hash)
        return pixels
