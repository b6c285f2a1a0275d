"""/v1/completions, and what it shares with chat: sampling, stops and usage."""

import threading

import pytest

from pdcluster.sampling import Sampling
from router.text.model import ServedModel
from tests.router.api.scripted import MAX_MODEL_LEN, events_of
from tests.router.text.tiny_tokenizers import BOS, EOS, MARK, VOCAB_SIZE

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
