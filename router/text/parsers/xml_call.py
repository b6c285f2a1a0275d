"""Turns arguments that are written as XML into JSON. Only the tool's schema tells the string `1` from the number."""

import ast
import json
import re
from collections.abc import Sequence

import msgspec

from pdserve.router.text.parsers.base import CallSink
from pdserve.router.text.parsers.reader import SPACE, Emit, Reader, Waiting
from pdserve.router.text.parsers.schemas import argument_types, type_of

_MAX_PYTHON_CHARS = 1 << 14  # Python's parser is slow, and this runs on the event loop.
_FIRST_CHARS = {"number": "-0123456789", "boolean": "tTfF", "null": "nN", "array": "[", "object": "{"}
# Matches JSON that ends inside a string. A single quote outside a string is a sign of Python, which is not matched.
_ENDS_IN_STRING = re.compile(r"""(?:[^"']|"(?:[^"\\\n]|\\.)*+")*+"(?:[^"\\\n]|\\.)*+""")


class XmlCall:
    """Streams one call into the sink."""

    def __init__(self, sink: CallSink, name: str) -> None:
        self._sink = sink
        self._schema = sink.tool_schemas.get(name)
        self._has_arguments = False
        self._is_cut_off = False
        sink.begin_call(name)

    def read_argument(self, reader: Reader, key: str, ends: Sequence[str]) -> Waiting[None]:
        """Reads a value and the tag that ends it, which is one of `ends`. A string is streamed as it arrives."""
        add = self._sink.add_arguments
        add((", " if self._has_arguments else "{") + _quoted(key) + ": ")
        self._has_arguments = True
        types = argument_types(self._schema, key)
        first_char = yield from reader.peek()
        other_starts = "".join(SPACE + _FIRST_CHARS[name] for name in types - {"string"})
        if "string" in types and first_char not in other_starts:
            add('"')
            is_whole = yield from _pass_value(reader, ends, lambda text: add(_quoted(text)[1:-1]))
            add('"' if is_whole else "")
        else:
            pieces: list[str] = []
            if first_char in ("[", "{") and "string" not in types:
                is_whole = yield from _pass_json(reader, ends, pieces.append)
            else:
                is_whole = yield from _pass_value(reader, ends, pieces.append)
            add(_as_json("".join(pieces), types))
        self._is_cut_off = not is_whole

    def close(self) -> None:
        """A call that ends inside a value stays invalid JSON, so that no client runs it with half of that value."""
        if not self._is_cut_off:
            self._sink.add_arguments("}" if self._has_arguments else "{}")


def _pass_value(reader: Reader, ends: Sequence[str], emit: Emit) -> Waiting[bool]:
    return bool((yield from reader.pass_until_any(ends, emit, padding="")))


def _pass_json(reader: Reader, ends: Sequence[str], emit: Emit) -> Waiting[bool]:
    """Like `_pass_value`, for an array or an object. An end tag inside one of its strings is a part of that string."""
    open_quote = ""
    while True:
        pieces: list[str] = []
        end = yield from reader.pass_until_any(ends, pieces.append, padding="")
        text = "".join(pieces)
        emit(text)
        if not end or not _ENDS_IN_STRING.fullmatch(open_quote + text + end):
            return bool(end)
        emit(end)
        open_quote = '"'


def _as_json(text: str, types: frozenset[str]) -> str:
    """A value that is of no type that the schema allows is kept as the model wrote it, for the client to refuse."""
    stripped = text.strip(SPACE)
    try:
        spelled, value = _parse_value(stripped)
    except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError):
        return _quoted(text)
    if "string" in types and (isinstance(value, str) or type_of(value) not in types or stripped != text):
        return _quoted(text)
    return spelled


def _parse_value(text: str) -> tuple[str, object]:
    """Returns a value's JSON and the value. Qwen3-Coder's templates write values as Python does, and so may it."""
    try:
        return text, msgspec.json.decode(text)
    except msgspec.DecodeError:
        is_python = text in ("True", "False", "None") or (text.startswith(("[", "{")) and text.endswith(("]", "}")))
        if not is_python or len(text) > _MAX_PYTHON_CHARS:
            raise ValueError("the text is not a value") from None
    # Encoding refuses the lone surrogates that Python's escapes can spell.
    spelled = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    return spelled, msgspec.json.decode(spelled.encode())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
