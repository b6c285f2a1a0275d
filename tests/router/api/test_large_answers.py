"""Large answers are encoded in batches and blocks, which must not show, and they let other requests run meanwhile."""

import asyncio
import json
import threading

import msgspec
import pytest

from pdserve.router.api.limits import MAX_ANSWER_TOKENS
from pdserve.router.api.sending.lazy_json import batched_array, encode_in_blocks, lazy_array
from pdserve.router.api.sending.pacing import Pacing
from pdserve.router.streams.generation import GenerationError
from pdserve.router.text.threads import FairThreadPool, current_tenant
from tests.router.api.scripted import events_of

# Both are longer than a batch of logprobs, and no multiple of it. A scripted token's logprob is minus its id.
PROMPT = [32 + index % 90 for index in range(300)]
ANSWER = [40 + index % 70 for index in range(200)]
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("count", [0, 1, 128, 129, 20_000])
async def test_lazy_arrays_are_encoded_as_lists_are(count):
    rows = [{"text": f"\0 {index}"} for index in range(count)]
    nested = lazy_array({"rows": batched_array(count, rows.__getitem__)} for _ in range(2))
    blocks = [block async for block in encode_in_blocks({"a": nested, "b": lazy_array([])}, b"<", b">")]
    assert b"".join(blocks) == b"<%b>" % msgspec.json.encode({"a": [{"rows": rows}] * 2, "b": []})
    assert max(map(len, blocks)) < 2**17


async def choices_of(response, stream):
    text = await response.text()
    assert len(text) > 2**20 and response.content_length is None
    replies = events_of(text) if stream else [json.loads(text)]
    return [choice for reply in replies for choice in reply["choices"]]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_large_completion_has_every_tokens_logprobs_in_order(http, cluster, stream):
    cluster.scripts = [[ANSWER]]
    body = {"prompt": PROMPT, "n": 3, "max_tokens": 200, "echo": True, "logprobs": 3, "prompt_logprobs": 20}
    choices = await choices_of(await http.post("/v1/completions", json={**body, "stream": stream}), stream)
    assert sorted(choice["index"] for choice in choices) == [0, 1, 2]
    tokens = PROMPT + ANSWER
    for choice in choices:
        logprobs = choice["logprobs"]
        assert logprobs["tokens"] == list(choice["text"]) == list(map(chr, tokens))
        assert logprobs["token_logprobs"] == [None, *(-token for token in tokens[1:])]
        assert logprobs["text_offset"] == list(range(len(tokens)))
        assert [set(top) for top in logprobs["top_logprobs"][1:]] == [{*"ABC", chr(token)} for token in tokens[1:]]
        first, *ranked = choice["prompt_logprobs"]
        assert first is None and [int(next(iter(entry))) for entry in ranked] == PROMPT[1:]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_large_chat_completion_has_every_tokens_logprobs_in_order(http, cluster, stream):
    cluster.scripts = [[ANSWER]]
    body = {"messages": HI, "n": 7, "max_tokens": 200, "logprobs": True, "top_logprobs": 20, "stream": stream}
    choices = await choices_of(await http.post("/v1/chat/completions", json=body), stream)
    assert sorted(choice["index"] for choice in choices) == list(range(7))
    for choice in choices:
        content = choice["logprobs"]["content"]
        shown = [(entry["token"], entry["logprob"], len(entry["top_logprobs"])) for entry in content]
        assert shown == [(chr(token), -token, 20) for token in ANSWER]


async def test_a_failure_does_not_cut_another_choices_event_in_two(http, cluster):
    cluster.scripts = [[b"x" * 30], [GenerationError("lost")]]
    body = {"prompt": [PROMPT, [1]], "max_tokens": 50, "prompt_logprobs": 20, "stream": True}
    text = await (await http.post("/v1/completions", json=body)).text()
    assert len(text) > 2**17  # The first event takes several blocks.
    first, last = events_of(text)
    assert first["choices"][0]["text"] == "x" * 30 and last["error"]["message"] == "lost"


async def test_the_answers_of_one_request_are_limited_together(http, cluster):
    cluster.context_tokens = 2**21
    max_tokens = MAX_ANSWER_TOKENS // 10
    response = await http.post("/v1/completions", json={"prompt": "a", "n": 10, "max_tokens": max_tokens + 1})
    assert response.status == 400 and f"more than {MAX_ANSWER_TOKENS}" in (await response.json())["error"]["message"]
    response = await http.post("/v1/chat/completions", json={"messages": HI, "n": 10})
    assert response.status == 200 and cluster.last_request.max_tokens == max_tokens


@pytest.mark.parametrize("pacing", [Pacing(time_slice_s=0)])
async def test_the_loop_turns_between_the_choices_of_a_stream_that_has_fallen_behind(http, cluster):
    cluster.scripts = [[b"x" * 8]]
    body = {"prompt": "a", "n": 40, "max_tokens": 8, "logprobs": 2, "stream": True}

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
    threads, release = FairThreadPool("test", threads=2, per_tenant=1), threading.Event()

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
