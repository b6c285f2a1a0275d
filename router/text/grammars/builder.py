"""Builds the llguidance grammars that constrain an answer to a schema, a pattern or the request's tools.

A grammar is a list of *parts*. Each part is a JSON schema or a Lark grammar, and the first part refers to the others.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark
from tokenizers import Tokenizer

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.text.grammars.json_schema import Json, without_vacuous_keywords
from pdserve.router.text.parsers.answer_parser import AnswerMarkup
from pdserve.router.text.parsers.base import ToolFormat

# Whitespace is fixed, because a model that is stuck would otherwise write whitespace until its token limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Captures the token ids in Lark's `<[...]>`. It also matches strings, comments and regexes, in order to skip them.
_TEXT_OR_TOKENS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//.*|/(?:[^/\\\n]|\\.)*+/?|<\[([-^,0-9 ]++)\]>')


@dataclass(frozen=True, slots=True)
class AllowedCalls:
    """The tool calls that an answer may make."""

    functions: Sequence[tuple[str, Json]]  # Each function's name, and the `json_part` for its arguments.
    required: bool  # The answer must make a call.
    parallel: bool  # The answer may make several calls.


def json_part(schema: Json, whitespace_pattern: str | None = None, *, lenient: bool = False) -> Json:
    """With `lenient`, a keyword that cannot be enforced is ignored. Without it, the grammar is refused."""
    spacing = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else _SPACING
    return {"json_schema": {"x-guidance": {**spacing, "lenient": lenient}, **without_vacuous_keywords(schema)}}


def regex_part(pattern: str) -> Json:
    # The flag "d" limits `\d` to ASCII. Without it, `\d` matches the digits of every script.
    ascii_digits = regex_to_lark(pattern, "d")
    return lark_part(f"start: /{ascii_digits}/")


def choice_part(choices: Sequence[str]) -> Json:
    return lark_part("start: CHOICE\nCHOICE: " + " | ".join(map(_literal, choices)))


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
    """Returns the grammar for what follows the reasoning. `text` is the part that an answer without calls matches."""
    if text and not calls and not markup.reasoning:
        return [text]
    rules = []
    parts = [{"name": "text", **text}] if text else []
    body = "@text"
    if calls:
        assert markup.tools
        parts += [{"name": f"f{index}", **arguments} for index, (_, arguments) in enumerate(calls.functions)]
        rules = _call_rules(calls, markup.tools, tokenizer)
        if calls.required:
            body = "calls"
        elif text:
            body = "(calls | @text)"
        else:
            body = "free"
            rules += _free_text_rules(markup, tokenizer)
    if markup.reasoning and body != "free":
        # A model writes a few newlines after its reasoning.
        body = f"/\\n{{1,3}}/? {body}"
    return [lark_part("\n".join([f"start: {body}", *rules])), *parts]


def _call_rules(calls: AllowedCalls, tool_format: ToolFormat, tokenizer: Tokenizer) -> list[str]:
    """Returns the Lark rules for `calls`, which is one call or several in the model's format."""
    alternatives = []
    for index, (name, _) in enumerate(calls.functions):
        # Each JSON token is a literal of its own. The lexer takes the longest match, so one long literal would shut
        # out a text answer that is JSON and begins in the same way.
        json_tokens = ["{", '"name"', ": ", _literal(name), ", ", _literal(tool_format.arguments_key), ": "]
        head = " ".join(map(_literal, json_tokens))
        alternatives.append(f"{head} @f{index}")
    opening = _marker(tool_format.opening, tokenizer)
    closing = _marker(tool_format.closing, tokenizer)
    newline = '"\\n"' if opening else ""
    further_calls = f' ("\\n" {opening} call)*' if calls.parallel and tool_format.parallel else ""
    return [
        f"calls: {opening} opened",
        f"opened: call{further_calls}",
        f'call: {newline} function "}}" {newline} {closing}',
        "function: " + " | ".join(alternatives),
    ]


def _free_text_rules(markup: AnswerMarkup, tokenizer: Tokenizer) -> list[str]:
    """Returns the Lark rules for `free`, which is any text, and valid calls if the model begins a call."""
    assert markup.tools
    opening = markup.tools.opening
    if not opening:
        # Calls are bare JSON, so prose is whatever does not begin with a brace.
        tags = [_marker(tag, tokenizer) + "?" for tag in markup.tools.markers if tokenizer.token_to_id(tag) is not None]
        return [f"free: PROSE | {' '.join(tags)} calls", r"PROSE: /\s*[^{\s](?s:.*)/"]
    if tokenizer.token_to_id(opening) is None:
        # The opening tag is ordinary text, so a lazy rule ends the prose where the tag first appears.
        return ["free: PROSE | head opened", f"head[lazy]: PROSE {_literal(opening)}", "PROSE: /(?s:.*)/"]
    # The opening tag is a token of its own, which prose never matches. The same can hold for the wrapper's tags.
    wrapper = (markup.reasoning and markup.reasoning.wrapper) or ()
    tags = [_marker(tag, tokenizer) for tag in wrapper if tokenizer.token_to_id(tag) is not None]
    return [f"free: ({' | '.join(['PROSE', *tags])})* calls?", "PROSE: /(?s:.+)/"]


def _marker(marker: str, tokenizer: Tokenizer) -> str:
    """Returns a marker in Lark. If it has a token, the model was trained on that token, which no literal matches."""
    if not marker:
        return ""
    token = tokenizer.token_to_id(marker)
    return _literal(marker) if token is None else f"<[{token}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
