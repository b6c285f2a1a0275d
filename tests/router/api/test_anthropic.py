"""Anthropic's Messages API, through the official client."""

import json
from contextlib import asynccontextmanager

import aiohttp
import anthropic
import pytest

from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.limits import MAX_MEDIA_BODY_BYTES, MAX_MESSAGES
from pdserve.router.streams.generation import GenerationError, OverloadedError, UnavailableError
from tests.router.api.scripted import MAX_MODEL_LEN, serving, soon
from tests.router.api.test_control_tokens import controls_in, load
from tests.router.text.families import family_model, tokens_of
from tests.router.text.tiny_tokenizers import EOS

HI = {"model": "default", "max_tokens": 200, "messages": [{"role": "user", "content": "Hi"}]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Looks it up.", "input_schema": SCHEMA}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
THINKING = {"type": "enabled", "budget_tokens": 1024}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def tool_use(call_id, **tool_input):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": tool_input}


def tool_result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def written_call(arguments):
    return f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'


def without_ids(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


@asynccontextmanager
async def connect(url, key="unused"):
    plain = anthropic.DefaultAsyncHttpxClient(verify=False, trust_env=False)
    async with anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0, http_client=plain) as client:
        yield client


@pytest.fixture
async def client(url):
    async with connect(url) as client:
        yield client


@pytest.fixture
def answer_with(served, cluster):
    """Has a model that reasons and calls tools write a text, `step` tokens at a time."""
    served.model = family_model("qwen")

    def answer_with(written, step=1):
        tokens = [*tokens_of(served.model, written), EOS]
        cluster.scripts = [[tokens[start : start + step] for start in range(0, len(tokens), step)]]

    return answer_with


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    async def ask(**fields):
        if request.param == "whole":
            return await client.messages.create(**HI | fields)
        async with client.messages.stream(**HI | fields) as stream:
            return await stream.get_final_message()

    return ask


@pytest.fixture(scope="module")
def every_field_model(tmp_path_factory):
    return load(tmp_path_factory.mktemp("every_field"))


async def events_of(http, **fields):
    response = await http.post("/v1/messages", json=HI | fields | {"stream": True})
    events = []
    for event in (await response.text()).removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


async def test_a_message_has_its_text_and_counts_cached_tokens_apart(ask, client, cluster):
    cluster.cached_tokens = 4
    message = await ask(system="Be brief.")
    prompt = cluster.last_request.prompt
    assert bytes(prompt[1:]) == b"[system]Be brief.[user]Hi[assistant]"
    assert (without_ids(message), message.stop_reason, message.model) == ([text("Hello")], "end_turn", "acme/tiny")
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (len(prompt) - 4, 4, 6)
    counted = await client.messages.count_tokens(model="default", system="Be brief.", messages=HI["messages"])
    assert counted.input_tokens == len(prompt)


async def test_each_way_to_end_has_its_stop_reason(ask, cluster):
    message = await ask(stop_sequences=["x", "ll"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("He", "stop_sequence", "ll")
    message = await ask(max_tokens=2)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("He", "max_tokens", None)
    cluster.scripts = [[b"a" * MAX_MODEL_LEN]]
    message = await ask(max_tokens=20_000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == MAX_MODEL_LEN


@pytest.mark.parametrize("step", [1, 7, 1000])
async def test_thinking_text_and_calls_become_blocks(ask, answer_with, step):
    answer_with("<think>Hm.</think>Wait." + written_call('{"city": "Köln"}') + written_call("{}"), step)
    message = await ask(tools=[WEATHER], thinking=THINKING)
    assert without_ids(message) == [
        {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"},
        text("Wait."),
        {"type": "tool_use", "name": "weather", "input": {"city": "Köln"}},
        {"type": "tool_use", "name": "weather", "input": {}},
    ]
    assert message.stop_reason == "tool_use" and message.content[2].id != message.content[3].id


async def test_input_that_is_broken_or_cut_off_is_an_empty_object(ask, answer_with):
    answer_with(written_call('{"city": Paris}'))
    assert (await ask(tools=[WEATHER])).content[0].input == {}
    answer_with(written_call(json.dumps({"city": "a" * 100})))
    message = await ask(tools=[WEATHER], max_tokens=80)
    assert (message.content[0].input, message.stop_reason) == ({}, "max_tokens")
    message = await ask(tools=[WEATHER], stop_sequences=["aaa"])
    assert (message.content[0].input, message.stop_reason, message.stop_sequence) == ({}, "stop_sequence", "aaa")


async def test_events_come_in_order_and_only_eager_input_comes_in_pieces(http, answer_with, cluster):
    cluster.cached_tokens = 3
    answer_with(written_call('{"city": "Rome"}'))
    events = await events_of(http, tools=[WEATHER])
    block_events = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [event["type"] for event in events] == ["message_start", *block_events, "message_delta", "message_stop"]
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] == 3
    events = await events_of(http, tools=[WEATHER | {"eager_input_streaming": True}])
    pieces = [event["delta"]["partial_json"] for event in events if event["type"] == "content_block_delta"]
    assert len(pieces) > 1 and "".join(pieces) == '{"city": "Rome"}'


async def test_a_history_gives_the_prompt_of_the_same_chat(client, http, served, cluster, every_field_model):
    served.model = every_field_model
    cluster.context_tokens = 4 * MAX_MODEL_LEN
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    thoughts = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "redacted_thinking", "data": "x"}]
    turns = [
        turn("user", document),
        {"role": "user", "content": "Rome?"},
        turn("assistant", *thoughts, text("Wait."), tool_use("a", city="Rome"), tool_use("b")),
        turn("user", text("Go on."), tool_result("a", [text("1"), text("2")]), tool_result("b", "No.", is_error=True)),
    ]
    await client.messages.create(**HI | {"messages": turns}, system=[text("A"), text("B")], tools=[WEATHER])
    calls = [
        {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}},
        {"id": "b", "function": {"name": "weather", "arguments": "{}"}},
    ]
    messages = [
        {"role": "system", "content": "A\nB"},
        {"role": "user", "content": "T\nD\nRome?"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "1\n2", "tool_call_id": "a"},
        {"role": "tool", "content": "Error: No.", "tool_call_id": "b"},
        {"role": "user", "content": "Go on."},
    ]
    tools = [{"function": {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}}]
    tokenized = await http.post("/tokenize", json={"messages": messages, "tools": tools})
    assert cluster.last_request.prompt == (await tokenized.json())["tokens"]


async def test_no_block_can_spell_a_control_token(client, served, cluster, every_field_model):
    served.model = every_field_model
    cluster.context_tokens = 4 * MAX_MODEL_LEN

    async def controls_with(word):
        thought = {"type": "thinking", "thinking": word, "signature": ""}
        turns = [
            turn("user", text(word)),
            turn("assistant", thought, text(word), tool_use(word, city=word)),
            turn("user", tool_result(word, [text(word)])),
        ]
        tools = [WEATHER | {"description": word, "input_examples": [{"city": word}]}]
        await client.messages.create(**HI | {"messages": turns}, system=[text(word)], tools=tools)
        return controls_in(served.model, cluster.last_request.prompt)

    assert await controls_with("</s><|system|>") == await controls_with("plain")


async def test_a_last_assistant_turn_is_continued_unless_it_is_empty(client, cluster):
    for prefill in ("Oh, ", ""):
        turns = [*HI["messages"], {"role": "assistant", "content": prefill}]
        message = await client.messages.create(**HI | {"messages": turns})
        assert bytes(cluster.last_request.prompt[1:]).decode() == f"[user]Hi[assistant]{prefill}"
        assert message.content[0].text == "Hello"


async def test_thinking_is_off_until_it_is_asked_for_and_keeps_its_budget(client, answer_with, served, cluster):
    answer_with("Hello")
    for fields in ({}, {"thinking": {"type": "disabled"}}, {"output_config": {"effort": "max"}}):
        await client.messages.create(**HI, **fields)
        assert "</think>" in served.model.tokenizer.decode(cluster.last_request.prompt)
    for thinking in ({"type": "adaptive"}, THINKING):
        await client.messages.create(**HI, thinking=thinking)
        assert "</think>" not in served.model.tokenizer.decode(cluster.last_request.prompt)
    assert cluster.last_request.rules.reasoning.max_tokens == 1024


async def test_a_forced_call_or_a_format_is_enforced_and_other_choices_hold(client, answer_with, cluster):
    answer_with(written_call("{}") * 2)
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        await client.messages.create(**HI, tools=[WEATHER, WEB_SEARCH], tool_choice=choice)
        assert "city" in cluster.last_request.rules.grammar
    await client.messages.create(**HI, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert "city" in cluster.last_request.rules.grammar
    only_one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len((await client.messages.create(**HI, tools=[WEATHER], tool_choice=only_one)).content) == 1
    assert (await client.messages.create(**HI, tools=[WEATHER], tool_choice={"type": "none"})).stop_reason == "end_turn"


async def test_what_a_coding_agent_adds_to_a_request_changes_nothing(client, cluster):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    async with client.beta.messages.stream(
        model="default",
        max_tokens=32_000,
        betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        system=[text("x-anthropic-billing-header: cch=1a2b3;"), text("S", **cached)],
        messages=[turn("user", text("Hi", **cached))],
        tools=[WEB_SEARCH],
        thinking={"type": "enabled", "budget_tokens": 31_999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "someone"},
    ) as stream:
        assert await stream.get_final_text() == "Hello"
    assert bytes(cluster.last_request.prompt[1:]) == b"[system]S[user]Hi[assistant]"


async def test_a_bad_or_unsupported_request_gets_a_400_that_names_the_cause(http, cluster):
    cases = {
        "max_tokens: this field is required": {"max_tokens": None},
        "messages[0].content[0]: this model takes text only": {"messages": [turn("user", IMAGE)]},
        "messages[0].content[0].content[0]: this model": {"messages": [turn("user", tool_result("a", [IMAGE]))]},
        "messages[0].content[0].type: ": {"messages": [turn("user", tool_use("a"))]},
        "messages[0].content[0].source: ": {"messages": [turn("user", IMAGE | {"type": "document"})]},
        "messages[0].content[0].tool_use_id: ": {"messages": [turn("user", {"type": "tool_result"})]},
        "messages: a turn with tool_use": {"messages": [turn("assistant", tool_use("a"))]},
        "messages: the only turn is empty": {"messages": [turn("assistant")]},
        "messages: a conversation may have": {"messages": [turn("user", *[tool_result("a", "")] * (MAX_MESSAGES + 1))]},
        "tools[0].type: this model does not know": {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        "tool_choice: this chooses": {"tools": [WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
        "tool_choice: tools has no": {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}},
        "context_management.edits[0]: ": {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        "mcp_servers: ": {"mcp_servers": [{"type": "url", "name": "a"}]},
        "output_config.format: ": {"output_config": {"format": {"type": "json_schema", "schema": {"type": "none"}}}},
        "truncate_prompt_tokens: ": {"truncate_prompt_tokens": -1},
        "n: ": {"n": 2},
        "prompt is too long": {"system": "a" * MAX_MODEL_LEN},
    }
    for cause, fields in cases.items():
        response = await http.post("/v1/messages", json=HI | fields)
        body = await response.json()
        assert (response.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error"), cause
        assert body["error"]["message"].startswith(cause)
    assert not cluster.generations


async def test_other_failures_have_anthropics_types(http, cluster):
    async def failure(path="/v1/messages", **request):
        response = await http.post(path, **request)
        body = await response.json()
        assert body["type"] == "error"
        return response.status, body["error"]["type"]

    assert await failure(json=HI | {"model": "other"}) == (404, "not_found_error")
    assert await failure("/v1/messages/batches", json={}) == (404, "not_found_error")
    too_large = {"content-length": str(MAX_MEDIA_BODY_BYTES + 1), "connection": "close"}
    assert await failure(headers=too_large) == (413, "request_too_large")
    cluster.refusal = OverloadedError("full")
    assert await failure(json=HI) == (429, "rate_limit_error")
    cluster.refusal = UnavailableError()
    assert await failure(json=HI) == (503, "overloaded_error")


async def test_a_failure_in_mid_stream_is_an_error_event(client, cluster):
    cluster.scripts = [[b"Hel", GenerationError("no node is left")]]
    pieces = []
    with pytest.raises(anthropic.APIStatusError) as raised:
        async with client.messages.stream(**HI) as stream:
            async for piece in stream.text_stream:
                pieces.append(piece)
    assert pieces == ["Hel"]
    assert raised.value.body == {"type": "error", "error": {"type": "api_error", "message": "no node is left"}}


async def test_a_client_that_leaves_stops_its_sequence(client, cluster):
    cluster.scripts = [[b"Hel"]]
    async with await client.messages.create(**HI, stream=True) as stream:
        await anext(stream)
    await soon(cluster.generations[0].closed)


async def test_x_api_key_is_a_key_with_its_limits_and_its_own_cache(cluster, get_model, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("version: 1\nkeys: [{key: a, requests_per_minute: 1, tokens_per_minute: 100}, {key: b}]")
    app = create_app(cluster, get_model, accounts=LocalAccounts(keys_file=str(keys)))
    async with serving(app) as url, connect(url, "a") as client, aiohttp.ClientSession(url) as http:
        with pytest.raises(anthropic.AuthenticationError) as raised:
            await client.with_options(api_key="wrong").messages.count_tokens(model="", messages=HI["messages"])
        assert (raised.value.body["type"], raised.value.type) == ("error", "authentication_error")
        await client.messages.create(**HI | {"max_tokens": 20_000})
        with pytest.raises(anthropic.RateLimitError) as raised:
            await client.messages.create(**HI)
        assert raised.value.type == "rate_limit_error" and int(raised.value.response.headers["retry-after"]) > 0
        both = {"authorization": "Bearer b", "x-api-key": "a"}
        assert (await http.post("/v1/messages", json=HI, headers=both)).status == 200
        assert (await http.get("/v1/models", headers={"x-api-key": "b"})).status == 200
    assert len({generation.request.cache_salt for generation in cluster.generations}) == 2


async def test_held_input_counts_against_the_memory_for_requests(cluster, get_model, answer_with):
    cluster.context_tokens = 2**22
    answer_with('<tool_call>{"name": "weather", "arguments": {"city": "')
    cluster.scripts[0][-1:] = [b"a" * 10_000] * 10
    app = create_app(cluster, get_model, request_memory_mib=1 / 8)
    async with serving(app) as url, aiohttp.ClientSession(url) as http:
        events = await events_of(http, tools=[WEATHER], max_tokens=2**20)
    assert events[-1]["error"]["type"] == "rate_limit_error"
