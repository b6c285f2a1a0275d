"""Spells text, tags and patterns in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from llguidance import regex_to_lark
from tokenizers import Tokenizer

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    # The flag "d" limits `\d` to ASCII. Without it, `\d` matches the digits of every script.
    return f"/{regex_to_lark(pattern, 'd')}/"


def without(text: str) -> str:
    """Returns a terminal for whatever does not contain `text`. It is meant to be joined to another one with `&`."""
    return f"~({ANY_TEXT} {literal(text)} {ANY_TEXT})"


def tag_token(piece: str, tokenizer: Tokenizer) -> int | None:
    """Returns the token of a piece that is a tag. Other pieces, such as a brace, may be tokenized in many ways."""
    is_tag = len(piece) > 2 and piece[0] in "<["
    token: int | None = tokenizer.token_to_id(piece) if is_tag else None
    return token


def spell(pieces: Iterable[str], tokenizer: Tokenizer) -> str:
    """If a tag has a token, the model was trained on that token, which no literal matches."""
    spelled = []
    for piece in filter(None, pieces):
        token = tag_token(piece, tokenizer)
        spelled.append(literal(piece) if token is None else f"<[{token}]>")
    return " ".join(spelled)
