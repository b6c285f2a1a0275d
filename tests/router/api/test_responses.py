"""/v1/responses and the keys' limits, through the official client."""

import json

import msgspec
import openai
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from openai.types.responses import Response, ResponseStreamEvent

from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.guards.memory import RequestMemory
from pdserve.router.api.protocols.responses import stored
from pdserve.router.api.protocols.responses.schema import ResponseRequest
from pdserve.router.api.protocols.responses.tools import Toolset
from pdserve.router.streams.generation import GenerationError, RulesError
from tests.router.accounts.test_redis import connected, running_routers
from tests.router.api.scripted import serving
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model
from tests.support.redis import RedisServer

TEMPLATE = (
    "{# <tool_call> <think> </think> #}{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.tool_call_id }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}[assistant]"
)
KEYS = """
version: 1
keys: [{key: sk-a, name: ann, requests_per_minute: 2}, {key: sk-b, tokens_per_minute: 30}, {key: sk-c}]
"""
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
EDIT = {"type": "custom", "name": "edit", "description": "Edits."}
NOTES = {"type": "namespace", "name": "notes", "description": "Notes.", "tools": [WEATHER, EDIT]}
CALL = b'<tool_call>{"name": "weather", "arguments": {"city": "%b"}}</tool_call>'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class City(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {"eos_token": "</s>", "chat_template": TEMPLATE}
    return load_tiny_model(tmp_path_factory.mktemp("model"), files={"tokenizer_config.json": config})


@pytest.fixture
async def url(cluster, model, tmp_path):
    async def get_model(name):
        return model

    (path := tmp_path / "keys.yaml").write_text(KEYS)
    async with serving(create_app(cluster, get_model, accounts=LocalAccounts("unused", str(path)))) as url:
        yield url


def prompt_of(cluster):
    return bytes(cluster.last_request.prompt).decode()


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


async def test_a_response_has_openais_shape_and_can_be_read_again_until_it_is_deleted(client, cluster):
    raw = await client.responses.with_raw_response.create(
        input="Hi", instructions="Be brief.", temperature=0.5, metadata={"a": "b"}, extra_body={"top_k": 3}
    )
    response = Response.model_validate_json(raw.content)
    assert (response.output_text, response.status, response.metadata) == ("Hello", "completed", {"a": "b"})
    assert prompt_of(cluster) == "[system]Be brief.[user]Hi[assistant]"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(prompt_of(cluster)), 6)
    assert (cluster.last_request.sampling.temperature, cluster.last_request.sampling.top_k) == (0.5, 3)
    assert (await client.responses.with_raw_response.retrieve(response.id)).content == raw.content
    await client.responses.delete(response.id)
    for gone in (response, await client.responses.create(input="Hi", store=False)):
        for use in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                await use(gone.id)


async def test_a_conversation_goes_on_without_its_instructions_and_outlives_its_start(client, cluster):
    first = await client.responses.create(input="One", instructions="Old")
    parts = [{"type": "input_text", "text": "Two"}]
    second = await client.responses.create(input=[{"role": "user", "content": parts}], previous_response_id=first.id)
    await client.responses.delete(first.id)
    await client.responses.create(input="Three", instructions="New", previous_response_id=second.id)
    assert prompt_of(cluster) == "[system]New[user]One[assistant]Hello[user]Two[assistant]Hello[user]Three[assistant]"
    with pytest.raises(openai.NotFoundError, match="finds no response"):
        await client.responses.create(input="Again", previous_response_id=first.id)


@pytest.mark.parametrize("step", [1, 7, 1000])
async def test_streamed_events_build_the_unstreamed_response(client, cluster, step):
    text = "<think>Hm é</think>Looking.".encode() + CALL % b"Oslo" + CALL % b"Rome"
    cluster.scripts = [[*(text[start : start + step] for start in range(0, len(text), step)), [EOS]]]
    whole = await client.responses.create(input="Hi", tools=[WEATHER])
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.output[0].content[0].text, whole.output_text) == ("Hm é", "Looking.")
    assert [json.loads(call.arguments) for call in whole.output[2:]] == [{"city": "Oslo"}, {"city": "Rome"}]

    async with client.responses.stream(model="acme/tiny", input="Hi", tools=[WEATHER]) as stream:
        joined = [""] * 4
        async for event in stream:
            if event.type.endswith(".delta"):
                joined[event.output_index] += event.delta
        final = await stream.get_final_response()
    assert joined == ["Hm é", "Looking.", *(call.arguments for call in whole.output[2:])]
    assert without_ids(await client.responses.retrieve(final.id)) == without_ids(final) == without_ids(whole)

    raw = await client.responses.with_raw_response.create(input="Hi", tools=[WEATHER], stream=True)
    blocks = [block.split("\n") for block in (await raw.http_response.aread()).decode().split("\n\n")[:-1]]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))


async def test_a_calls_result_goes_back_by_id_or_with_the_whole_history(client, cluster):
    cluster.scripts = [[b"<think>Hm</think>Sure." + CALL % b"Oslo", [EOS]]]
    asked = await client.responses.create(input="Hi", tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": asked.output[-1].call_id, "output": "Rain"}
    expected = (
        '(weather)[user]Hi[assistant]HmSure.{"name": "weather", "arguments": {"city": "Oslo"}}'
        f"[tool]{result['call_id']}Rain[assistant]"
    )
    await client.responses.create(input=[result], tools=[WEATHER], previous_response_id=asked.id)
    assert prompt_of(cluster) == expected
    await client.responses.create(input=[{"role": "user", "content": "Hi"}, *asked.output, result], tools=[WEATHER])
    assert prompt_of(cluster) == expected


async def test_parse_sends_its_schema_as_a_grammar(client, cluster):
    cluster.scripts = [[b'{"city": "Oslo"}', [EOS]]]
    response = await client.responses.parse(input="Hi", text_format=City)
    assert response.output_parsed == City(city="Oslo") and "city" in cluster.last_request.rules.grammar

    cluster.scripts = [[CALL.replace(b"weather", b"City") % b"Rome", [EOS]]]
    choice = {"type": "function", "name": "City"}
    response = await client.responses.parse(input="Hi", tools=[openai.pydantic_function_tool(City)], tool_choice=choice)
    assert response.output[0].parsed_arguments == City(city="Rome")
    assert "City" in cluster.last_request.rules.grammar


async def test_a_cut_off_response_is_incomplete_and_a_broken_one_failed(client, cluster):
    *_, last = [event async for event in await client.responses.create(input="Hi", max_output_tokens=2, stream=True)]
    assert (last.type, last.response.output_text) == ("response.incomplete", "He")
    assert (last.response.incomplete_details.reason, last.response.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )
    cluster.scripts = [[b"He", GenerationError("no node can")]]
    *_, last = [event async for event in await client.responses.create(input="Hi", stream=True)]
    assert (last.type, last.response.error.message) == ("response.failed", "no node can")
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve(last.response.id)
    assert last.response.error.code == "server_error"
    cluster.scripts = [[RulesError("no token is left")]]
    *_, last = [event async for event in await client.responses.create(input="Hi", stream=True)]
    assert (last.type, last.response.error.code) == ("response.failed", "invalid_prompt")


async def test_leaving_a_stream_stops_its_work(client, cluster):
    cluster.scripts = [[b"He"]]
    async with await client.responses.create(input="Hi", stream=True) as stream:
        await anext(stream)
    await cluster.generations[0].closed.wait()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "x" * 600}, "input"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
        ({"tools": [{"type": "fucntion", "name": "f"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "tools[0].format"),
        ({"tools": [{"type": "namespace", "name": "n"}]}, "tools[0].tools"),
        ({"tools": [NOTES | {"tools": [NOTES]}]}, "tools[0].tools[0].type"),
        ({"tools": [NOTES | {"name": "n" * 256}]}, "tools[0]"),
        ({"tools": [NOTES | {"name": str(number)} for number in range(257)]}, "tools"),
        ({"tools": [NOTES, WEATHER | {"name": "notes__weather"}]}, "tools[1]"),
        ({"tools": [NOTES, NOTES | {"name": "other"}], "tool_choice": WEATHER}, "tool_choice"),
        ({"tools": [EDIT], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.tools"),
        ({"tools": [EDIT], "tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}}, "tool_choice.tools[0]"),
        ({"input": "x" * 600, "truncation": "auto"}, "input"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format"),
        ({"max_output_tokens": 10_000}, "max_output_tokens"),
        ({"top_logprobs": 1000}, "top_logprobs"),
        *[({name: value}, name) for name, value in {"background": True, "conversation": "c", "n": 2}.items()],
    ],
)
async def test_what_cannot_be_done_is_a_400_that_names_the_field(client, cluster, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        await client.responses.create(input="Hi", stream=True, extra_body=fields)
    assert raised.value.param == param and not cluster.generations


def user(text):
    return {"role": "user", "content": text}


def references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


def script_call(cluster, name, arguments):
    text = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>".encode()
    cluster.scripts = [[*([byte] for byte in text), [EOS]]]


async def checked_events(client, **fields):
    raw = await client.responses.with_raw_response.create(stream=True, **fields)
    lines = (await raw.http_response.aread()).decode().split("\n")
    return [EVENT.validate_json(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


async def test_references_give_the_prompt_that_their_items_give(client, cluster):
    cluster.scripts = [[b"<think>Hm</think>Sure." + CALL % b"Oslo", [EOS]]]
    asked = await client.responses.create(input="Hi", tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": asked.output[-1].call_id, "output": "Rain"}
    prompts = set()
    for items in (asked.output, references(asked), [{"id": item.id} for item in asked.output]):
        await client.responses.create(input=[user("Hi"), *items, result], tools=[WEATHER])
        prompts.add(prompt_of(cluster))
    (prompt,) = prompts
    assert "HmSure." in prompt and "Oslo" in prompt


async def test_only_the_key_that_stored_an_item_can_refer_to_it(client):
    kept = await client.responses.create(input="Hi")
    unstored = await client.responses.create(input="Hi", store=False)
    deleted = await client.responses.create(input="Hi")
    await client.responses.delete(deleted.id)
    attempts = [("sk-c", references(kept)), ("unused", references(unstored)), ("unused", references(deleted))]
    for key, items in [*attempts, ("unused", [{"id": "msg_1"}])]:
        with pytest.raises(openai.NotFoundError, match="finds no item") as raised:
            await client.with_options(api_key=key).responses.create(input=[user("Hi"), *items])
        assert raised.value.param == "input[1].id"


async def test_a_conversation_of_references_needs_only_its_last_response(client, cluster, monkeypatch):
    monkeypatch.setattr(stored, "MAX_REFERENCED_RESPONSES", 1)
    items = []
    for turn in "abc":
        cluster.scripts = [[turn.upper().encode(), [EOS]]]
        response = await client.responses.create(input=[*items, user(turn)])
        items += [user(turn), *references(response)]
    assert prompt_of(cluster) == "[user]a[assistant]A[user]b[assistant]B[user]c[assistant]"
    separate = await client.responses.create(input="Hi")
    with pytest.raises(openai.BadRequestError, match="at most 1 separate"):
        await client.responses.create(input=[*items, *references(separate)])


async def test_an_edited_copy_of_an_item_does_not_replace_it(client, cluster):
    first = await client.responses.create(input="Hi")
    edited = {"id": first.output[0].id, "role": "assistant", "content": "Edited"}
    second = await client.responses.create(input=[edited, user("Hi")])
    await client.responses.create(input=[*references(first), user("Hi"), *references(second)])
    assert "Edited" not in prompt_of(cluster)


async def test_references_count_towards_the_size_of_the_conversation(client, cluster, monkeypatch):
    cluster.scripts = [[b"x" * 400, [EOS]]]
    response = await client.responses.create(input="Hi")
    monkeypatch.setattr(stored, "MAX_BODY_BYTES", 2000)
    with pytest.raises(openai.APIStatusError, match="conversation is over") as raised:
        await client.responses.create(input=references(response) * 5)
    assert raised.value.status_code == 413


async def test_each_reference_counts_towards_the_keys_memory(client, cluster, monkeypatch):
    cluster.scripts = [[b"x" * 400, [EOS]]]
    response = await client.responses.create(input="Hi")
    reserved = []
    monkeypatch.setattr(RequestMemory, "reserve", lambda self, tenant, size, is_running: reserved.append(size))
    with pytest.raises(openai.BadRequestError, match="role"):
        await client.responses.create(input=[*references(response) * 1000, {"content": "Hi"}])
    assert sum(reserved) > 400 * 1000


async def test_another_router_finds_an_item_through_redis(client, cluster, model, tmp_path):
    async def get_model(name):
        return model

    async def create(accounts, items):
        async with serving(create_app(cluster, get_model, accounts=accounts)) as url:
            return await client.with_options(base_url=f"{url}/v1", api_key="sk-a").responses.create(input=items)

    with RedisServer(tmp_path) as redis:
        async with running_routers(tmp_path, redis.url) as routers:
            await connected(routers)
            first = await create(routers[0], "Hi")
            await create(routers[1], [user("Hi"), *references(first), user("Again")])
    assert prompt_of(cluster) == "[user]Hi[assistant]Hello[user]Again[assistant]"


async def test_leading_system_turns_become_one(client, cluster):
    items = [{"role": "developer", "content": "B"}, {"role": "system", "content": "C"}, user("Hi")]
    await client.responses.create(instructions="A", input=[*items, {"role": "system", "content": "D"}])
    assert prompt_of(cluster) == "[system]A\n\nB\n\nC[user]Hi[system]D[assistant]"


async def test_hosted_tools_are_passed_over_and_not_stored(client, cluster):
    hosted = [{"type": "web_search_preview_2025_03_11"}, {"type": "mcp", "server_label": "a", "authorization": "b"}]
    response = await client.responses.create(input="Hi", tools=[*hosted, WEATHER])
    assert prompt_of(cluster) == "(weather)[user]Hi[assistant]"
    assert [tool.type for tool in response.tools] == ["function"]


@pytest.mark.parametrize(("tools", "name", "namespace"), [([EDIT], "edit", None), ([NOTES], "notes__edit", "notes")])
async def test_a_custom_tool_is_called_with_plain_text(client, cluster, tools, name, namespace):
    text = 'say "é"\n'
    script_call(cluster, name, {"input": text})
    events = await checked_events(client, input="Hi", tools=tools)
    response = events[-1].response
    (call,) = response.output
    assert (call.type, call.name, call.namespace, call.input) == ("custom_tool_call", "edit", namespace, text)
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == text

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    rendered = json.dumps({"name": name, "arguments": {"input": text}}, ensure_ascii=False)
    for fields in ({"input": [user("Hi"), call, result]}, {"input": [result], "previous_response_id": response.id}):
        await client.responses.create(tools=tools, **fields)
        assert prompt_of(cluster).endswith(f"[assistant]{rendered}[tool]{call.call_id}Done[assistant]")


@pytest.mark.parametrize(
    ("arguments", "text"), [({"patch": "a"}, "a"), ({"input": "a", "line": 3}, "a"), ({"input": 1}, '{"input": 1}')]
)
async def test_a_sloppy_call_of_a_custom_tool_still_reaches_the_client(client, cluster, arguments, text):
    script_call(cluster, "edit", arguments)
    assert (await client.responses.create(input="Hi", tools=[EDIT])).output[0].input == text


@pytest.mark.parametrize("pattern", ['a"|[0-9]+', '^(a"|[0-9]+)$'])
async def test_a_custom_tools_regex_is_enforced(client, cluster, model, pattern):
    tool = EDIT | {"format": {"type": "grammar", "syntax": "regex", "definition": pattern}}
    await client.responses.create(input="Hi", tools=[tool], tool_choice={"type": "custom", "name": "edit"})
    tokenizer = LLTokenizer(model.tokenizer.to_str(), eos_token=EOS)

    def accepts(text):
        call = f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': {'input': text}})}\n</tool_call>"
        matcher = LLMatcher(tokenizer, cluster.last_request.rules.grammar, log_level=0)
        return matcher.consume_tokens(list(call.encode())) and matcher.is_accepting()

    assert [accepts(text) for text in ('a"', "12", "x12", 'a"x')] == [True, True, False, False]


def test_the_model_is_shown_a_lark_grammar_and_a_namespaces_description():
    tool = EDIT | {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}
    request = msgspec.convert({"tools": [NOTES | {"tools": [tool]}]}, ResponseRequest)
    (offered,) = Toolset(request).chat_tools
    assert all(text in offered.function.description for text in ("Edits.", 'start: "a"', "Notes."))


@pytest.mark.parametrize("chosen", [{"name": "weather"}, {"name": "notes.weather"}, {"namespace": "notes"}])
async def test_a_function_of_a_namespace_can_be_chosen(client, cluster, chosen):
    script_call(cluster, "notes__weather", {})
    choice = {"type": "function", "name": "weather"} | chosen
    (call,) = (await client.responses.create(input="Hi", tools=[NOTES], tool_choice=choice)).output
    assert (call.type, call.namespace, call.name) == ("function_call", "notes", "weather")
    assert "notes__weather" in cluster.last_request.rules.grammar


@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_only_allowed_tools_are_offered_and_called(client, cluster, mode):
    text = CALL % b"Oslo" + CALL.replace(b"weather", b"edit") % b"Rome"
    cluster.scripts = [[*([byte] for byte in text), [EOS]]]
    allowed = [{"type": "function", "name": "weather"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": mode, "tools": allowed}
    *_, last = await checked_events(client, input="Hi", tools=[EDIT, WEATHER], tool_choice=choice)
    assert prompt_of(cluster) == "(weather)[user]Hi[assistant]"
    assert [(call.name, call.arguments) for call in last.response.output] == [("weather", '{"city": "Oslo"}')]
    assert bool(cluster.last_request.rules.grammar) == (mode == "required")


@pytest.mark.parametrize(("max_output_tokens", "kept"), [(10, "cdef"), (200, "ef"), (None, "def")])
async def test_truncation_drops_no_more_of_the_oldest_turns_than_it_must(client, cluster, max_output_tokens, kept):
    items = [user(letter * 100) for letter in "abcdef"]
    asked = {"instructions": "S", "max_output_tokens": max_output_tokens, "truncation": "auto"}
    response = await client.responses.create(input=items, **asked)
    assert prompt_of(cluster) == "[system]S" + "".join(f"[user]{letter * 100}" for letter in kept) + "[assistant]"
    assert response.truncation == "auto"
    await client.responses.create(input=items[:2], **asked)
    assert prompt_of(cluster).count("[user]") == 2


async def test_truncation_keeps_the_task_and_each_result_with_its_call(client, cluster):
    items = [user("Old"), user("Task")]
    for letter in "abc":
        items.append({"type": "function_call", "call_id": letter, "name": "weather", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": letter, "output": letter * 200})
    await client.responses.create(input=items, tools=[WEATHER], truncation="auto")
    call = '{"name": "weather", "arguments": {}}'
    assert prompt_of(cluster) == f"(weather)[user]Task[assistant]{call}[tool]{'c' * 201}[assistant]"


@pytest.mark.parametrize("between", [[user("Hurry")], [{"type": "function_call", "call_id": "c", "name": "weather"}]])
async def test_truncation_keeps_no_late_result_without_its_call(client, cluster, between):
    def call(call_id, arguments):
        return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": arguments}

    def result(call_id, output):
        return {"type": "function_call_output", "call_id": call_id, "output": output}

    items = [user("Task"), call("a", "x" * 500), call("b", "{}"), result("a", "Early"), *between, result("b", "Late")]
    await client.responses.create(input=[*items, call("b", "{}"), result("b", "Last")], truncation="auto")
    assert "Late" not in prompt_of(cluster) and "Last" in prompt_of(cluster)


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("written", "text"),
    [(b"<think>t</think>t \xc3\xa9 <b" + CALL % b"Oslo", "t é <b"), (b"aacaab!", "aaca"), (b"a <", "a <")],
)
async def test_logprobs_are_those_of_the_text_alone(client, cluster, step, written, text):
    cluster.scripts = [[*(written[start : start + step] for start in range(0, len(written), step)), [EOS]]]
    asked = {"input": "Hi", "tools": [WEATHER], "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    asked["extra_body"] = {"stop": "ab"}
    whole = await client.responses.create(**asked)
    events = await checked_events(client, **asked)
    for response in (whole, events[-1].response):
        (part,) = [item.content[0] for item in response.output if item.type == "message"]
        assert part.text == text
        assert [(entry.bytes, entry.logprob) for entry in part.logprobs] == [([byte], -byte) for byte in text.encode()]
        assert [(top.token, top.logprob) for top in part.logprobs[0].top_logprobs] == [("A", -0.25), ("B", -0.5)]
    streamed = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
    assert [entry.logprob for entry in streamed] == [-byte for byte in text.encode()]
    assert (await client.responses.retrieve(whole.id)).output_text == text


async def test_one_key_cannot_read_continue_or_delete_anothers_response(client):
    response, other = await client.responses.create(input="Hi"), client.with_options(api_key="sk-c").responses
    for use in (other.retrieve, other.delete, lambda id: other.create(input="Hi", previous_response_id=id)):
        with pytest.raises(openai.NotFoundError):
            await use(response.id)
    assert (await client.responses.retrieve(response.id)).output_text == "Hello"


async def test_a_key_past_its_requests_gets_openais_429(client):
    ann = client.with_options(api_key="sk-a")
    for remaining, stream in (("1", False), ("0", True)):
        raw = await ann.responses.with_raw_response.create(input="Hi", stream=stream)
        await raw.http_response.aread()
        assert [raw.headers[f"x-ratelimit-{name}-requests"] for name in ("limit", "remaining")] == ["2", remaining]
    with pytest.raises(openai.RateLimitError, match="'ann' has 2 requests a minute") as raised:
        await ann.responses.create(input="Hi")
    assert (raised.value.code, raised.value.type) == ("rate_limit_exceeded", "requests")
    assert 20 < int(raised.value.response.headers["retry-after"]) <= 30
    assert (await ann.models.list()).data and (await client.responses.create(input="Hi")).output_text == "Hello"


async def test_prompt_and_answer_both_count_against_a_keys_tokens(client):
    limited = client.with_options(api_key="sk-b").responses
    spent = (await limited.create(input="Hi")).usage.total_tokens
    raw = await limited.with_raw_response.create(input="Hi")
    assert 30 - spent <= int(raw.headers["x-ratelimit-remaining-tokens"]) <= 32 - spent
    with pytest.raises(openai.RateLimitError, match="30 tokens a minute"):
        await limited.create(input="Hi")
