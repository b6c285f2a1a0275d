"""Bad input gets an OpenAI-shaped 4xx that names the field, before any header, and starts nothing."""

import io
import json
import re

import msgspec
import pytest

from pdserve.router.api import limits
from pdserve.router.api.answering import prompts
from pdserve.router.api.parsing.body import parse_body
from pdserve.router.api.parsing.schema import CompletionRequest
from tests.router.api.scripted import MAX_MODEL_LEN
from tests.router.text.tiny_tokenizers import VOCAB_SIZE

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def refused(http, cluster):
    async def refused(route, body, status=400):
        if isinstance(body, dict):
            body = json.dumps({**VALID, "stream": True, **body}).encode()
        response = await http.post(route, data=io.BytesIO(body) if isinstance(body, bytes) else body)
        assert response.status == status
        error = (await response.json())["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert error["type"] == "invalid_request_error"
        assert not cluster.generations
        return error

    return refused


def user(content):
    return [{"role": "user", "content": content}]


TOOL = {"type": "function", "function": {"name": "f"}}
BAD_VALUES = {
    "prompt": [
        *(None, "", [], [[]], [""], ["a", ""], 3, {}, [True], [[False]], [1.5], [1, "a"], [[1], 2], [[[1]]], [None]),
        *([-1], [VOCAB_SIZE], [[1], [VOCAB_SIZE]], [2**80], ["a"] * (limits.MAX_PROMPTS + 1)),
    ],
    "temperature": [-1, "1", True, float("nan"), float("inf"), 1e30, 10**400],
    "top_p": [-0.1, 1.1, float("nan")],
    "top_k": [-2, 1.5, 2**31, 10**30],
    "seed": [2**63, -(2**63) - 1, "1", 1.5],
    "max_tokens": [0, -1, True, 10**30],
    "max_completion_tokens": [0],
    "stop": [3, [3], "a" * (limits.MAX_STOP_STRING_CHARS + 1), ["a"] * (limits.MAX_STOP_STRINGS + 1)],
    "stop_token_ids": [[-1], [VOCAB_SIZE], [True], 1, [1] * (limits.MAX_STOP_TOKEN_IDS + 1)],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.1, -2.1],
    "frequency_penalty": [2.1, "1"],
    "repetition_penalty": [0, -1, 1e4],
    "logit_bias": [[1], {"a": 1}, {"-1": 1}, {"1": 101}, {"1": None}, {str(VOCAB_SIZE): 1}, {"9" * 5000: 1}],
    "min_tokens": [-1, MAX_MODEL_LEN],
    "bad_words": ["a", [1], ["a"] * (limits.MAX_BAD_WORDS + 1), [f"{i:200}x".replace(" ", "y") for i in range(30)]],
    "bad_words_token_ids": [[-1], [VOCAB_SIZE]],
    "allowed_token_ids": [1, [-1], [VOCAB_SIZE], [True]],
    "truncate_prompt_tokens": [0, -2, "1", True],
    "truncation_side": ["middle"],
    "prompt_token_ids": [1, [-1], [VOCAB_SIZE], [[1]]],
    "response_max_tokens": [0, -1, 10**30],
    "thinking_mode": ["ajar", 1],
    "logprobs": [-1, 21, "1"],
    "top_logprobs": [-1, 21, 1],
    "prompt_logprobs": [-1, 21, True],
    "cache_salt": [1, "a" * (limits.MAX_SALT_CHARS + 1)],
    "n": [0, limits.MAX_CHOICES + 1],
    "tools": [{}, [{}], [{"type": "custom", "function": {"name": "f"}}], [{"function": {"name": ""}}], [TOOL] * 513],
    "tool_choice": ["any", "required", TOOL, {"type": "allowed_tools"}],
    "reasoning_max_tokens": [-1],
    "stream": ["yes", 1],
    "stream_options": [[], {"include_usage": "yes"}],
    "model": [3],
    "messages": [
        *(None, [], "Hi", ["Hi"], [{}], [{"role": "wizard", "content": "a"}], user(None), user(3)),
        *(user([{"type": "text"}]), user([3]), user("a") * (limits.MAX_MESSAGES + 1)),
        [{"role": "assistant", "tool_calls": [{}]}],
    ],
    "chat_template_kwargs": [[], {"extra": float("nan")}],
}


@pytest.mark.parametrize("field", BAD_VALUES)
async def test_a_bad_value_is_refused_by_name(refused, field):
    for value in BAD_VALUES[field]:
        error = await refused(COMPLETIONS if field in CompletionRequest.__struct_fields__ else CHAT, {field: value})
        assert error["param"].startswith(field), value
        assert field in error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": ', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "prompt"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "seed|not valid JSON"),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "limit is 64 levels"),
        (b'{"prompt": "\\\\", "x": [' + b"[]," * limits.MAX_CONTAINERS + b"0]}", "arrays and objects"),
        (b'{"prompt": [' + b'"",' * limits.MAX_STRINGS + b"0]}", "strings"),
        (b'{"prompt": [' + b"1," * limits.MAX_VALUES + b"1]}", f"more than {limits.MAX_VALUES} token ids"),
        (b'{"prompt": [' + b"1," * 100_000 + b"1,]}", "not valid JSON"),
        (b'{"prompt": [' + b"1," * 100_000 + b"-1]}", r"prompt\[100000\]"),
        (b'{"prompt": [' + b"1," * 100_000 + b"1e999]}", "prompt: holds"),
        (b'{"prompt": [' + b"1," * 100_000 + b'1], "suffix": "a"}', "suffix"),
    ],
    ids=range(15),
)
async def test_a_body_that_does_not_parse_is_refused_with_the_cause(refused, body, cause):
    assert re.search(cause, (await refused(COMPLETIONS, body))["message"])


async def test_brackets_in_text_are_not_nesting(http):
    deepest = json.loads("[" * 63 + "]" * 63)
    response = await http.post(COMPLETIONS, json={"user": "\\", "prompt": '[{"' * 100, "x": deepest})
    assert response.status == 200


async def test_commas_in_text_are_not_values(http):
    assert (await http.post(COMPLETIONS, json={"user": "," * limits.MAX_VALUES, "prompt": "a"})).status == 200


@pytest.mark.parametrize("indent", [None, 1])
def test_long_lists_of_ids_are_parsed_in_slices_to_the_same_values(monkeypatch, indent):
    ids, sizes, decode = list(range(50_000)), [], msgspec.json.decode

    def measured(text, **options):
        sizes.append(0 if options else len(text))  # With a type, it only finds where the values lie.
        return decode(text, **options)

    monkeypatch.setattr(msgspec.json, "decode", measured)
    for prompt in (ids, [ids, [1], ids]):
        body = json.dumps({"prompt": prompt, "unknown": ids}, indent=indent).encode()
        assert parse_body(bytearray(body), CompletionRequest).prompt == prompt
    assert max(sizes) < 70_000


@pytest.mark.parametrize(
    "rules", [{"logit_bias": dict.fromkeys(range(250), 1), "bad_words": ["a" * 200]}, {"guided_regex": "a|" * 70_000}]
)
async def test_large_rules_allow_fewer_choices(refused, http, rules):
    error = await refused(COMPLETIONS, {"prompt": ["a", "b"], "n": 512, **rules})
    assert error["param"] == "n" and "1024 choices are too many" in error["message"]
    assert (await http.post(COMPLETIONS, json={"prompt": "a", "n": 2, **rules})).status == 200


async def test_fields_in_fastdeploys_metadata_are_not_passed_over(refused):
    error = await refused(CHAT, {"metadata": {"team": "a", "enable_thinking": False}})
    assert error["param"] == "metadata.enable_thinking" and "the request itself" in error["message"]


async def test_too_many_prompt_scores_are_refused(refused):
    error = await refused(COMPLETIONS, {"prompt": [1] * 500, "n": 100, "prompt_logprobs": 20})
    assert str(limits.MAX_PROMPT_LOGPROBS) in error["message"]


async def test_tools_are_refused_where_there_is_no_chat(refused):
    assert (await refused(COMPLETIONS, {"tools": [TOOL]}))["code"] == "unsupported_parameter"


async def test_a_huge_body_is_refused_with_or_without_a_declared_length(refused):
    body = b" " * (limits.MAX_BODY_BYTES + 1)

    async def chunked():
        yield body

    for data in (body, chunked()):
        assert str(limits.MAX_BODY_BYTES) in (await refused(COMPLETIONS, data, 413))["message"]


async def test_an_image_is_refused_because_the_model_takes_text_only(refused):
    error = await refused(CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])})
    assert error["param"] == "messages[0].content[0]"
    assert "text only" in error["message"]


async def test_a_templates_refusal_reaches_the_client(refused):
    assert "roles must alternate" in (await refused(CHAT, {"messages": user("refuse")}))["message"]


@pytest.mark.parametrize(
    ("route", "fields", "param", "count"),
    [
        (COMPLETIONS, {"prompt": [1] * MAX_MODEL_LEN}, "prompt", MAX_MODEL_LEN),
        (COMPLETIONS, {"prompt": [[1], [1] * 600]}, "prompt", 600),
        (COMPLETIONS, {"prompt": [1] * 500, "max_tokens": 13}, "max_tokens", 513),
        (CHAT, {"messages": user("a" * 2000)}, "messages", 2018),
    ],
)
async def test_too_long_a_request_is_told_both_counts(refused, route, fields, param, count):
    error = await refused(route, fields)
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert f"maximum context length is {MAX_MODEL_LEN} tokens" in error["message"]
    assert f" {count} tokens" in error["message"]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
async def test_a_huge_text_is_refused_without_tokenizing_all_of_it(refused, route):
    error = await refused(route, {"prompt": "a" * 2**21, "messages": user("a" * 2**21)})
    assert error["code"] == "context_length_exceeded"
    assert MAX_MODEL_LEN < int(re.search(r"more than (\d+) tokens", error["message"])[1]) < 2**17


async def test_no_request_has_millions_of_tokens_made(refused, cluster, monkeypatch):
    for name in ("MAX_TOKENIZED", "MAX_CHOICE_TOKENS"):
        monkeypatch.setattr(prompts, name, 100_000)
    text, texts = "a" * 2**21, ["a" * 2**15] * 64
    for fields in ({"prompt": text, "messages": None}, {"prompt": None, "messages": user(text)}):
        assert "more than 100000 tokens" in (await refused("/tokenize", fields))["message"]
    assert (await refused(COMPLETIONS, {"prompt": texts}))["code"] == "context_length_exceeded"
    cluster.context_tokens = 2**16
    assert "100000 tokens in all" in (await refused(COMPLETIONS, {"prompt": texts}))["message"]


async def test_a_feature_that_we_lack_is_refused_by_name(refused):
    features = [
        *(("best_of", 2), ("suffix", "a"), ("use_beam_search", True)),
        *(("functions", [{"name": "f"}]), ("chat_template", "a"), ("modalities", ["audio"])),
        *(("disable_chat_template", True), ("temp_scaled_logprobs", True)),
        *(("logits_processors_args", {"a": 1}), ("logprob_token_ids", [1])),
        *(("reasoning_max_tokens", 1), ("thinking_token_budget", 1)),  # This model does not reason.
    ]
    for name, value in features:
        for route in (COMPLETIONS, CHAT):
            error = await refused(route, {name: value})
            assert (error["param"], error["code"]) == (name, "unsupported_parameter")


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
async def test_neutral_values_and_unknown_fields_are_accepted(http, route):
    neutral = {
        "n": 1,
        "best_of": 1,
        "logprobs": False,
        "top_logprobs": 0,
        "echo": False,
        "suffix": None,
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "logit_bias": {},
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "min_p": 0,
        "stop": None,
        "stream_options": None,
        "user": "u",
        "metadata": {"top_k": "a label", "run": 3},
        "max_tokens": 16.0,
        "novel": [1],
    }
    response = await http.post(route, json={**VALID, **neutral})
    assert (await response.json())["usage"]["completion_tokens"] == 6


async def test_another_models_name_gets_a_404_that_lists_ours(refused):
    error = await refused(CHAT, {"model": "other"}, 404)
    assert error["code"] == "model_not_found"
    assert "acme/tiny" in error["message"]


@pytest.mark.parametrize("fields", [{}, {"model": None}, {"model": "default"}, {"model": "null"}])
async def test_a_placeholder_name_means_the_served_model(http, fields):
    assert (await (await http.post(CHAT, json={**VALID, **fields})).json())["model"] == "acme/tiny"


@pytest.mark.parametrize(("route", "status"), [("/v1/embeddings", 404), ("/v1/models", 405)])
async def test_a_wrong_route_or_method_is_named(refused, route, status):
    assert f"POST {route}" in (await refused(route, {}, status))["message"]


async def test_unstreamed_answers_may_not_hold_too_many_scores(refused):
    error = await refused(COMPLETIONS, {"prompt": [1], "n": 1024, "max_tokens": 500, "logprobs": 20, "stream": False})
    assert error["param"] == "logprobs" and "stream the answer" in error["message"]


@pytest.mark.parametrize(("route", "feature"), [("/v1/embeddings", "embeddings"), ("/v1/load_lora_adapter", "LoRA")])
async def test_a_route_that_is_not_built_is_refused_by_name(http, route, feature):
    response = await http.post(route, json={})
    cause = (await response.json())["error"]["message"].partition("; ")[2]
    assert response.status == 404 and cause.startswith(feature) and cause.endswith("are not supported")
