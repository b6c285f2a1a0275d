"""Calls come back as each format's template wrote them, and grammars hold a model to that format."""

import functools
import json
import random

import msgspec
import pytest
from jsonschema import Draft202012Validator
from llguidance import LLMatcher, LLTokenizer

from pdserve.router.api.answering.structured import requested_grammar
from pdserve.router.api.parsing.schema import ChatRequest
from pdserve.router.text.grammars import xml_arguments
from pdserve.router.text.grammars.builder import AllowedCalls, answer_grammar, json_part
from pdserve.router.text.grammars.json_schema import arguments_schema
from pdserve.router.text.grammars.unions import rewrite_unions
from pdserve.router.text.output.output_text import OutputText
from pdserve.router.text.parsers import ANSWER_TAGS, TOOL_FORMATS, choose_format, harmony, mistral
from pdserve.router.text.parsers.answer_parser import AnswerMarkup
from pdserve.router.text.parsers.schemas import SchemaError
from pdserve.router.text.parsers.writing import write_calls
from tests.router.text.call_formats import FORMATS, PARAMETERS, SCHEMAS, format_model, random_calls, rendered_answer
from tests.router.text.families import tokens_of
from tests.router.text.test_formats import parse, pieces_of
from tests.router.text.tiny_tokenizers import EOS, VOCAB_SIZE

every_format = pytest.mark.parametrize("name", FORMATS)
xml_formats = pytest.mark.parametrize("name", ["glm45", "glm47", "qwen_xml"])
both_kinds_of_tag = pytest.mark.parametrize("special", [True, False])


def markup_of(name, schemas=SCHEMAS):
    reasoning = harmony.REASONING if name == "harmony" else None
    return AnswerMarkup(reasoning=reasoning, tools=FORMATS[name][0], tool_schemas=schemas)


def calls_in_tokens(model, markup, tokens):
    output = OutputText(model, [], stops=(), skip_special_tokens=True, markup=markup)
    delta = output.add([*tokens, EOS], "stop")
    assert (delta.text, delta.finish_reason) == ("", "tool_calls")
    return [(call.name, json.loads(call.arguments)) for call in delta.calls]


@functools.cache
def vocabulary(name, special):
    return LLTokenizer(
        format_model(name, special=special).tokenizer.to_str(), n_vocab=VOCAB_SIZE, eos_token=EOS, slices=[]
    )


def matcher_for(name, schemas, *, special=True, required=True, strict=True, text=None):
    functions = [(key, json_part(arguments_schema(schema), lenient=not strict)) for key, schema in schemas.items()]
    calls = AllowedCalls(functions=functions, required=required, parallel=True)
    parts = answer_grammar(text, calls, markup_of(name), format_model(name, special=special).tokenizer)
    for part in parts:
        rewrite_unions(part.get("json_schema", {}))  # The checker does this for a real request.
    matcher = LLMatcher(vocabulary(name, special), json.dumps({"grammars": parts}), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, model, text):
    copy = matcher.deep_copy()
    return copy.consume_tokens(tokens_of(model, text)) and copy.is_accepting()


def written(name, arguments, function="get"):
    return write_calls(FORMATS[name][0], [(function, arguments)], str)


@every_format
def test_random_calls_come_back_wherever_the_text_is_cut(name):
    chance = random.Random(name)
    model = format_model(name, special=True)
    assert model.tool_format is FORMATS[name][0]
    for _ in range(25):
        calls = random_calls(chance)
        content = chance.choice(["", "Let me look."])
        text = rendered_answer(model, calls, content)
        whole = parse(markup_of(name), text)
        assert whole == ("", content, [(function, json.dumps(value, ensure_ascii=False)) for function, value in calls])
        assert parse(markup_of(name), text, chance.sample(range(1, len(text)), len(text) // 4)) == whole


@every_format
def test_damaged_calls_are_read_the_same_wherever_they_are_cut(name):
    chance = random.Random(name)
    for _ in range(12):
        text = rendered_answer(format_model(name, special=True), random_calls(chance))
        start, end = sorted(chance.sample(range(1, len(text)), 2))
        damaged = text[:start] + chance.choice(["", text[end:]])
        assert parse(markup_of(name), damaged, range(1, len(damaged))) == parse(markup_of(name), damaged)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "harmony"])
def test_a_tag_that_is_only_mentioned_stays_text(name):
    text = f"Write {FORMATS[name][0].markers[0]} and then the name.\nLike {{this}}."
    assert parse(markup_of(name), text) == ("", text, [])


@every_format
@both_kinds_of_tag
def test_a_grammar_takes_what_the_template_writes_and_only_valid_arguments(name, special):
    model = format_model(name, special=special)
    calls = [("get_all", {"text": ' a "b"\n', "count": 3, "items": [1], "level": "1"}), ("get", {})]
    calls = calls if model.tool_format.parallel else calls[:1]
    text = rendered_answer(model, calls).removeprefix("<|python_tag|>")
    assert text == write_calls(model.tool_format, calls, str)
    assert calls_in_tokens(model, markup_of(name), tokens_of(model, text)) == calls
    for required in (True, False):
        matcher = matcher_for(name, {"get": PARAMETERS, "get_all": PARAMETERS}, special=special, required=required)
        assert accepts(matcher, model, text)
        for wrong in ({"count": "many"}, {"level": "low"}, {"other": 1}):
            assert not accepts(matcher, model, written(name, wrong))
        assert not accepts(matcher, model, written(name, {}, function="put"))
        header = "<|start|>assistant<|channel|>final<|message|>" if name == "harmony" else ""
        assert accepts(matcher, model, header + "No need.") is not required


BOUNDED = {
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 4},
        "size": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 9}, {"type": "string", "pattern": "^[0-9x]$"}]},
        "day": {"type": "string", "format": "date"},
        "point": {"$ref": "#/$defs/point"},
    },
    "required": ["code", "size"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "array", "items": {"$ref": "#/$defs/bit"}, "maxItems": 2}, "bit": {"enum": [0, "1"]}},
}


@every_format
@both_kinds_of_tag
def test_a_model_that_picks_tokens_at_random_makes_valid_calls(name, special):
    chance = random.Random(name)
    start = matcher_for(name, {"get": BOUNDED}, special=special)
    for _ in range(3):
        matcher = start.deep_copy()
        tokens = []
        while not (matcher.is_accepting() and (matcher.is_stopped() or chance.random() < 0.8)):
            options = [token for token, is_open in enumerate(matcher.compute_logit_bias()) if is_open and token != EOS]
            if not options:
                break
            tokens.append(chance.choice(options))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        while tokens[0] == ord("\n"):
            tokens.pop(0)
        model = format_model(name, special=special)
        for _, arguments in calls_in_tokens(model, markup_of(name, {"get": BOUNDED}), tokens):
            Draft202012Validator(BOUNDED).validate(arguments)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'on': [True, None]}", {"on": [True, None]}),
        ({"type": "array"}, "[open('f')]", "[open('f')]"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"allOf": [{"$ref": "#/properties/b"}]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": "STRING"}, "12", "12"),
        ({"type": "str"}, "true", "true"),
        ({"type": "array"}, '["</parameter>\\"</arg_value>", "\'"]', ['</parameter>"</arg_value>', "'"]),
        ({"type": "array"}, "['5\" nail']", ['5" nail']),
        ("sloppy", "word", "word"),
        ({"type": [{}], "enum": 3, "anyOf": "x"}, "1", 1),
    ],
)
@xml_formats
def test_an_xml_argument_takes_its_type_from_the_schema(name, schema, text, value):
    markup = markup_of(name, {"get": {"properties": {"a": schema, "b": {"type": "string"}}}})
    _, _, [(_, arguments)] = parse(markup, written(name, {"a": text}))
    assert arguments == json.dumps({"a": value})


@xml_formats
def test_an_xml_string_is_streamed_and_stays_open_if_it_is_cut_off(name):
    text = written(name, {"text": "abcdef"}).partition("def")[0]
    pieces = [call.arguments for delta in pieces_of(markup_of(name), text, range(1, len(text))) for call in delta.calls]
    assert "".join(pieces) == '{"text": "abc'
    assert pieces[-2:] == ["b", "c"]


def one(schema):
    return {"properties": {"a": schema}}


TAGGED = {"anyOf": [{"properties": {"kind": {"const": kind}, kind: {"type": "integer"}}} for kind in "xy"]}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({**one({}), "required": ["a"]}, {"a": "x"}, {}),
        (one({"type": "string"}), {"a": ""}, {"a": "x</arg_value></parameter>"}),
        (one({"type": "string", "pattern": "b+"}), {"a": "abc"}, {"a": "ac"}),
        (one({"type": "string", "pattern": "^a$|^b/$"}), {"a": "b/"}, {"a": "ab"}),
        ({"additionalProperties": {"type": "integer"}}, {"any key": 1, "b": 2}, {"b": "x"}),
        ({**one({"type": "null"}), "additionalProperties": True}, {"ab": "x"}, {"a": "x"}),
        ({"$ref": "#/$defs/a", "$defs": {"a": one({"type": "integer"})}}, {"a": 1}, {"a": "x"}),
        (one({"type": "array", "items": {"$ref": "#"}}), {"a": [{"a": []}]}, {"a": [{"a": 1}]}),
        ({"oneOf": TAGGED["anyOf"]}, {"kind": "x"}, {}),
        (one({"type": "string", "nullable": True}), {"a": "x"}, {"a": None}),
        (one({"properties": {"$defs": {"type": "integer"}}}), {"a": {"$defs": 1}}, {"a": {"$defs": "x"}}),
        ({**TAGGED, "required": ["kind"]}, {"kind": "y", "y": 1}, {"kind": "y", "y": "z"}),
        *[
            (one({"type": "string", "format": string_format}), {"a": valid}, {"a": invalid})
            for string_format, valid, invalid in [
                ("date-time", "2024-02-29T23:59:01.5+01:00", "2024-02-30T23:59:01Z"),
                ("duration", "P1DT2H", "P"),
                ("email", "a.b@example.org", "a@"),
                ("ipv4", "10.0.0.255", "10.0.0.256"),
                ("ipv6", "fe80::1", "1::2::3"),
                ("uri", "https://example.org/a?b=%20#c", "a b"),
                ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
            ]
        ],
    ],
)
@pytest.mark.parametrize("name", ["glm47", "qwen_xml"])
def test_a_schema_is_enforced_on_xml_arguments(name, schema, valid, invalid):
    special = name == "glm47"
    matcher = matcher_for(name, {"get": schema}, special=special)
    assert accepts(matcher, format_model(name, special=special), written(name, valid))
    assert not accepts(matcher, format_model(name, special=special), written(name, invalid))


@pytest.mark.parametrize(
    "schema",
    [
        {"minProperties": 1},
        {"type": "string"},
        one({"$ref": "#/properties/a"}),
        {**one({"$ref": "#n"}), "$defs": {"n": {"$anchor": "n", "type": "integer"}}},
        {"properties": {"List<int>": {}}},
        one({"enum": list(range(2000)), "anyOf": [{}] * 500}),
    ],
)
def test_what_xml_cannot_enforce_is_refused_only_in_a_strict_tool(schema):
    with pytest.raises(SchemaError):
        matcher_for("glm47", {"get": schema})
    matcher = matcher_for("glm47", {"get": schema}, strict=False)
    assert accepts(matcher, format_model("glm47", special=True), written("glm47", {"a": 1}))


@xml_formats
@both_kinds_of_tag
def test_in_a_union_with_a_string_every_type_can_be_written(name, special):
    model = format_model(name, special=special)
    for schema, values in [
        ({"type": ["string", "null"]}, [None, "nullable", "[x]"]),
        ({"type": ["string", "integer"]}, [12, "12 apples"]),
        ({}, [1.5, True, None, [1], {"a": 1}, "x"]),
    ]:
        matcher = matcher_for(name, {"get": one(schema)}, special=special)
        assert [value for value in values if accepts(matcher, model, written(name, {"a": value}))] == values


def test_the_work_on_all_xml_arguments_together_is_limited(monkeypatch):
    monkeypatch.setattr(xml_arguments, "_MAX_STEPS", 200)
    arguments = {f"key{index}": {"$ref": "#/$defs/none"} for index in range(10)}
    schema = {"properties": arguments, "$defs": {"none": {"anyOf": [False] * 50}}}
    with pytest.raises(SchemaError, match="in all"):
        matcher_for("glm47", {"get": schema})
    matcher = matcher_for("glm47", {"get": schema}, strict=False)
    assert accepts(matcher, format_model("glm47", special=True), written("glm47", {"a": 1}))


@pytest.mark.parametrize(("name", "function"), [("harmony", "get all"), ("qwen_xml", "a>b"), ("mistral", "a[0]")])
def test_a_forced_call_is_refused_if_the_format_would_change_its_name(name, function):
    with pytest.raises(SchemaError, match="cannot be named"):
        matcher_for(name, {function: {}})
    matcher = matcher_for(name, {"files/get": {}})
    assert accepts(matcher, format_model(name, special=True), written(name, {}, function="files/get"))


def test_a_message_that_harmony_continues_gets_no_second_header():
    model = format_model("harmony", special=True)
    fields = {"messages": [{"role": "assistant", "content": ""}], "guided_json": {"type": "integer"}}
    request = msgspec.convert({**fields, "continue_final_message": True}, ChatRequest)
    parts = requested_grammar(request, model, markup_of("harmony")).parts
    matcher = LLMatcher(vocabulary("harmony", True), json.dumps({"grammars": parts}), log_level=0)
    assert accepts(matcher, model, "12")


def test_a_pattern_that_does_not_compile_is_passed_over_in_a_tool_that_is_not_strict():
    matcher = matcher_for("glm47", {"get": one({"type": "string", "pattern": "^(?!x)"})}, strict=False)
    assert accepts(matcher, format_model("glm47", special=True), written("glm47", {"a": "y"}))


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("harmony", ANALYSIS + "<|channel|>final<|message|> Hi\n<|return|>", ("Hm.", " Hi\n", [])),
        ("harmony", ANALYSIS + "<|channel|>fin", ("Hm.", "", [])),
        ("harmony", "the rest of a message", ("", "the rest of a message", [])),
        ("harmony", " to=functions.get<|channel|>commentary json<|message|>{}<|call|>", ("", "", [("get", "{}")])),
        ("harmony", ANALYSIS + '<|channel|>analysis to=functions.get<|message|>{"a', ("Hm.", "", [("get", '{"a')])),
        ("harmony", "<|channel|>analysis to=python<|message|>f(1, 2)<|call|>", ("", "", [("python", "f(1, 2)")])),
        ("mistral", "[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]get{}", ("", "", [("get", "{}")] * 2)),
        ("mistral", '[TOOL_CALLS] [{"name": "get", "arguments": {}, "id": "a"}]', ("", "", [("get", "{}")])),
        (
            "qwen_xml",
            "<tool_call><function=get><parameter=count>1</parameter></tool_call>Done.",
            ("", "Done.", [("get", '{"count": 1}')]),
        ),
    ],
)
def test_the_other_ways_in_which_models_write_are_read(name, text, expected):
    assert parse(markup_of(name), text) == expected
    assert parse(markup_of(name), text, range(1, len(text))) == expected


def test_harmonys_text_under_a_schema_has_its_header():
    model = format_model("harmony", special=True)
    matcher = matcher_for("harmony", {"get": {}}, required=False, text=json_part({"type": "integer"}))
    assert accepts(matcher, model, "<|start|>assistant<|channel|>final<|message|>12")
    assert not accepts(matcher, model, "12")


def test_harmonys_call_tag_ends_an_answer_and_no_history_can_spell_its_tags():
    model = format_model("harmony", special=True)
    assert model.tokenizer.token_to_id("<|call|>") in model.eos_token_ids
    assert ANSWER_TAGS.isdisjoint(harmony.REASONING.markers)


def test_one_name_stands_for_both_of_mistrals_formats():
    for name, tool_format in (("mistral", mistral.TOOLS), ("mistral_list", mistral.LISTED_TOOLS)):
        assert choose_format(TOOL_FORMATS, "mistral", FORMATS[name][1], "--tool-call-parser") is tool_format


HISTORY = [
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": f"call_{name}", "function": {"name": name, "arguments": {}}} for name in "fg"],
    },
    {"role": "tool", "tool_call_id": "call_g", "content": "from g"},
    {"role": "tool", "tool_call_id": "call_f", "content": "from f"},
]


@pytest.mark.parametrize(
    ("name", "ids"), [("kimi", ["functions.f:0", "functions.g:1"]), ("mistral", ["call00000", "call00001"])]
)
def test_a_historys_ids_take_the_form_that_the_model_knows(name, ids):
    answer, *results = format_model(name, special=True).fit_history(HISTORY)
    assert [call["id"] for call in answer["tool_calls"]] == ids
    assert [result["tool_call_id"] for result in results] == ids[::-1]


def test_in_harmonys_history_each_result_follows_its_own_call():
    turns = format_model("harmony", special=True).fit_history(HISTORY)
    shown = [turn["content"] or [call["id"] for call in turn["tool_calls"]] for turn in turns]
    assert shown == [["call_g"], "from g", ["call_f"], "from f"]
    assert turns[0]["thinking"] == "Hm.\n\nWait."
