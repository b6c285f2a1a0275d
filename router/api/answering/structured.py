"""Finds the grammar that a request asks for, by any of the fields that clients use for it."""

from collections.abc import Iterator
from dataclasses import dataclass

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
from pdserve.router.text.grammars.checker import GrammarError, checked_grammar
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.model import ServedModel
from pdserve.router.text.parsers.answer_parser import Markup

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class AskedGrammar:
    params: list[str]  # the fields that it comes from
    parts: list[Json]

    async def checked(self) -> str:
        try:
            return await checked_grammar(self.parts)
        except GrammarError as error:
            also = "".join(f", together with {param}," for param in self.params[1:])
            raise invalid(self.params[0], f"the grammar for this{also} cannot be used: {error}") from None


def asked_grammar(request: TextRequest, model: ServedModel, markup: Markup | None) -> AskedGrammar | None:
    asked = list(_text_parts(request, model))
    if len(asked) > 1:
        raise invalid(asked[1][0], f"cannot be combined with {asked[0][0]}")
    calls = None
    if isinstance(request, ChatRequest):
        calls = enforced_calls(request, model, text_is_constrained=bool(asked))
    if calls and calls.required:
        asked = []  # There will be no text.
    if not asked and not calls:
        return None
    params = [param for param, _ in asked] + (["tools"] if calls else [])
    if not model.eos_token_ids and not request.stop_token_ids:
        raise invalid(params[0], "this model has no EOS token to end with, so stop_token_ids is needed")
    text = asked[0][1] if asked else None
    return AskedGrammar(params, answer_grammar(text, calls, markup or Markup(), model.tokenizer))


def _text_parts(request: TextRequest, model: ServedModel) -> Iterator[tuple[str, Json]]:
    nested = request.structured_outputs
    response_format = request.response_format
    schemas: dict[str, Json | str | None] = {
        "structured_outputs.json": nested.json,
        "structured_outputs.json_object": _ANY_OBJECT if nested.json_object else None,
        "guided_json": request.guided_json,
        "guided_json_object": _ANY_OBJECT if request.guided_json_object else None,
        "json_schema": request.json_schema,
    }
    if response_format and response_format.type != "text":
        if response_format.json_schema is not None:
            schemas["response_format"] = response_format.json_schema.schema
        elif response_format.schema is not None:
            schemas["response_format"] = response_format.schema
        elif response_format.type == "json_schema":
            raise invalid("response_format.json_schema", "this field is required")
        elif all(schema in (None, "") for schema in schemas.values()):
            # Clients send `json_object` along with a schema in another field, which then says more.
            schemas["response_format"] = _ANY_OBJECT
    for param, schema in schemas.items():
        if schema is not None and schema != "":
            whitespace = nested.whitespace_pattern or request.guided_whitespace_pattern
            yield param, json_part(_parsed(schema, param) if isinstance(schema, str) else schema, whitespace)
    patterns = {"structured_outputs.regex": nested.regex, "guided_regex": request.guided_regex, "regex": request.regex}
    for param, pattern in patterns.items():
        if pattern:
            yield param, regex_part(pattern)
    for param, choices in {"structured_outputs.choice": nested.choice, "guided_choice": request.guided_choice}.items():
        if choices:
            yield param, choice_part(choices)
    grammars = {
        "structured_outputs.grammar": nested.grammar,
        "guided_grammar": request.guided_grammar,
        "ebnf": request.ebnf,
        "grammar": request.grammar,
    }
    for param, grammar in grammars.items():
        if grammar:
            check_in_vocabulary(largest_token_id(grammar), model, param)
            yield param, lark_part(grammar)


def _parsed(schema: str, param: str) -> Json:
    check_structure(schema.encode(), param)
    try:
        return msgspec.json.decode(schema, type=Json)
    except msgspec.DecodeError as error:
        raise invalid(param, f"is not a JSON schema: {error}") from None
