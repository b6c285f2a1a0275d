"""Carries images and videos through a conversation's text, and gives them to the chat template as parts.

Until the template is rendered, a turn's content is one string, in which a *media mark* stands for each medium. So the
code that joins, moves and wraps turns keeps every medium in its place. No client knows the marks' random prefix.
"""

import re
import secrets
from itertools import groupby
from typing import Any

Turn = dict[str, Any]

_PREFIX = secrets.token_hex(16)
_MARK = re.compile(rf"{_PREFIX}(image|video)(\d+);")


def media_mark(kind: str, number: int) -> str:
    return f"{_PREFIX}{kind}{number};"


def has_media(turn: Turn) -> bool:
    return isinstance(turn.get("content"), str) and _PREFIX in turn["content"]


def without_media(text: str) -> str:
    return _MARK.sub("", text)


def media_numbers(turns: list[Turn]) -> list[int]:
    """Returns the numbers of the turns' marks, in order."""
    return [int(match[2]) for turn in filter(has_media, turns) for match in _MARK.finditer(turn["content"])]


def with_parts(turn: Turn, *, as_urls: bool = False) -> Turn:
    """Gives the turn the list of parts that `transformers` would be given. There is always at least one.

    With `as_urls`, media have the types of OpenAI's parts instead, `image_url` and `video_url`.
    """
    text = turn.get("content")
    if not isinstance(text, str):
        return turn
    parts: list[dict[str, Any]] = []
    start = 0
    for match in _MARK.finditer(text):
        if match.start() > start:
            parts.append({"type": "text", "text": text[start : match.start()]})
        url_type = f"{match[1]}_url"
        parts.append({"type": url_type, url_type: {}} if as_urls else {"type": match[1]})
        start = match.end()
    if start < len(text) or not parts:
        parts.append({"type": "text", "text": text[start:]})
    return {**turn, "content": parts}


def with_results_media_in_user_turns(turns: list[Turn]) -> list[Turn]:
    """Moves the media of tools' results to a user's turn after those results, where every template shows them."""
    moved: list[Turn] = []
    for are_results, group in groupby(turns, key=lambda turn: turn["role"] in ("tool", "function")):
        if not are_results:
            moved += group
            continue
        results = list(group)
        moved += [{**turn, "content": without_media(turn["content"])} for turn in results]
        if marks := [match[0] for turn in results for match in _MARK.finditer(turn["content"])]:
            moved.append({"role": "user", "content": "".join(marks)})
    return moved
