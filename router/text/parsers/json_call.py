"""Reads a tool call that is written as a JSON object with a name and arguments, as it is in most formats."""

import msgspec

from pdserve.router.text.parsers.base import CallSink, Layout, Slot
from pdserve.router.text.parsers.reader import Reader, Waiting
from pdserve.router.text.parsers.tagged import take_tag

_ARGUMENTS_KEYS = ("arguments", "parameters")  # Models mix these two up, so every format accepts both.


def call_layout(arguments_key: str) -> Layout:
    # Each JSON token is a piece of its own. A grammar's lexer takes the longest match, so one long piece would shut out
    # a text answer that is JSON and begins in the same way.
    return ("{", '"name"', ": ", Slot.QUOTED_NAME, ", ", f'"{arguments_key}"', ": ", Slot.ARGUMENTS, "}")


def read_call(reader: Reader, sink: CallSink, *, any_name: bool) -> Waiting[bool]:
    """Reads one call into the sink. Returns False if the text is not a call, and then the sink has got none of it.

    Arguments that come after the name are streamed. Without `any_name`, the name must be one of the request's tools.
    """
    name = None
    arguments = ""
    has_begun = False
    delimiter = "{"
    while (yield from take_tag(reader, delimiter)):
        delimiter = ","
        raw_key = yield from _read_value(reader)
        key = _as_string(raw_key)
        if key is None or not (yield from take_tag(reader, ":")):
            break
        yield from reader.skip()
        if key in _ARGUMENTS_KEYS and name and not has_begun and (yield from reader.peek()) == "{":
            sink.begin_call(name)
            has_begun = True
            yield from reader.json_value(sink.add_arguments)
            continue
        value = yield from _read_value(reader)
        if key in _ARGUMENTS_KEYS:
            arguments = value
        elif key == "name" and not has_begun:
            name = _as_string(value)
            if not (any_name or name in sink.tool_schemas):
                return False
    is_closed = yield from take_tag(reader, "}")
    if is_closed and name and not has_begun:
        sink.begin_call(name)
        sink.add_arguments(_arguments_text(arguments))
        return True
    return has_begun


def _arguments_text(value: str) -> str:
    """Returns the JSON text of arguments that were not streamed. Missing or null arguments become an empty object."""
    if value == "null":
        return "{}"
    # Some models write the object inside a JSON string.
    unquoted = _as_string(value)
    text = value if unquoted is None else unquoted
    return text or "{}"


def _read_value(reader: Reader) -> Waiting[str]:
    pieces: list[str] = []
    yield from reader.skip()
    yield from reader.json_value(pieces.append)
    return "".join(pieces)


def _as_string(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return None
