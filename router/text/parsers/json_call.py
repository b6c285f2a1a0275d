"""Reads a call that is written as a JSON object with a name and arguments, as most formats have it."""

import msgspec

from pdserve.router.text.parsers.base import CallSink
from pdserve.router.text.parsers.reader import Reader, Waiting

_ARGUMENTS_KEYS = ("arguments", "parameters")  # Models mix them up.


def read_call(reader: Reader, sink: CallSink, *, any_name: bool) -> Waiting[bool]:
    """False if the text is no call; the sink then has none of it. Arguments that follow the name are streamed."""
    name = None
    arguments = ""
    begun = False
    delimiter = "{"
    while (yield from _next_is(reader, delimiter)):
        delimiter = ","
        key = _string((yield from _value(reader)))
        if key is None or not (yield from _next_is(reader, ":")):
            break
        yield from reader.skip()
        if key in _ARGUMENTS_KEYS and name and not begun and (yield from reader.peek()) == "{":
            sink.begin_call(name)
            begun = True
            yield from reader.json_value(sink.add_arguments)
            continue
        value = yield from _value(reader)
        if key in _ARGUMENTS_KEYS:
            arguments = value
        elif key == "name" and not begun:
            name = _string(value)
            if not (any_name or name in sink.tool_names):
                return False
    if (yield from _next_is(reader, "}")) and name and not begun:
        sink.begin_call(name)
        text = _string(arguments)  # Some models write the object inside a string.
        sink.add_arguments((arguments if text is None and arguments != "null" else text) or "{}")
        return True
    return begun


def _next_is(reader: Reader, char: str) -> Waiting[bool]:
    yield from reader.skip()
    return (yield from reader.take(char))


def _value(reader: Reader) -> Waiting[str]:
    pieces: list[str] = []
    yield from reader.skip()
    yield from reader.json_value(pieces.append)
    return "".join(pieces)


def _string(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return None
