"""Answers that are laid out a piece at a time are the same as those laid out at once."""

import asyncio
import json
import threading

import pytest

from pdserve.router.api.answering import sequences
from pdserve.router.api.protocols.openai import reply
from pdserve.router.api.sending import lazy_json as pieces
from pdserve.router.api.sending import time_slices as turns
from pdserve.router.streams.generation import GenerationError
from pdserve.router.text.threads import FairThreads, current_tenant
from tests.router.api.scripted import events_of

CHAT = {"messages": [{"role": "user", "content": "a" * 100}], "logprobs": True, "top_logprobs": 3}
COMPLETION = {"prompt": ["a" * 100, "b" * 7], "logprobs": 3, "echo": True}


@pytest.fixture
def small_pieces(monkeypatch):
    def shrink():
        monkeypatch.setattr(pieces, "_BATCH_ITEMS", 7)
        monkeypatch.setattr(pieces, "_BLOCK_BYTES", 100)
        monkeypatch.setattr(reply, "_MAX_SIZED_BYTES", 1000)

    return shrink


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("route", "body"), [("chat/completions", CHAT), ("completions", COMPLETION)])
async def test_the_size_of_the_pieces_does_not_show(http, cluster, small_pieces, route, body, stream):
    cluster.scripts = [[b"x" * 30, b"y" * 20]]
    body = {**body, "n": 2, "max_tokens": 50, "prompt_logprobs": 2, "stream": stream}

    async def ask():
        response = await http.post(f"/v1/{route}", json=body)
        text = await response.text()
        events = events_of(text) if stream else [json.loads(text)]
        return response, sorted(json.dumps({**event, "id": "", "created": 0}) for event in events)

    _, at_once = await ask()
    small_pieces()
    response, in_pieces = await ask()
    assert in_pieces == at_once and response.content_length is None


async def test_a_failure_does_not_cut_another_choices_event_in_two(http, cluster, small_pieces):
    small_pieces()
    cluster.scripts = [[b"x" * 30], [GenerationError("lost")]]
    response = await http.post("/v1/completions", json={**COMPLETION, "max_tokens": 50, "stream": True})
    first, last = events_of(await response.text())
    assert first["choices"][0]["text"].endswith("x" * 30) and last["error"]["message"] == "lost"


async def test_the_answers_of_one_request_are_limited_together(http, cluster, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_ANSWER_TOKENS", 1000)
    response = await http.post("/v1/completions", json={"prompt": "a", "n": 10, "max_tokens": 101})
    assert response.status == 400 and "more than 1000" in (await response.json())["error"]["message"]
    response = await http.post("/v1/chat/completions", json={"messages": CHAT["messages"], "n": 10})
    assert response.status == 200 and cluster.last_request.max_tokens == 100


async def test_the_loop_turns_between_the_choices_of_a_stream_that_has_fallen_behind(http, cluster, monkeypatch):
    monkeypatch.setattr(turns, "_SLICE_S", 0)
    cluster.scripts = [[b"x" * 128]]
    body = {"prompt": "a", "n": 40, "max_tokens": 128, "logprobs": 20, "stream": True}

    async def ask():
        await (await http.post("/v1/completions", json=body)).read()

    asking = asyncio.create_task(ask())
    closed_by_turn = [0]
    while closed_by_turn[-1] < 40 and not asking.done():
        await asyncio.sleep(0)
        closed_by_turn.append(sum(generation.closed.is_set() for generation in cluster.generations))
    await asking
    assert len(set(closed_by_turn)) > 10


async def test_one_tenants_jobs_leave_a_thread_for_anothers_even_after_their_clients_have_left():
    threads, release = FairThreads("test", threads=2, per_tenant=1), threading.Event()

    async def run_as(tenant, work):
        current_tenant.set(tenant)
        return await threads.run(work)

    flood = [asyncio.create_task(run_as(1, release.wait)) for _ in range(5)]
    await asyncio.sleep(0)
    flood[0].cancel()
    try:
        assert await asyncio.wait_for(run_as(2, lambda: "served"), 20) == "served"
    finally:
        release.set()
    await asyncio.gather(*flood[1:])
