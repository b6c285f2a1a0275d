"""Grammars. A model that picks at random among the tokens that llguidance allows must give a valid answer."""

import asyncio
import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from tests.router.api.scripted import soon
from tests.router.text.families import family_model, tokens_of
from tests.router.text.tiny_tokenizers import EOS, VOCAB_SIZE

CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "ok": {"type": "boolean"}},
    "required": ["size", "ok"],
    "$defs": {"size": {"enum": ["S", "é"]}},
}
CLOSED = {**SCHEMA, "additionalProperties": False}
OBJECT = r'\{"size": "(S|é)", "ok": (true|false)\}'
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": 'get "all"'}},
]
STRICT = [{"type": "function", "function": {**tool["function"], "strict": True}} for tool in TOOLS]
UNIQUE = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
EVERY_FORMAT = [(family, "added") for family in ("qwen", "ernie", "unknown")] + [
    ("llama", "special"),
    ("plain", "text"),
]


@pytest.fixture
def guided(http, cluster, served):
    """Answers a chat with `reasoning`, then with `start` under the request's grammar, and then at random."""
    chance = random.Random(0)

    async def guided(fields, start="", reasoning=""):
        cluster.scripts, cluster.context_tokens = [[]], 5000
        cluster.started.clear()
        call = asyncio.ensure_future(http.post(CHAT, json={"messages": HI, **fields}))
        await soon(cluster.started)
        model, generation = served.model, cluster.generations[-1]
        vocabulary = LLTokenizer(model.tokenizer.to_str(), n_vocab=VOCAB_SIZE, eos_token=EOS, slices=[])
        matcher, tokens = LLMatcher(vocabulary, generation.request.rules.grammar, log_level=0), tokens_of(model, start)
        allowed = matcher.consume_tokens(tokens)
        while allowed and tokens[-1:] != [EOS]:
            options = [token for token, open_ in enumerate(matcher.compute_logit_bias()) if open_]
            tokens.append(EOS if EOS in options and chance.random() < 0.5 else chance.choice(options))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        generation.steps.put_nowait([*tokens_of(model, reasoning), *tokens, EOS])
        choice = (await (await call).json())["choices"][0]
        return choice["message"] if allowed else None

    return guided


def use(served, family, markers):
    """Returns the reasoning that its answers begin with."""
    served.model = family_model(family, markers)
    return {"qwen": "<think>a</think>", "ernie": "a</think>"}.get(family, "")


def written(family, arguments):
    if family == "llama":
        return f'{{"name": "get", "parameters": {arguments}}}'
    return f'<tool_call>\n{{"name": "get", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CLOSED}}}, OBJECT),
        ({"guided_json": CLOSED, "response_format": {"type": "json_object"}, "ignore_eos": True}, OBJECT),
        ({"guided_json": json.dumps(CLOSED)}, OBJECT),
        ({"structured_outputs": {"json": CLOSED}}, OBJECT),
        ({"guided_regex": r" \d/\d{2}"}, " [0-9]/[0-9]{2}"),
        ({"structured_outputs": {"regex": "a\nb?"}}, "a\nb?"),
        ({"guided_choice": ["yes", 'n"o\\', "🌍\x7f", "yes!"]}, r'yes!?|n"o\\|🌍\x7f'),
        ({"structured_outputs": {"choice": ["a"]}}, "a"),
        ({"guided_grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"structured_outputs": {"grammar": 'start: "a" B\nB: /b{2}/'}}, "abb"),
        ({"guided_grammar": '?start: "<[999]>" DIGIT /a\\/<[999]>/ <[98]>\n%import common.DIGIT'}, r"<\[999]>\da/<9>b"),
    ],
)
async def test_every_way_to_ask_for_a_form_gives_that_form_after_any_reasoning(guided, served, fields, pattern):
    for family in ("plain", "qwen"):
        reasoning = use(served, family, "added")
        for _ in range(4):
            assert re.fullmatch(pattern, (await guided(fields, reasoning=reasoning))["content"])


@pytest.mark.parametrize("fields", [{"response_format": {"type": "json_object"}}, {"guided_json_object": True}])
async def test_json_mode_takes_any_object_and_nothing_else(guided, fields):
    assert (await guided(fields, '{"a": [1, {}]}'))["content"] == '{"a": [1, {}]}'
    assert await guided(fields, "[") is None
    assert await guided(fields, "{\n\n") is None
    assert await guided({**fields, "guided_whitespace_pattern": r"\n+"}, "{\n\n}")


@pytest.mark.parametrize(("family", "markers"), EVERY_FORMAT)
async def test_a_required_or_named_call_is_valid_whatever_the_model_wants(guided, served, family, markers):
    reasoning, seen = use(served, family, markers), set()
    for choice, parallel in [("required", True)] * 12 + [("required", False), (TOOLS[0], True)] * 3:
        fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": parallel}
        message = await guided(fields, reasoning=reasoning)
        calls = [call["function"] for call in message["tool_calls"]]
        assert message["content"] is None
        assert all(re.fullmatch(OBJECT if call["name"] == "get" else "{}", call["arguments"]) for call in calls)
        assert len(calls) == 1 or (choice == "required" and parallel)
        assert choice == "required" or calls[0]["name"] == "get"
        seen |= {min(len(calls), 2), *(call["name"] for call in calls)}
    assert seen == {1, "get", 'get "all"', *([] if family in ("llama", "plain") else [2])}


@pytest.mark.parametrize(("family", "markers"), [each for each in EVERY_FORMAT if each[0] != "unknown"])
async def test_a_strict_tool_leaves_the_choice_free_but_not_the_arguments(guided, served, family, markers):
    reasoning, fields = use(served, family, markers), {"tools": STRICT}
    assert (await guided(fields, "No need.", reasoning))["content"].startswith("No need.")
    assert await guided(fields, written(family, '{"size": "XL"}'), reasoning) is None
    before = "" if family == "llama" else "Wait.\n"
    message = await guided(fields, before + written(family, '{"size": "S", "ok": true}'), reasoning)
    assert message["tool_calls"][0]["function"] == {"name": "get", "arguments": '{"size": "S", "ok": true}'}


@pytest.mark.parametrize(("family", "markers"), [("qwen", "added"), ("llama", "special"), ("plain", "text")])
async def test_with_tools_and_a_schema_the_answer_is_either_a_call_or_fits(guided, served, family, markers):
    reasoning, fields = use(served, family, markers), {"tools": TOOLS, "guided_json": CLOSED}
    assert (await guided(fields, written(family, '{"a": 1}'), reasoning))["tool_calls"][0]["function"]["name"] == "get"
    assert re.fullmatch(OBJECT, (await guided(fields, '{"s', reasoning))["content"])
    assert await guided(fields, "Hello", reasoning) is None


async def test_keywords_that_rule_nothing_out_are_no_obstacle(guided):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"$ref": "#/$defs/path"}}
    properties = {"format": {"anyOf": [record]}, "on": {"type": "string", "format": "date"}}
    properties["same"] = {"const": {"format": "a"}}
    schema = {"properties": properties, "$defs": {"path": {"type": "string", "format": "path"}}}
    text = '{"format": {"a": "b"}, "on": "2024-02-01", "same": {"format": "a"}}'
    assert (await guided({"guided_json": schema}, text))["content"] == text
    for wrong in ('{"format": {"a": 1', '{"on": "x'):
        assert await guided({"guided_json": schema}, wrong) is None


async def test_a_tool_that_is_not_strict_is_held_to_as_much_of_its_schema_as_can_be(guided):
    fields = {"tools": [{"function": {"name": "get", "parameters": UNIQUE}}], "tool_choice": "required"}
    assert (await guided(fields, written("plain", '{"tags": [1]}')))["tool_calls"]
    assert await guided(fields, written("plain", '{"tags": 1}')) is None


def chain_of_references(length):
    links = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}


async def test_a_bad_grammar_is_a_400_that_names_its_field_and_cause(http, cluster):
    broken_tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "thing"}, "strict": True}}
    for field, value, cause in [
        ("guided_json", {"type": "thing"}, "Invalid type: thing"),
        ("guided_json", {"type": "string", "minLength": 3, "maxLength": 1}, "Unsatisfiable"),
        ("guided_json", {"$ref": "#/nowhere"}, "nowhere"),
        ("guided_json", "{", "not a JSON schema"),
        ("guided_json", '{"a":' * 100 + "1" + "}" * 100, "nested too deeply"),
        ("guided_json", {"const": "a" * MAX_GRAMMAR_BYTES}, f"limit of {MAX_GRAMMAR_BYTES}"),
        ("guided_json", chain_of_references(4000), "too deep"),  # This one kills the process that compiles it.
        ("guided_regex", "(", "regex"),
        ("guided_grammar", "start: missing", "missing"),
        ("guided_grammar", "no grammar", "cannot be used"),
        ("guided_grammar", f'start: "a" <[5,7-{VOCAB_SIZE}]>', "outside the model's vocabulary"),
        ("guided_json", UNIQUE, "uniqueItems"),
        ("tools", [{"function": {"name": "f", "parameters": UNIQUE, "strict": True}}], "uniqueItems"),
        ("guided_choice", [], "length"),
        ("response_format", {"type": "json_schema"}, "required"),
        ("response_format", {"type": "structural_tag"}, "structural_tag"),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, "cannot be combined"),
        ("structured_outputs", {"structural_tag": "{}"}, "structural_tag"),
        ("tools", [broken_tool], "Invalid type: thing"),
    ]:
        required = {"tool_choice": "required"} if field == "tools" else {}
        response = await http.post(CHAT, json={"messages": HI, "stream": True, field: value, **required})
        error = (await response.json())["error"]
        assert (response.status, error["param"][: len(field)]) == (400, field)
        assert cause in error["message"]
    assert not cluster.generations


async def test_large_real_schemas_are_within_the_limits(http):
    wide = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(500)}}
    for schema in (wide, chain_of_references(50), {"enum": [f"v{i}" for i in range(5000)]}):
        assert (await http.post(CHAT, json={"messages": HI, "guided_json": schema})).status == 200
