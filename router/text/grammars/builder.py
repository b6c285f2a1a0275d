"""Writes the grammars, in llguidance's form, that hold an answer to a schema, a pattern or the request's tools."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark
from tokenizers import Tokenizer

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.text.grammars.json_schema import Json, without_idle_keywords
from pdserve.router.text.parsers.answer_parser import Markup
from pdserve.router.text.parsers.base import ToolFormat

# Free whitespace lets a model that is stuck write it until the token limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TEXT_OR_TOKENS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//.*|/(?:[^/\\\n]|\\.)*+/?|<\[([-^,0-9 ]++)\]>')


@dataclass(frozen=True, slots=True)
class Calls:
    """The calls that an answer may make."""

    functions: Sequence[tuple[str, Json]]  # each with the `json_part` of its arguments
    required: bool
    several: bool


def json_part(schema: Json, whitespace_pattern: str | None = None, *, lenient: bool = False) -> Json:
    """If `lenient`, a keyword that cannot be enforced is passed over, where otherwise the grammar is refused."""
    spacing = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else _SPACING
    return {"json_schema": {"x-guidance": {**spacing, "lenient": lenient}, **without_idle_keywords(schema)}}


def regex_part(pattern: str) -> Json:
    ascii_digits = regex_to_lark(pattern, "d")  # or `\d` lets through the digits of every script
    return lark_part(f"start: /{ascii_digits}/")


def choice_part(choices: Sequence[str]) -> Json:
    return lark_part("start: CHOICE\nCHOICE: " + " | ".join(map(_literal, choices)))


def lark_part(source: str) -> Json:
    """The source may also be GBNF."""
    return {"lark_grammar": source}


def largest_token_id(source: str) -> int:
    """Of those that a Lark grammar names, as in `<[5,10-20]>`."""
    named = "".join(f"{ids} " for ids in _TEXT_OR_TOKENS.findall(source[:MAX_GRAMMAR_BYTES]) if ids)
    return max(map(int, re.findall("[0-9]{1,18}", named)), default=0)


def answer_grammar(text: Json | None, calls: Calls | None, markup: Markup, tokenizer: Tokenizer) -> list[Json]:
    """The parts of a grammar for what follows the reasoning. `text` is what an answer without calls must match."""
    if text and not calls and not markup.reasoning:
        return [text]
    rules = []
    parts = [{"name": "text", **text}] if text else []
    body = "@text"
    if calls:
        assert markup.tools
        parts += [{"name": f"f{i}", **part} for i, (_, part) in enumerate(calls.functions)]
        rules = _call_rules(calls, markup.tools, tokenizer)
        if calls.required:
            body = "calls"
        elif text:
            body = "(calls | @text)"
        else:
            body = "free"
            rules += _free_rules(markup, tokenizer)
    start = f"start: /\\n{{1,3}}/? {body}" if markup.reasoning and body != "free" else f"start: {body}"
    return [lark_part("\n".join([start, *rules])), *parts]


def _call_rules(calls: Calls, written: ToolFormat, tokenizer: Tokenizer) -> list[str]:
    # A literal for each JSON token: the lexer takes the longest match, so one for all would shut out text in JSON.
    heads = [
        " ".join(map(_literal, ["{", '"name"', ": ", _literal(name), ", ", _literal(written.arguments_key), ": "]))
        for name, _ in calls.functions
    ]
    opening = _marker(written.opening, tokenizer)
    closing = _marker(written.closing, tokenizer)
    newline = '"\\n"' if opening else ""
    more = f' ("\\n" {opening} call)*' if calls.several and written.parallel else ""
    return [
        f"calls: {opening} opened",
        f"opened: call{more}",
        f'call: {newline} function "}}" {newline} {closing}',
        "function: " + " | ".join(f"{head} @f{i}" for i, head in enumerate(heads)),
    ]


def _free_rules(markup: Markup, tokenizer: Tokenizer) -> list[str]:
    """Any text, and calls if the model begins one."""
    assert markup.tools
    opening = markup.tools.opening
    if not opening:
        tags = [_marker(tag, tokenizer) + "?" for tag in markup.tools.markers if tokenizer.token_to_id(tag) is not None]
        return [f"free: PROSE | {' '.join(tags)} calls", r"PROSE: /\s*[^{\s](?s:.*)/"]
    if tokenizer.token_to_id(opening) is None:
        return ["free: PROSE | head opened", f"head[lazy]: PROSE {_literal(opening)}", "PROSE: /(?s:.*)/"]
    wrapper = (markup.reasoning and markup.reasoning.wrapper) or ()
    tags = [_marker(tag, tokenizer) for tag in wrapper if tokenizer.token_to_id(tag) is not None]
    return [f"free: ({' | '.join(['PROSE', *tags])})* calls?", "PROSE: /(?s:.+)/"]


def _marker(marker: str, tokenizer: Tokenizer) -> str:
    """A model was trained on a marker's own token, which no literal would match."""
    token = tokenizer.token_to_id(marker)
    return marker and (_literal(marker) if token is None else f"<[{token}]>")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
