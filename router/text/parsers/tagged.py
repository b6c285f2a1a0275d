"""What the formats have in common whose calls begin with a tag, anywhere in the answer."""

from collections.abc import Callable

from pdserve.router.text.parsers.base import CallSink
from pdserve.router.text.parsers.reader import SPACE, Reader, Waiting

_MAX_NAME_CHARS = 1024


def read_tagged(
    reader: Reader, sink: CallSink, *, opening: str, read_calls: Callable[[Reader, CallSink], Waiting[bool]]
) -> Waiting[None]:
    """Reads a whole answer. `read_calls` reads what follows each `opening`, and returns whether that was a call."""
    has_opening = yield from reader.pass_until(opening, sink.add_text)
    while has_opening:
        if (yield from read_calls(reader, sink)):
            reader.release()
            yield from reader.skip()
            if not (yield from reader.peek()):
                return
            if (yield from reader.take(opening)):
                continue
        # What was consumed since the last call turned out not to be a call, so it is text.
        sink.add_text(reader.release())
        has_opening = yield from reader.pass_until(opening, sink.add_text)


def read_name(reader: Reader, ends: str) -> Waiting[str]:
    """Reads the bare name of a function or an argument, up to a newline or one of the characters in `ends`.

    Returns an empty string if the answer ends first, because the name may then be incomplete.
    """
    yield from reader.skip()
    name = ""
    while len(name) <= _MAX_NAME_CHARS and (char := (yield from reader.peek())):
        if char == "\n" or char in ends:
            return name.rstrip(SPACE)
        yield from reader.take(char)
        name += char
    return ""


def is_readable_name(name: str, ends: str) -> bool:
    """Returns whether `read_name` gives this name back unchanged."""
    return len(name) <= _MAX_NAME_CHARS and name == name.strip(SPACE) and not any(end in name for end in ends + "\n")


def is_function_name(name: str, sink: CallSink) -> bool:
    """Tells a name from the prose that follows a tag which the model only mentions."""
    return name in sink.tool_schemas or len(name.split()) == 1


def take_tag(reader: Reader, tag: str) -> Waiting[bool]:
    """Consumes whitespace, and then `tag` if it comes next."""
    yield from reader.skip()
    return (yield from reader.take(tag))


def read_json_arguments(reader: Reader, sink: CallSink, name: str) -> Waiting[None]:
    """Begins a call, and streams the JSON object that comes next. A call without one has no arguments."""
    sink.begin_call(name)
    yield from reader.skip()
    next_char = yield from reader.peek()
    if next_char == "{":
        yield from reader.json_value(sink.add_arguments)
    elif next_char:
        sink.add_arguments("{}")
