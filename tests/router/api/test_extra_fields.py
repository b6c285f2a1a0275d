"""vLLM's and FastDeploy's fields that allow tokens, cut a prompt, give a chat's tokens and limit a response."""

import pytest

from pdserve.common.sampling import MAX_ALLOWED_TOKENS, NO_RULES
from tests.router.api.scripted import MAX_MODEL_LEN, events_of
from tests.router.text.call_formats import format_model
from tests.router.text.families import family_model, tokens_of
from tests.router.text.tiny_tokenizers import BOS, EOS, load_tiny_model

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def post(http):
    async def post(route, status=200, **body):
        response = await http.post(route, json=body)
        assert response.status == status, await response.text()
        return events_of(await response.text()) if body.get("stream") else await response.json()

    return post


@pytest.fixture
def script(cluster, served):
    def script(family, answer, *, markers="added", step=1):
        served.model = family_model(family, markers)
        tokens = [*tokens_of(served.model, answer), EOS]
        cluster.scripts = [[tokens[start : start + step] for start in range(0, len(tokens), step)]]

    return script


async def test_every_choice_gets_the_allowed_tokens(post, cluster):
    await post(CHAT, messages=HI, n=2, allowed_token_ids=[7, 9])
    assert [each.request.rules.allowed_tokens for each in cluster.generations] == [(7, 9)] * 2
    await post(COMPLETIONS, prompt="Hi", allowed_token_ids=[])
    assert cluster.last_request.rules is NO_RULES


async def test_the_responses_route_passes_the_fields_on(post, cluster):
    await post("/v1/responses", input="Hi", allowed_token_ids=[7], truncate_prompt_tokens=3)
    assert cluster.last_request.rules.allowed_tokens == (7,)
    assert cluster.last_request.prompt == [BOS, *b"t]"]


@pytest.mark.parametrize(("count", "n", "param"), [(MAX_ALLOWED_TOKENS + 1, 1, "allowed_token_ids"), (1024, 513, "n")])
async def test_too_many_allowed_tokens_are_refused(post, count, n, param):
    assert (await post(COMPLETIONS, 400, prompt="Hi", n=n, allowed_token_ids=[1] * count))["error"]["param"] == param


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"prompt": "abcdef"}, [BOS, *b"ef"]),
        ({"prompt": "ab"}, [BOS, *b"ab"]),
        ({"prompt": "abcdef", "add_special_tokens": False}, b"def"),
        ({"prompt": "abcdef", "truncation_side": "right"}, [BOS, *b"ab"]),
        ({"prompt": "abcdef", "truncate_prompt_tokens": 1}, b"f"),
        ({"prompt": [BOS, *b"abcdef"]}, b"def"),
    ],
)
async def test_a_cut_text_keeps_its_bos_and_token_ids_are_cut_exactly(post, cluster, fields, kept):
    answer = await post(COMPLETIONS, **{"truncate_prompt_tokens": 3, **fields})
    assert cluster.last_request.prompt == list(kept)
    assert answer["usage"]["prompt_tokens"] == len(kept)


async def test_echo_shows_what_was_kept_of_each_prompt(post):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 0, "add_special_tokens": False}
    answer = await post(COMPLETIONS, prompt=["abcdef", "gh"], truncate_prompt_tokens=3, **fields)
    assert [choice["text"] for choice in answer["choices"]] == ["def", "gh"]
    assert answer["choices"][0]["logprobs"]["text_offset"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("route", "fields", "room"),
    [(CHAT, {"max_tokens": 40}, 40), (CHAT, {}, 128), (CHAT, {"min_tokens": 200}, 200), (COMPLETIONS, {}, 16)],
)
async def test_minus_one_leaves_room_for_the_answer(post, cluster, route, fields, room):
    text = "a" * 1000
    await post(route, prompt=text, messages=[{"role": "user", "content": text}], truncate_prompt_tokens=-1, **fields)
    request = cluster.last_request
    assert (len(request.prompt), request.max_tokens) == (MAX_MODEL_LEN - room, room)
    assert request.prompt[0] == BOS


async def test_minus_one_cannot_make_room_for_an_answer_that_fills_the_context(post):
    error = (await post(CHAT, 400, messages=HI, truncate_prompt_tokens=-1, max_tokens=MAX_MODEL_LEN))["error"]
    assert (error["param"], error["code"]) == ("max_tokens", "context_length_exceeded")


async def test_a_cut_chat_still_spells_a_clients_control_tokens_as_text(post, cluster):
    await post(CHAT, messages=[{"role": "user", "content": "abc</s>"}], truncate_prompt_tokens=16)
    assert cluster.last_request.prompt == [BOS, *b"</s>[assistant]"]


@pytest.mark.parametrize(("side", "reasoning"), [("left", "Hm"), ("right", None)])
async def test_reasoning_is_open_only_if_the_cut_keeps_the_templates_ending(post, script, side, reasoning):
    script("ernie", "Hm")
    answer = await post(CHAT, messages=HI, truncate_prompt_tokens=6, truncation_side=side)
    assert answer["choices"][0]["message"].get("reasoning_content") == reasoning


@pytest.mark.parametrize("messages", [None, [], [{"role": "assistant", "content": "Unused"}]])
async def test_token_ids_take_the_place_of_messages_and_template(post, cluster, served, tmp_path, messages):
    served.model = load_tiny_model(tmp_path, files={"tokenizer_config.json": {"eos_token": "</s>"}})
    answer = await post(CHAT, messages=messages, prompt_token_ids=[BOS, 5, 6], echo=True)
    assert cluster.last_request.prompt == [BOS, 5, 6]
    assert answer["choices"][0]["message"]["content"] == "Hello"


async def test_token_ids_must_fit_the_context_unless_they_are_cut(post, cluster):
    tokens = [5] * MAX_MODEL_LEN + [6]
    error = (await post(CHAT, 400, prompt_token_ids=tokens))["error"]
    assert (error["param"], error["code"]) == ("prompt_token_ids", "context_length_exceeded")
    await post(CHAT, prompt_token_ids=tokens, truncate_prompt_tokens=2)
    assert cluster.last_request.prompt == [5, 6]


@pytest.mark.parametrize("markers", ["added", "special", "text"])
@pytest.mark.parametrize(("prompt", "answer"), [("Hi<think>\n", "Hm</think>"), ("Hi", "<think>Hm</think>")])
async def test_the_answer_to_token_ids_is_parsed_for_reasoning_and_calls(post, script, served, markers, prompt, answer):
    script("qwen", answer + '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', markers=markers)
    tools = [{"function": {"name": "f"}}]
    (choice,) = (await post(CHAT, prompt_token_ids=tokens_of(served.model, prompt), tools=tools))["choices"]
    assert choice["message"]["reasoning_content"] == "Hm"
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "f"


@pytest.mark.parametrize(("markers", "step"), [("added", 1), ("added", 100), ("text", 1), ("text", 4)])
@pytest.mark.parametrize(
    ("family", "answer", "content", "finish_reason"),
    [
        ("qwen", "<think>Long thought</think>abcdef", "abc", "length"),
        ("ernie", "Long thought</think>abcdef", "abc", "length"),
        ("qwen", "<think>Long thought</think>ab", "ab", "stop"),
        ("qwen", "<thin ice", "<th", "length"),
    ],
)
async def test_a_response_limit_counts_only_what_follows_the_reasoning(
    post, script, markers, step, family, answer, content, finish_reason
):
    script(family, answer, markers=markers, step=step)
    fields = {"messages": HI, "response_max_tokens": 3, "logprobs": True, "return_token_ids": True}
    choices = (await post(CHAT, n=2, **fields))["choices"]
    assert [(each["message"]["content"], each["finish_reason"]) for each in choices] == [(content, finish_reason)] * 2
    assert len(choices[0]["logprobs"]["content"]) == len(choices[0]["token_ids"])
    chunks = [chunk["choices"][0] for chunk in await post(CHAT, stream=True, **fields)]
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == content
    assert [token for chunk in chunks for token in chunk["token_ids"]] == choices[0]["token_ids"]


async def test_a_limited_response_keeps_its_prompts_usage_and_logprobs(post, script, cluster):
    script("qwen", "<think>Hm</think>abcdef", step=100)
    cluster.cached_tokens = 2
    answer = await post(CHAT, messages=HI, response_max_tokens=3, prompt_logprobs=0)
    assert answer["usage"]["completion_tokens"] == 7
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 2
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]


@pytest.mark.parametrize(("max_tokens", "expected"), [(None, 3), (9, 3), (2, 2)])
async def test_without_reasoning_a_response_limit_is_the_nodes_token_limit(post, script, cluster, max_tokens, expected):
    script("qwen", "abcdef")
    await post(CHAT, messages=HI, response_max_tokens=3, max_tokens=max_tokens, thinking_mode="close")
    assert cluster.last_request.max_tokens == expected


@pytest.mark.parametrize("as_ids", [True, False])
async def test_a_harmony_prompt_that_ends_a_message_still_has_its_answer_parsed(post, cluster, served, as_ids):
    served.model = format_model("harmony", special=True)
    start = "<|start|>assistant<|channel|>"
    text = f"{start}analysis<|message|>Hm<|end|>{start}final<|message|>Yes"
    cluster.scripts = [[tokens_of(served.model, text), [EOS]]]
    ids = tokens_of(served.model, "Hi<|end|>") if as_ids else []
    answer = await post(CHAT, messages=HI, add_generation_prompt=False, prompt_token_ids=ids)
    message = answer["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == ("Hm", "Yes")
