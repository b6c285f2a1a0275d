"""Scores in each layout. A scripted token scores minus its id, and the likeliest are always "A" and "B"."""

import asyncio

from tests.router.api.scripted import MAX_MODEL_LEN, soon
from tests.router.text.tiny_tokenizers import BOS, EOS, MARK, load_tiny_model, sentencepiece_tokenizer

HI = [{"role": "user", "content": "Hi"}]


async def choices(http, **body):
    return (await (await http.post("/v1/completions", json=body)).json())["choices"]


async def test_chat_scores_carry_bytes_even_of_half_a_character(client, cluster):
    cluster.scripts = [["é".encode(), [EOS]]]
    response = await client.chat.completions.create(model="default", messages=HI, logprobs=True, top_logprobs=1)
    top = [{"token": "A", "logprob": -0.25, "bytes": [65]}]
    assert response.choices[0].logprobs.to_dict()["content"] == [
        {"token": "bytes:\\xc3", "logprob": -0xC3, "bytes": [0xC3], "top_logprobs": top},
        {"token": "bytes:\\xa9", "logprob": -0xA9, "bytes": [0xA9], "top_logprobs": top},
        {"token": "</s>", "logprob": -EOS, "bytes": [*b"</s>"], "top_logprobs": top},
    ]


async def test_completion_scores_include_the_chosen_token_and_end_at_a_stop_string(http):
    (choice,) = await choices(http, prompt="Hi", logprobs=1, stop="e")
    assert choice["logprobs"] == {
        "tokens": ["H", "e"],
        "token_logprobs": [-72, -101],
        "top_logprobs": [{"A": -0.25, "H": -72}, {"A": -0.25, "e": -101}],
        "text_offset": [0, 1],
    }
    (choice,) = await choices(http, prompt="Hi", logprobs=0, max_tokens=1, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["top_logprobs"] == [{"token_id:72": -72}]


async def test_echo_with_no_new_tokens_scores_the_prompt(http):
    (choice,) = await choices(http, prompt="a<mark>b", echo=True, logprobs=1, max_tokens=0)
    assert (choice["text"], choice["finish_reason"]) == ("a<mark>b", "length")
    assert choice["logprobs"] == {
        "tokens": ["<s>", "a", "<mark>", "b"],
        "token_logprobs": [None, -97, -MARK, -98],
        "top_logprobs": [None, {"A": -0.25, "a": -97}, {"A": -0.25, "<mark>": -MARK}, {"A": -0.25, "b": -98}],
        "text_offset": [0, 0, 1, 7],
    }


async def test_a_prompt_that_fills_the_context_can_be_scored(http):
    (choice,) = await choices(http, prompt=[97] * MAX_MODEL_LEN, echo=True, logprobs=0, max_tokens=0)
    assert len(choice["logprobs"]["token_logprobs"]) == MAX_MODEL_LEN


async def test_echoed_ids_are_decoded_and_the_answers_offsets_follow_them(http):
    first, second = await choices(http, prompt=[[BOS, *"é".encode()], [98]], echo=True, logprobs=0, max_tokens=2)
    assert (first["text"], first["logprobs"]["text_offset"]) == ("<s>éHe", [0, 3, 3, 4, 5])
    assert (second["text"], second["logprobs"]["token_logprobs"]) == ("bHe", [None, -72, -101])


async def test_offsets_leave_out_the_space_that_sentencepiece_adds(http, served, tmp_path):
    served.model = load_tiny_model(tmp_path, sentencepiece_tokenizer())
    (choice,) = await choices(http, prompt="a b", echo=True, logprobs=0, max_tokens=0)
    assert choice["logprobs"]["tokens"] == ["<s>", " ", "a", " ", "b"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2]


async def test_prompt_logprobs_are_where_vllm_puts_them(http):
    expected = {
        "97": {"logprob": -97, "rank": 30, "decoded_token": "a"},
        "65": {"logprob": -0.25, "rank": 1, "decoded_token": "A"},
    }
    (choice,) = await choices(http, prompt="a", prompt_logprobs=1)
    assert (choice["prompt_logprobs"], choice["logprobs"]) == ([None, expected], None)
    chat = await (await http.post("/v1/chat/completions", json={"messages": HI, "prompt_logprobs": 1})).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert expected in chat["prompt_logprobs"]


async def test_a_choice_that_is_ahead_waits_for_the_one_that_scores_the_prompt(http, cluster):
    cluster.scripts = [[], [[EOS]]]
    body = {"prompt": "a", "n": 2, "echo": True, "logprobs": 0, "stream": True}
    call = asyncio.ensure_future(http.post("/v1/completions", json=body))
    await soon(cluster.started)
    response = await call
    assert [generation.request.prompt_logprobs for generation in cluster.generations] == [0, None]
    cluster.generations[0].steps.put_nowait([EOS])
    assert (await response.text()).count(f'"token_logprobs":[null,-97.0,-{EOS}.0]') == 2
