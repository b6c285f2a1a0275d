"""Finds the grammar that a request asks for, in any of the fields that clients use for structured output."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from pdserve.router.api.answering.prompts import check_in_vocabulary
from pdserve.router.api.answering.tools import enforced_calls
from pdserve.router.api.errors import invalid
from pdserve.router.api.parsing.body import check_structure
from pdserve.router.api.parsing.schema import ChatRequest, TextRequest
from pdserve.router.text.grammars.builder import (
    answer_grammar,
    choice_part,
    json_part,
    largest_token_id,
    lark_part,
    regex_part,
)
from pdserve.router.text.grammars.checker import GrammarError, check_grammar
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.grammars.structural_tag import StructuralTagError, structural_tag_parts
from pdserve.router.text.model import ServedModel
from pdserve.router.text.parsers.answer_parser import AnswerMarkup
from pdserve.router.text.parsers.schemas import SchemaError

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class RequestedGrammar:
    params: list[str]  # The request fields that the grammar comes from.
    parts: list[Json]

    async def compile(self) -> str:
        """Returns the grammar as a node takes it, or raises a 400."""
        try:
            return await check_grammar(self.parts)
        except GrammarError as error:
            also = "".join(f", together with {param}," for param in self.params[1:])
            raise invalid(self.params[0], f"the grammar for this{also} cannot be used: {error}") from None


def requested_grammar(request: TextRequest, model: ServedModel, markup: AnswerMarkup | None) -> RequestedGrammar | None:
    constraints = {param: [part] for param, part in _text_constraints(request, model)}
    constraints |= _structural_tags(request, model)
    params = list(constraints)
    if len(params) > 1:
        raise invalid(params[1], f"cannot be combined with {params[0]}")
    text_parts = constraints[params[0]] if params else []

    calls = None
    if isinstance(request, ChatRequest):
        calls = enforced_calls(request, model, text_is_constrained=bool(text_parts))
    if calls and calls.required:
        # An answer that must be a call has no text to constrain.
        text_parts = []
        params = []
    if calls:
        params.append("tools")
    if not params:
        return None

    if not model.eos_token_ids and not request.stop_token_ids:
        raise invalid(params[0], "this model has no EOS token to end with, so stop_token_ids is needed")
    text_part = text_parts[0] if text_parts else None
    try:
        parts = answer_grammar(text_part, calls, _markup_for_grammar(request, markup), model.tokenizer)
    except SchemaError as error:
        raise invalid("tools", f"the grammar for this cannot be used: {error}") from None
    return RequestedGrammar(params=params, parts=parts + text_parts[1:])


def _markup_for_grammar(request: TextRequest, markup: AnswerMarkup | None) -> AnswerMarkup:
    if markup is None:
        return AnswerMarkup()
    is_continued = isinstance(request, ChatRequest) and request.continue_final_message
    if is_continued and markup.reasoning and markup.reasoning.before_text and not markup.reasoning_is_open:
        # The prompt has already written the header of the message that the answer continues.
        return replace(markup, reasoning=None)
    return markup


def _text_constraints(request: TextRequest, model: ServedModel) -> Iterator[tuple[str, Json]]:
    """Yields each field that constrains the answer's text, with its part of the grammar."""
    structured = request.structured_outputs
    whitespace = structured.whitespace_pattern or request.guided_whitespace_pattern
    for param, schema in _json_schemas(request).items():
        parsed = _parse_object(schema, param, "a JSON schema") if isinstance(schema, str) else schema
        yield param, json_part(parsed, whitespace)

    patterns = {
        "structured_outputs.regex": structured.regex,
        "guided_regex": request.guided_regex,
        "regex": request.regex,
    }
    for param, pattern in patterns.items():
        if pattern:
            yield param, regex_part(pattern)

    choice_lists = {"structured_outputs.choice": structured.choice, "guided_choice": request.guided_choice}
    for param, choices in choice_lists.items():
        if choices:
            yield param, choice_part(choices)

    grammars = {
        "structured_outputs.grammar": structured.grammar,
        "guided_grammar": request.guided_grammar,
        "ebnf": request.ebnf,
        "grammar": request.grammar,
    }
    for param, grammar in grammars.items():
        if grammar:
            check_in_vocabulary(largest_token_id(grammar), model, param)
            yield param, lark_part(grammar)


def _json_schemas(request: TextRequest) -> dict[str, Json | str]:
    """Returns the JSON schemas that the request gives, by their fields."""
    structured = request.structured_outputs
    candidates: dict[str, Json | str | None] = {
        "structured_outputs.json": structured.json,
        "structured_outputs.json_object": _ANY_OBJECT if structured.json_object else None,
        "guided_json": request.guided_json,
        "guided_json_object": _ANY_OBJECT if request.guided_json_object else None,
        "json_schema": request.json_schema,
    }
    schemas = {param: schema for param, schema in candidates.items() if schema is not None and schema != ""}
    response_format = request.response_format
    if response_format and response_format.type in ("json_object", "json_schema"):
        if response_format.json_schema is not None:
            schemas["response_format"] = response_format.json_schema.schema
        elif response_format.schema is not None:
            schemas["response_format"] = response_format.schema
        elif response_format.type == "json_schema":
            raise invalid("response_format.json_schema", "this field is required")
        elif not schemas:
            # Clients also send `json_object` together with a schema in another field. Then that schema wins.
            schemas["response_format"] = _ANY_OBJECT
    return schemas


def _structural_tags(request: TextRequest, model: ServedModel) -> dict[str, list[Json]]:
    """Returns the parts of the grammar for each field that has a structural tag."""
    tags = {
        "structured_outputs.structural_tag": request.structured_outputs.structural_tag,
        "structural_tag": request.structural_tag,
    }
    if request.response_format and request.response_format.type == "structural_tag":
        tags["response_format"] = msgspec.structs.asdict(request.response_format)
    return {param: _structural_tag(tag, model, param) for param, tag in tags.items() if tag}


def _structural_tag(tag: Json | str, model: ServedModel, param: str) -> list[Json]:
    def check_lark(grammar: str) -> None:
        check_in_vocabulary(largest_token_id(grammar), model, param)

    parsed = _parse_object(tag, param, "a JSON object") if isinstance(tag, str) else tag
    try:
        return structural_tag_parts(parsed, model.tokenizer, check_lark)
    except StructuralTagError as error:
        raise invalid(param, str(error)) from None


def _parse_object(text: str, param: str, expected: str) -> Json:
    check_structure(text.encode(), param)
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError as error:
        raise invalid(param, f"is not {expected}: {error}") from None
