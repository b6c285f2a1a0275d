"""A node's side of media: which spans it lets through to its engine, and how it fetches their pixels."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pdserve.common.media import MediaSpan, Pixels
from pdserve.common.prompt import Prompt
from pdserve.common.wire import node_pb2 as pb
from pdserve.engine import messages
from pdserve.engine.client import EngineClient
from pdserve.node import media
from pdserve.node.media import MediaFetcher

SPAN = MediaSpan(bytes(32), start=2, rows=2, columns=3, time=2, origin=2, next_position=5)
WANTED = messages.WantsMedia(7, [b"hash"])


def problem_with(*spans, max_item_tokens=16):
    engine = SimpleNamespace(ready=SimpleNamespace(max_item_tokens=max_item_tokens, max_model_len=100))
    return EngineClient.problem_with_media(engine, Prompt([1] * 20, media=spans), max_len=100)


@pytest.mark.parametrize(
    ("spans", "words"),
    [
        ([replace(SPAN, rows=0)], "0 tokens"),
        ([replace(SPAN, rows=6)], "18 tokens"),
        ([replace(SPAN, hash=b"short")], "malformed"),
        ([replace(SPAN, start=20)], "malformed"),
        ([SPAN, replace(SPAN, start=7)], "malformed"),
        ([replace(SPAN, time=100)], "positions"),
        ([replace(SPAN, origin=98)], "positions"),
        ([replace(SPAN, next_position=9)], "positions"),
    ],
)
def test_spans_that_would_crash_an_engine_are_refused(spans, words):
    assert words in problem_with(*spans)


def test_spans_may_touch_and_reach_the_last_position_but_need_an_encoder():
    assert problem_with(SPAN, replace(SPAN, start=8, time=99, origin=97, next_position=14)) is None
    assert "takes no images" in problem_with(SPAN, max_item_tokens=0)


@contextlib.asynccontextmanager
async def router_call(fetcher):
    """Yields the queue of the node's requests, and that of the router's pieces."""
    requests = asyncio.Queue()
    pieces = asyncio.Queue()

    async def incoming():
        yield pb.MediaPiece(source="router")
        while piece := await pieces.get():
            yield piece

    serving = asyncio.create_task(fetcher.serve(incoming(), SimpleNamespace(write=requests.put)))
    yield requests, pieces
    pieces.put_nowait(None)
    await serving


@pytest.fixture
def sent():
    return []


@pytest.fixture
def fetcher(sent):
    return MediaFetcher(SimpleNamespace(send=sent.append))


def piece(request, data, **fields):
    return pb.MediaPiece(number=request.number, frames=1, height=1, width=2, data=data, **fields)


async def test_an_item_is_asked_for_again_if_its_router_s_call_breaks_halfway(fetcher, sent):
    fetching = asyncio.create_task(fetcher.fetch("router", WANTED))
    async with router_call(fetcher) as (requests, pieces):
        pieces.put_nowait(piece(await requests.get(), b"xxx"))
    async with router_call(fetcher) as (requests, pieces):
        request = await requests.get()
        for data in (b"abc", b"def"):
            pieces.put_nowait(piece(request, data))
        await fetching
    assert sent == [messages.Media(7, b"hash", Pixels(1, 1, 2, b"abcdef"))]


@pytest.mark.parametrize(
    ("data", "refusal", "words"), [(b"", "it is gone", "it is gone"), (bytes(7), "", "wrong size")]
)
async def test_the_engine_is_told_why_it_cannot_have_an_item(fetcher, sent, data, refusal, words):
    async with router_call(fetcher) as (requests, pieces):
        fetching = asyncio.create_task(fetcher.fetch("router", WANTED))
        pieces.put_nowait(piece(await requests.get(), data, refusal=refusal))
        await fetching
    assert sent[0].pixels is None and words in sent[0].error


async def test_a_router_that_is_not_connected_is_not_waited_for_long(fetcher, sent, monkeypatch):
    monkeypatch.setattr(media, "SILENCE_S", 0)
    await fetcher.fetch("router", WANTED)
    assert "not connected" in sent[0].error
