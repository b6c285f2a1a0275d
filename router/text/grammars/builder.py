"""Builds the llguidance grammars that constrain an answer to a schema, a pattern or the request's tools.

A grammar is a list of *parts*. Each part is a JSON schema or a Lark grammar, and the first part refers to the others.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.text.grammars.json_schema import Json, is_lenient, simplified_schema
from pdserve.router.text.grammars.lark import literal, regex, spell, tag_token, without
from pdserve.router.text.grammars.xml_arguments import XmlGrammar
from pdserve.router.text.output.delta import Delta
from pdserve.router.text.parsers.answer_parser import AnswerMarkup, AnswerParser
from pdserve.router.text.parsers.base import Slot, ToolFormat
from pdserve.router.text.parsers.schemas import SchemaError
from pdserve.router.text.parsers.writing import write_calls

# Whitespace is fixed, because a model that is stuck would otherwise write whitespace until its token limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Captures the token ids in Lark's `<[...]>`. It also matches strings, comments and regexes, in order to skip them.
_TEXT_OR_TOKENS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//.*|/(?:[^/\\\n]|\\.)*+/?|<\[([-^,0-9 ]++)\]>')

_PLAIN_NAME = re.compile(r"[\w.-]+")


@dataclass(frozen=True, slots=True)
class AllowedCalls:
    """The tool calls that an answer may make."""

    functions: Sequence[tuple[str, Json]]  # Each function's name, and the `json_part` for its arguments.
    required: bool  # The answer must make a call.
    parallel: bool  # The answer may make several calls.


def json_part(schema: Json, whitespace_pattern: str | None = None, *, lenient: bool = False) -> Json:
    """With `lenient`, a keyword that cannot be enforced is ignored. Without it, the grammar is refused."""
    spacing = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else _SPACING
    return {"json_schema": {"x-guidance": {**spacing, "lenient": lenient}, **simplified_schema(schema)}}


def regex_part(pattern: str) -> Json:
    return lark_part(f"start: {regex(pattern)}")


def choice_part(choices: Sequence[str]) -> Json:
    return lark_part("start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices)))


def lark_part(source: str) -> Json:
    """`source` is Lark or GBNF. The checker converts GBNF to Lark."""
    return {"lark_grammar": source}


def largest_token_id(source: str) -> int:
    """Returns the largest token id that a Lark grammar names, as in `<[5,10-20]>`."""
    id_lists = [ids for ids in _TEXT_OR_TOKENS.findall(source[:MAX_GRAMMAR_BYTES]) if ids]
    return max(map(int, re.findall("[0-9]{1,18}", " ".join(id_lists))), default=0)


def answer_grammar(
    text: Json | None, calls: AllowedCalls | None, markup: AnswerMarkup, tokenizer: Tokenizer
) -> list[Json]:
    """Returns the grammar for what follows the reasoning. `text` is the part that an answer without calls matches.

    Raises `SchemaError` if a tool's schema cannot be enforced in the model's format.
    """
    if text and not calls and not markup.reasoning:
        return [text]
    rules: list[str] = []
    parts = [{"name": "text", **text}] if text else []
    before_text = spell(markup.reasoning.before_text, tokenizer) if markup.reasoning else ""
    body = f"{before_text} @text".lstrip()
    if calls:
        assert markup.tools
        for name, _ in calls.functions:
            _check_function_name(name, markup.tools)
        try:
            rules, argument_parts = _call_rules(calls, markup.tools, tokenizer)
        except SchemaError:
            # Lenient schemas never fail a request, even if they are too large together.
            any_object = json_part({"type": "object"}, lenient=True)
            loosened = [(name, any_object if is_lenient(part) else part) for name, part in calls.functions]
            rules, argument_parts = _call_rules(replace(calls, functions=loosened), markup.tools, tokenizer)
        parts += argument_parts
        if calls.required:
            body = "calls"
        elif text:
            body = f"(calls | {body})"
        else:
            body = "free"
            rules += _free_text_rules(markup, tokenizer)
    # A model writes a few newlines after its reasoning, and GLM-4.5 writes one before a call in any case.
    has_newlines = markup.reasoning or (body == "calls" and markup.tools and markup.tools.xml)
    if has_newlines and body != "free" and not before_text:
        body = f"/\\n{{1,3}}/? {body}"
    return [lark_part("\n".join([f"start: {body}", *rules])), *parts]


def _check_function_name(name: str, tool_format: ToolFormat) -> None:
    """A format that writes names bare cannot write them all. The parser would report a call of another function."""
    if Slot.NAME not in tool_format.call or _PLAIN_NAME.fullmatch(name):
        return
    parser = AnswerParser(AnswerMarkup(tools=tool_format, tool_schemas={name: None}))
    parser.feed(write_calls(tool_format, [(name, {})], mark=str), last=True)
    delta = Delta("", [], None)
    parser.fill(delta)
    if [call.name for call in delta.calls] != [name]:
        raise SchemaError(f"a function cannot be named {name!r} in this model's format")


def _call_rules(calls: AllowedCalls, tool_format: ToolFormat, tokenizer: Tokenizer) -> tuple[list[str], list[Json]]:
    """Returns the Lark rules for `calls`, which is one call or several in the model's format, and their parts."""
    xml = XmlGrammar(tool_format.xml, tokenizer) if tool_format.xml else None
    parts = xml.parts if xml else []
    rules = xml.rules if xml else []
    alternatives = []
    for index, (name, arguments) in enumerate(calls.functions):
        slots = {Slot.NAME: literal(name), Slot.QUOTED_NAME: literal(literal(name)), Slot.INDEX: "/[0-9]{1,6}/"}
        if xml:
            slots[Slot.ARGUMENTS] = xml.arguments(arguments["json_schema"])
        else:
            slots[Slot.ARGUMENTS] = f"@f{index}"
            parts.append({"name": f"f{index}", **arguments})
        pieces = [slots[piece] if isinstance(piece, Slot) else spell([piece], tokenizer) for piece in tool_format.call]
        alternatives.append(" ".join(pieces))
    before_calls = spell(tool_format.before_calls, tokenizer)
    after_calls = spell(tool_format.after_calls, tokenizer)
    separator = spell(tool_format.separator, tokenizer)
    further_calls = f"({separator} call)*" if calls.parallel and tool_format.parallel else ""
    rules += [
        f"calls: {spell([tool_format.opening], tokenizer)} opened",
        f"opened: {before_calls} call {further_calls} {after_calls}",
        "call: " + " | ".join(alternatives),
    ]
    return rules, parts


def _free_text_rules(markup: AnswerMarkup, tokenizer: Tokenizer) -> list[str]:
    """Returns the Lark rules for `free`, which is any text, and valid calls if the model begins a call."""
    assert markup.tools
    opening = markup.tools.opening
    if not opening:
        # Calls are bare JSON, so prose is whatever does not begin with a brace.
        tags = [f"{tag}?" for tag in _own_tokens(markup.tools.markers, tokenizer)]
        return [f"free: PROSE | {' '.join(tags)} calls", r"PROSE: /\s*[^{\s](?s:.*)/"]
    if markup.reasoning and markup.reasoning.before_text:
        # Text has a header, so it cannot be mistaken for a call.
        before_text = spell(markup.reasoning.before_text, tokenizer)
        return [f"free: calls | {before_text} PROSE", f"PROSE: /(?s:.*)/ & {without(opening)}"]
    if tag_token(opening, tokenizer) is None:
        # The opening tag is ordinary text, so a lazy rule ends the prose where the tag first appears.
        return ["free: PROSE | head opened", f"head[lazy]: PROSE {literal(opening)}", "PROSE: /(?s:.*)/"]
    # The opening tag is a token of its own, which prose never matches. The same can hold for the wrapper's tags.
    tags = _own_tokens((markup.reasoning and markup.reasoning.wrapper) or (), tokenizer)
    return [f"free: ({' | '.join(['PROSE', *tags])})* calls?", "PROSE: /(?s:.+)/"]


def _own_tokens(tags: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """Returns, in Lark, those of the tags that are tokens."""
    return [spell([tag], tokenizer) for tag in tags if tag_token(tag, tokenizer) is not None]
