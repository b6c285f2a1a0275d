"""/v1/responses and the keys' limits, through the official client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.streams.generation import GenerationError, RulesError
from tests.router.api.scripted import serving
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model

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
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format"),
        ({"max_output_tokens": 10_000}, "max_output_tokens"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        *[
            ({name: value}, name)
            for name, value in {"background": True, "conversation": "c", "truncation": "auto", "n": 2}.items()
        ],
    ],
)
async def test_what_cannot_be_done_is_a_400_that_names_the_field(client, cluster, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        await client.responses.create(input="Hi", stream=True, extra_body=fields)
    assert raised.value.param == param and not cluster.generations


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
