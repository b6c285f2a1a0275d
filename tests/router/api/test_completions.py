"""/v1/completions, and what it shares with chat: sampling, stops and usage."""

import asyncio
import io
import threading

import pytest

from pdserve.common.sampling import NO_RULES, Rules, Sampling
from pdserve.router.text.model import ServedModel
from tests.router.api.scripted import MAX_MODEL_LEN, events_of, soon
from tests.router.text.tiny_tokenizers import BOS, EOS, MARK, VOCAB_SIZE, load_tiny_model

# The client marks the completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(client, prompt="Hi", stream=False, **fields):
    return client.completions.create(model="acme/tiny", prompt=prompt, stream=stream, extra_body=fields)


async def test_a_completion_has_text_reason_and_usage(client, cluster):
    response = await complete(client)
    assert (response.object, response.model) == ("text_completion", "acme/tiny")
    assert [(choice.text, choice.finish_reason) for choice in response.choices] == [("Hello", "stop")]
    counts = {"prompt_tokens": 3, "completion_tokens": 6, "total_tokens": 9}
    assert response.usage.to_dict() == {**counts, "prompt_tokens_details": {"cached_tokens": 0}}
    assert "token_ids" not in response.choices[0].to_dict()
    assert (cluster.last_request.max_tokens, cluster.last_request.sampling.temperature) == (16, 1.0)


@pytest.mark.parametrize(
    ("prompt", "ids"),
    [
        ("a", [[BOS, 97]]),
        (["a", "b"], [[BOS, 97], [BOS, 98]]),
        ([1, 2], [[1, 2]]),
        ([[1, 2], [0], [VOCAB_SIZE - 1]], [[1, 2], [0], [VOCAB_SIZE - 1]]),
    ],
)
async def test_all_four_forms_of_prompt_work(client, cluster, prompt, ids):
    response = await complete(client, prompt, return_token_ids=True)
    assert [generation.request.prompt for generation in cluster.generations] == ids
    assert [(choice.index, choice.prompt_token_ids) for choice in response.choices] == list(enumerate(ids))
    assert all(choice.token_ids == [*b"Hello", EOS] for choice in response.choices)
    assert response.usage.prompt_tokens == sum(map(len, ids))


async def test_a_stream_has_a_chunk_for_each_read_and_no_split_character(client, cluster):
    cluster.scripts = [[b"a\xe4", b"\xb8", b"\xadb", [EOS]]]
    choices = [chunk.choices[0].to_dict() async for chunk in await complete(client, stream=True, return_token_ids=True)]
    assert [choice["text"] for choice in choices] == ["a", "", "中b", ""]
    assert [choice["token_ids"] for choice in choices] == [[97, 0xE4], [0xB8], [0xAD, 98], [EOS]]
    assert [choice.get("prompt_token_ids") for choice in choices] == [[BOS, *b"Hi"], None, None, None]
    assert [choice["finish_reason"] for choice in choices] == [None, None, None, "stop"]


async def test_each_streamed_prompt_finishes_once_and_none_waits_for_another(client, cluster):
    cluster.scripts = [[], [b"B", [EOS]]]
    seen = []
    async for chunk in await complete(client, ["a", "b"], stream=True):
        seen += [(choice.index, choice.text, choice.finish_reason) for choice in chunk.choices]
        if seen[-1] == (1, "", "stop"):
            cluster.generations[0].steps.put_nowait([*b"A", EOS])
    assert seen == [(1, "B", None), (1, "", "stop"), (0, "A", "stop")]


async def test_usage_is_null_on_each_chunk_and_then_comes_alone(http):
    body = {"prompt": "Hi", "stream": True, "stream_options": {"include_usage": True}}
    response = await http.post("/v1/completions", json=body)
    *chunks, last = events_of(await response.text())
    assert response.content_type == "text/event-stream"
    assert [chunk["usage"] for chunk in chunks] == [None] * 3
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 9)
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1


async def test_usage_can_run_along_with_the_stream(client):
    chunks = await complete(client, stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens async for chunk in chunks] == [3, 5, 6, 6]


@pytest.mark.parametrize("stop", ["END", ["never", "END"]])
async def test_a_stop_string_across_reads_is_never_shown_and_ends_the_count(client, cluster, stop):
    cluster.scripts = [[b"ab E", b"N", b"D and more"]]
    chunks = [chunk.choices[0] async for chunk in await complete(client, stream=True, stop=stop)]
    assert [(choice.text, choice.finish_reason) for choice in chunks] == [("ab ", None), ("", None), ("", "stop")]
    response = await complete(client, stop=stop, return_token_ids=True)
    assert (response.choices[0].text, response.choices[0].token_ids) == ("ab ", list(b"ab END"))
    assert response.usage.completion_tokens == 6


async def test_held_text_is_flushed_at_the_end(client):
    chunks = [chunk.choices[0] async for chunk in await complete(client, stream=True, stop="lo!", max_tokens=5)]
    assert [(choice.text, choice.finish_reason) for choice in chunks] == [("He", None), ("llo", "length")]


async def test_eos_as_the_first_token_gives_empty_text(client, cluster):
    cluster.scripts = [[[EOS]]]
    response = await complete(client)
    assert (response.choices[0].text, response.usage.completion_tokens) == ("", 1)


async def test_ignore_eos_keeps_the_clients_own_stop_tokens(client, cluster):
    cluster.scripts = [[[97, EOS, MARK, 98, 99, 100]]]
    response = await complete(client, ignore_eos=True, stop_token_ids=[99], skip_special_tokens=False)
    assert (response.choices[0].text, response.choices[0].finish_reason) == ("a<mark>b", "stop")


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"temperature": 0.7, "top_k": 5, "top_p": 0.9}, Sampling(0.7, 5, 0.9, 7)),
        ({"min_p": 0.1}, Sampling(1.0, seed=7, min_p=0.1)),
        ({"temperature": 0.0001}, Sampling(0.0001, seed=7)),
        ({"temperature": 1e-300}, Sampling(0.0, seed=7)),
        ({"top_p": 0}, Sampling(0.0, seed=7)),
        ({"top_k": -1}, Sampling(1.0, seed=7)),
        ({"top_k": 10**6}, Sampling(1.0, seed=7)),
        ({"seed": -1}, Sampling(1.0, seed=2**64 - 1)),
        ({"seed": 0, "temperature": None}, Sampling(1.0, seed=0)),
    ],
)
async def test_sampling_reaches_the_cluster_in_its_own_ranges(client, cluster, fields, sampling):
    await complete(client, **{"seed": 7, **fields})
    assert cluster.last_request.sampling == sampling


async def test_prompts_share_a_given_seed_and_otherwise_get_their_own(client, cluster):
    await complete(client, ["a", "a"], seed=3)
    await complete(client, ["a", "a"])
    seeds = [generation.request.sampling.seed for generation in cluster.generations]
    assert seeds[:2] == [3, 3]
    assert seeds[2] != seeds[3]


async def test_the_default_token_limit_shrinks_to_fit_the_context(client):
    response = await complete(client, [1] * (MAX_MODEL_LEN - 1))
    assert (response.choices[0].text, response.choices[0].finish_reason) == ("H", "length")


async def test_a_large_prompt_is_tokenized_off_the_event_loop(client, cluster, monkeypatch):
    threads, encode = [], ServedModel.encode

    def recording(*args, **options):
        threads.append(threading.current_thread())
        return encode(*args, **options)

    monkeypatch.setattr(ServedModel, "encode", recording)
    cluster.context_tokens = 10_000
    assert (await complete(client, "a" * 5000)).usage.prompt_tokens == 5001
    assert threads[0] is not threading.current_thread()


async def test_huge_prompts_keep_no_ordinary_one_waiting(http, cluster, monkeypatch):
    encode, release, busy, loop = ServedModel.encode, threading.Event(), asyncio.Event(), asyncio.get_running_loop()

    def slow_if_huge(model, texts, **options):
        if len(texts[0]) < 2**20:
            return encode(model, texts, **options)
        loop.call_soon_threadsafe(busy.set)
        release.wait(30)
        return [[1] * 2**20]

    monkeypatch.setattr(ServedModel, "encode", slow_if_huge)
    cluster.context_tokens = 10_000
    body = b'{"prompt": "%b"}' % (b"a" * 2**20)
    huge = [asyncio.ensure_future(http.post("/v1/completions", data=io.BytesIO(body))) for _ in range(8)]
    await soon(busy)
    for _ in range(5):
        assert (await asyncio.wait_for(http.post("/v1/completions", json={"prompt": "a" * 5000}), 10)).status == 200
    release.set()
    assert [response.status for response in await asyncio.gather(*huge)] == [400] * 8


async def test_rules_reach_the_cluster_and_a_plain_request_has_none(client, cluster):
    await complete(client, logit_bias={"5": 0}, presence_penalty=0, bad_words=[" "])
    assert cluster.last_request.rules is NO_RULES
    penalties = {"repetition_penalty": 1.2, "presence_penalty": -1, "frequency_penalty": 0.5, "min_tokens": 2}
    banned = {"bad_words": ["no", " no"], "bad_words_token_ids": [7]}
    await complete(client, logit_bias={"5": -100}, cache_salt="sél", **banned, **penalties)
    words = ((7,), tuple(b"no"), tuple(b" no"))
    assert cluster.last_request.rules == Rules(logit_bias=((5, -100),), bad_words=words, **penalties)
    assert cluster.last_request.cache_salt.endswith("sél")


async def test_the_models_defaults_fill_in_what_a_request_leaves_out(client, cluster, served, tmp_path):
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": None, "repetition_penalty": 1.1}
    served.model = load_tiny_model(tmp_path, files={"generation_config.json": {**config, "max_new_tokens": 40}})
    await client.chat.completions.create(model="default", messages=[{"role": "user", "content": "a"}], seed=7)
    request = cluster.last_request
    assert (request.sampling, request.rules, request.max_tokens) == (Sampling(0.6, 20, 0.9, 7), Rules((), 1.1), 40)
    await complete(client, seed=7, top_k=0, top_p=1, repetition_penalty=1)
    assert (cluster.last_request.sampling, cluster.last_request.rules) == (Sampling(0.6, seed=7), NO_RULES)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "ll", "include_stop_str_in_output": True}, "Hell"),
        ({"stop_token_ids": [ord("o")], "include_stop_str_in_output": True}, "Hello"),
        ({"stop": "l", "min_tokens": 3}, "Hel"),
    ],
)
async def test_a_stop_can_be_shown_or_put_off(client, fields, text):
    (choice,) = (await complete(client, **fields)).choices
    assert (choice.text, choice.finish_reason) == (text, "stop")


async def test_streamed_choices_finish_once_each_and_their_prompt_counts_once(client, cluster):
    cluster.cached_tokens = 1
    stream = await complete(client, ["a", "bc"], stream=True, n=2, stream_options={"include_usage": True})
    *chunks, last = [chunk async for chunk in stream]
    assert sorted(chunk.choices[0].index for chunk in chunks if chunk.choices[0].finish_reason) == [0, 1, 2, 3]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (5, 24)
    assert last.usage.prompt_tokens_details.cached_tokens == 2
