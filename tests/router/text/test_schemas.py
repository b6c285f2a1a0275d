"""Schemas as generators and authors of tools write them are enforced, passed over in part, or refused by name."""

import json
from typing import Annotated, Literal

import msgspec
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.api.answering.prompts import prompts_for
from pdserve.router.api.answering.structured import requested_grammar
from pdserve.router.api.parsing.schema import ChatRequest
from pdserve.router.text.grammars.builder import json_part
from pdserve.router.text.grammars.checker import GrammarError, check_grammar
from pdserve.router.text.grammars.json_schema import arguments_schema
from tests.router.text.call_formats import format_model, rendered_answer
from tests.router.text.families import tokens_of
from tests.router.text.tiny_tokenizers import EOS, VOCAB_SIZE, byte_level_tokenizer

VOCABULARY = LLTokenizer(byte_level_tokenizer().to_str(), n_vocab=VOCAB_SIZE, eos_token=EOS, slices=[])


async def acceptor(schema, *, lenient=False):
    grammar = await check_grammar([json_part(arguments_schema(schema), lenient=lenient)])

    def accepts(value):
        matcher = LLMatcher(VOCABULARY, grammar, log_level=0)
        return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()

    return accepts


def with_x(schema, **root):
    return {"properties": {"x": schema, "n": {"type": "integer"}}, "required": ["x", "n"], **root}


class Circle(BaseModel):
    kind: Literal["shape"] = "shape"
    shape: Literal["circle"] = "circle"
    radius: int


class Square(BaseModel):
    kind: Literal["shape"] = "shape"
    shape: Literal["square", "box"] = "square"
    side: int


class Group(BaseModel):
    kind: Literal["group"] = "group"
    members: list[
        Annotated["Annotated[Circle | Square, Field(discriminator='shape')] | Group", Field(discriminator="kind")]
    ] = Field(description="What the group holds.")


@pytest.mark.parametrize("lenient", [False, True])
async def test_pydantics_nested_and_recursive_unions_are_enforced_by_their_tags(lenient):
    accepts = await acceptor(Group.model_json_schema(), lenient=lenient)
    inner = Group(members=[Square(shape="box", side=2)])
    assert accepts(Group(members=[Circle(radius=1), inner]).model_dump())
    for wrong in ({"kind": "shape", "shape": "circle", "side": 1}, {"kind": "shape", "radius": 1}, {"members": []}):
        assert not accepts({"kind": "group", "members": [wrong]})


def closed(name):
    return {"type": "object", "properties": {name: {}}, "required": [name], "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "definitions", "right", "wrong"),
    [
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}, {"a": closed("a")}, None, {"b": 1}),
        ({"oneOf": [{"$ref": "#/$defs/a"}, closed("b")]}, {"a": closed("a")}, {"b": 1}, {"a": 1, "b": 1}),
        ({"$ref": "#/$defs/a"}, {"a": {"type": "array", "items": {"$ref": "#/$defs/a", "type": "array"}}}, [[]], [1]),
        ({"$ref": "#/$defs/Page[Item]"}, {"Page[Item]": {"type": "string"}}, "a", 1),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, {}, "a", 1),
        ({"type": "number", "maximum": 1.7976931348623157e308}, {}, 1.5, "a"),
    ],
)
async def test_what_generators_write_is_enforced(schema, definitions, right, wrong):
    accepts = await acceptor(with_x(schema, **{"$defs": definitions}))
    assert accepts({"x": right, "n": 1})
    assert not accepts({"x": wrong, "n": 1})


# Each has a faulty schema, a value that fits what is left of it, and words of the refusal.
FAULTS = [
    ({"type": "string", "pattern": "^(?!a)"}, "a", "#/properties/x/pattern"),
    ({"type": "string", "pattern": "("}, "a", "#/properties/x/pattern"),
    ({"type": "array", "uniqueItems": True}, [1, 1], "#/properties/x/uniqueItems"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "#/properties/x/oneOf"),
    ({"oneOf": [{"properties": {"k": {"enum": [1, 2]}}}, {"properties": {"k": {"const": 2}}}]}, {}, "oneOf"),
    ({"type": "Str"}, "a", "#/properties/x/type"),
    ({"type": "any"}, [1], "#/properties/x/type"),
    ({"type": "string", "minLength": "3"}, "a", "#/properties/x/minLength"),
    ({"type": "string", "minLength": 3, "maxLength": 1}, "abc", "'x' is unsatisfiable"),
    ({"type": "object", "required": True}, {}, "#/properties/x/required"),
    ({"type": "object", "properties": []}, {}, "#/properties/x/properties"),
    ({"type": "array", "items": "string"}, ["a"], "#/properties/x/items"),
    ({"type": "integer", "enum": ["1"]}, 1, "nsatisfiable"),
    ({"enum": []}, 1, "nsatisfiable"),
    ({"$ref": "#/$defs/missing"}, 1, "missing"),
    ({"allOf": [{"type": "string"}, {"type": "integer"}]}, 1, "nsatisfiable"),
    ("string", "a", "#/properties"),
    (None, 1, "#/properties"),
]


@pytest.mark.parametrize(("schema", "value", "named"), FAULTS)
async def test_a_fault_is_refused_by_name_or_passed_over_alone(schema, value, named):
    with pytest.raises(GrammarError) as refusal:
        await acceptor(with_x(schema))
    assert named in str(refusal.value)
    accepts = await acceptor(with_x(schema), lenient=True)
    assert accepts({"x": value, "n": 1})
    assert not accepts({"x": value, "n": "one"})


@pytest.mark.parametrize("root", [{"type": "dict"}, {"type": "string"}, {"type": None}, {"$schema": "x"}, {"$id": " "}])
async def test_a_sloppy_root_is_still_an_object_with_its_properties(root):
    accepts = await acceptor(with_x({"type": "str", "nullable": True}, **root), lenient=True)
    assert accepts({"x": None, "n": 1})
    assert not accepts({"x": 1, "n": 1})
    assert not accepts("a")


async def test_a_lenient_schema_over_the_limit_is_any_object():
    accepts = await acceptor(with_x({"const": "a" * MAX_GRAMMAR_BYTES}), lenient=True)
    assert accepts({"y": 1})
    assert not accepts([])


async def test_a_client_cannot_make_a_strict_schema_lenient():
    with pytest.raises(GrammarError, match="uniqueItems"):
        await acceptor(with_x({"uniqueItems": True}, **{"x-guidance": {"lenient": True}}))


@pytest.mark.parametrize("name", ["hermes", "glm47"])
async def test_a_call_can_be_made_of_a_tool_with_every_fault(name):
    model = format_model(name, special=True)
    properties = {f"x{index}": schema for index, (schema, _, _) in enumerate(FAULTS)}
    tool = {"function": {"name": "f", "parameters": {"properties": {**properties, "n": {"type": "integer"}}}}}
    fields = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": "required"}
    request = msgspec.convert(fields, ChatRequest)
    grammar = await requested_grammar(request, model, prompts_for(request, model).markup).compile()
    vocabulary = LLTokenizer(model.tokenizer.to_str(), n_vocab=VOCAB_SIZE, eos_token=EOS, slices=[])
    for value, is_allowed in ((1, True), ("one", False)):
        tokens = tokens_of(model, rendered_answer(model, [("f", {"x0": "a", "n": value})]))
        assert LLMatcher(vocabulary, grammar, log_level=0).consume_tokens(tokens) == is_allowed
