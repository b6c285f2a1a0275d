"""Loans that would harm the engine are refused before they reach it."""

import asyncio
import math
from types import SimpleNamespace

import grpc
import pytest

from pdserve.common.prompt import Prompt
from pdserve.common.registry.records import Fingerprint
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.prompt import write_prompt
from pdserve.engine import messages
from pdserve.engine.client import EngineClient
from pdserve.prefill_node.lender import Lender

FINGERPRINT = Fingerprint("weights", "config", "float32", 4)


@pytest.fixture
async def engine():
    engine = EngineClient()
    engine.ready = messages.Ready("sim", [], FINGERPRINT, 100, 12, 8, 64, b"card")
    yield engine
    await engine.close()


async def first_answer(engine, tokens=range(9), **changes):
    prompt = write_prompt(Prompt(list(tokens)))
    request = pb.LoanRequest(**{"fingerprint": FINGERPRINT.digest(), "prompt": prompt, "start": 4} | changes)
    to_lender, to_borrower = asyncio.Queue(), asyncio.Queue()
    to_lender.put_nowait(pb.BorrowerMessage(request=request))
    call = SimpleNamespace(read=to_lender.get, write=to_borrower.put)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(Lender(engine, None, None).lend(call))
        answer = await to_borrower.get()
        to_lender.put_nowait(grpc.aio.EOF)
    return answer


async def test_a_sound_request_is_granted(engine):
    assert (await first_answer(engine, itl_target_s=0.03)).grant.card == b"card"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fingerprint": b"another"}, "fingerprint differs"),
        ({"start": 3}, "edge of one of its blocks"),
        ({"start": 12}, "edge of one of its blocks"),
        ({"tokens": range(13)}, "do not fit"),
        ({"prompt": pb.Prompt(tokens=bytes(35)), "start": 0}, "0 tokens"),
        ({"tokens": [100] * 9}, "outside the vocabulary"),
        ({"due_in_s": math.nan}, "due_in_s is out of range"),
        *(({"itl_target_s": bad}, "itl_target_s is out of range") for bad in (-1, math.nan, math.inf, 1e308)),
    ],
)
async def test_any_other_is_refused_with_its_cause(engine, changes, words):
    assert words in (await first_answer(engine, **changes)).refusal
