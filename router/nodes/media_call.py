"""Sends a node the pixels that it asks for, on a call that has a connection of its own."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable

from pdserve.common.media import Pixels
from pdserve.common.runtime.tasks import first_of
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Credentials, NodeCall, describe
from pdserve.common.wire.conversation import WRITE_ERRORS
from pdserve.router.media.medium import DecoderError, MediaError
from pdserve.router.media.store import media_store
from pdserve.router.nodes.view import NodeView

log = logging.getLogger(__name__)

# Prompts name this process by it, since each worker has a store of its own.
MEDIA_SOURCE = secrets.token_hex(16)

PIECE_BYTES = 2**19
_WRITE_TIMEOUT_S = 30.0
# An item is in memory while it is sent. Each call may always send one, so a slow node holds up no other. All calls
# share these slots for further items, and never wait for one.
_SHARED_SLOTS = asyncio.Semaphore(4)


async def serve_media(view: NodeView, credentials: Credentials, *, reconnect_delay_s: float) -> None:
    """Keeps a call open until it is cancelled. Whether the node is lost is for the link's other calls to say."""
    member = view.member
    while True:
        # On the link's own connection, orders would wait behind megabytes of pixels.
        channel = credentials.connect(member.id, member.address, member)
        try:
            await MediaCall(channel.call("Media")).run()
        finally:
            await channel.close()
        await asyncio.sleep(reconnect_delay_s)


class MediaCall:
    def __init__(self, call: NodeCall) -> None:
        self._call = call
        self._own_slot = asyncio.Semaphore(1)
        self._writing = asyncio.Lock()
        self._requests: asyncio.Queue[pb.MediaRequest] = asyncio.Queue()

    async def run(self) -> None:
        """Returns when the call ends or breaks."""
        await first_of(_until_broken(self._receive), _until_broken(self._answer_in_turn))

    async def _receive(self) -> None:
        async for request in self._call:
            self._requests.put_nowait(request)

    async def _answer_in_turn(self) -> None:
        await self._write(pb.MediaPiece(source=MEDIA_SOURCE))
        async with asyncio.TaskGroup() as answers:
            while True:
                request = await self._requests.get()
                takes_shared_slot = self._own_slot.locked() and not _SHARED_SLOTS.locked()
                slot = _SHARED_SLOTS if takes_shared_slot else self._own_slot
                await slot.acquire()
                answer = answers.create_task(self._answer(request))
                # A task that is cancelled before it starts runs none of its code.
                answer.add_done_callback(lambda _, slot=slot: slot.release())  # type: ignore[misc]

    async def _answer(self, request: pb.MediaRequest) -> None:
        pixels = await _pixels_or_refusal(request.hash)
        if isinstance(pixels, str):
            await self._write(pb.MediaPiece(number=request.number, refusal=pixels))
            return
        for start in range(0, len(pixels.data), PIECE_BYTES):
            piece = pb.MediaPiece(
                number=request.number,
                frames=pixels.frames,
                height=pixels.height,
                width=pixels.width,
                data=pixels.data[start : start + PIECE_BYTES],
            )
            await self._write(piece)

    async def _write(self, piece: pb.MediaPiece) -> None:
        async with self._writing, asyncio.timeout(_WRITE_TIMEOUT_S):
            await self._call.write(piece)


async def _until_broken(job: Callable[[], Awaitable[None]]) -> None:
    """A call breaks just as its link is cancelled, and `first_of` would log a job's error at that moment as a fault."""
    try:
        await job()
    except* WRITE_ERRORS as error:
        log.debug("a media call ended: %s", describe(error))


async def _pixels_or_refusal(item_hash: bytes) -> Pixels | str:
    try:
        return await media_store.pixels(item_hash) or "no request of this router has the item any longer"
    except (MediaError, DecoderError) as error:
        return f"the router could not decode the item: {error}"
    except Exception:  # It would otherwise end the link, and with it the router.
        log.exception("a media item could not be made")
        return "internal error; the router's log has the cause"
