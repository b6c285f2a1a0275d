"""How a router answers a node's requests for pixels."""

import asyncio

import pytest

from pdserve.common.media import Pixels
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.media.medium import DecoderError
from pdserve.router.nodes import media_call
from pdserve.router.nodes.media_call import MEDIA_SOURCE, PIECE_BYTES, MediaCall
from tests.router.rig import settle

PIXELS = Pixels(frames=1, height=1024, width=400, data=bytes(range(256)) * 4800)


class Call:
    """A node that reads pieces only while `reads` is set."""

    def __init__(self):
        self.requests = asyncio.Queue()
        self.pieces = []
        self.is_broken = False
        self.reads = asyncio.Event()
        self.reads.set()

    def ask(self, *hashes):
        for number, item_hash in enumerate(hashes):
            self.requests.put_nowait(pb.MediaRequest(number=number, hash=item_hash))

    def data_of(self, number):
        return b"".join(piece.data for piece in self.pieces if piece.number == number)

    async def write(self, piece):
        await self.reads.wait()
        if self.is_broken:
            raise ConnectionError("it was killed")
        self.pieces.append(piece)

    async def __aiter__(self):
        while True:
            request = await self.requests.get()
            if self.is_broken:
                raise ConnectionError("it was killed")
            yield request


@pytest.fixture
def looked_up(monkeypatch):
    hashes = []

    async def pixels(item_hash):
        hashes.append(item_hash)
        if item_hash == b"broken":
            raise DecoderError("it crashed")
        return None if item_hash == b"gone" else PIXELS

    monkeypatch.setattr(media_call.media_store, "pixels", pixels)
    return hashes


@pytest.fixture
async def open_call():
    tasks = []

    async def open_call():
        call = Call()
        tasks.append(asyncio.create_task(MediaCall(call).run()))
        call.task = tasks[-1]
        await settle()
        return call

    yield open_call
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_an_item_comes_in_pieces_or_is_refused_with_a_reason(looked_up, open_call):
    call = await open_call()
    call.ask(b"held", b"gone", b"broken")
    await settle()
    assert call.pieces[0] == pb.MediaPiece(source=MEDIA_SOURCE)
    assert call.data_of(0) == PIXELS.data and max(len(piece.data) for piece in call.pieces) == PIECE_BYTES
    refusals = {piece.number: piece.refusal for piece in call.pieces if piece.refusal}
    assert "no request" in refusals[1] and "it crashed" in refusals[2]


async def test_a_node_that_does_not_read_holds_few_items_and_delays_no_other(looked_up, open_call):
    for _ in range(2):  # The second time shows that the first has given its slots back.
        looked_up.clear()
        slow, quick = await open_call(), await open_call()
        slow.reads.clear()
        slow.ask(*[b"slow"] * 20)
        await settle()
        quick.ask(b"quick", b"quick")
        await settle()
        assert looked_up.count(b"slow") == 5
        assert quick.data_of(0) == quick.data_of(1) == PIXELS.data
        slow.task.cancel()
        await settle()


@pytest.mark.parametrize("turns_until_cancelled", [0, 1, 2, 3, None])
async def test_a_call_that_breaks_ends_quietly_even_as_its_link_is_cancelled(
    looked_up, open_call, caplog, turns_until_cancelled
):
    call = await open_call()
    call.reads.clear()
    call.ask(b"held", b"held")
    await settle()
    call.is_broken = True
    call.reads.set()
    call.ask(b"held")
    if turns_until_cancelled is not None:
        for _ in range(turns_until_cancelled):
            await asyncio.sleep(0)
        call.task.cancel()
    await settle()
    assert call.task.cancelled() or call.task.result() is None
    assert not caplog.records
