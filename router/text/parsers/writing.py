"""Writes calls as a model would, for the prompts in which the router stands in for the chat template."""

import json
from collections.abc import Callable, Iterator, Sequence

from pdserve.router.text.parsers.base import Slot, ToolFormat, XmlArguments

Mark = Callable[[str], str]  # Is applied to the format's own text, and never to a client's.


def write_calls(tool_format: ToolFormat, calls: Sequence[tuple[str, object]], mark: Mark) -> str:
    """`calls` has each function's name and its arguments."""
    pieces = [mark(piece) for piece in (tool_format.opening, *tool_format.before_calls)]
    for index, (name, arguments) in enumerate(calls):
        if tool_format.xml and isinstance(arguments, dict):
            written_arguments = "".join(_xml_pieces(arguments, tool_format.xml, mark))
        else:
            written_arguments = _json(arguments)
        slots = {Slot.NAME: name, Slot.QUOTED_NAME: _json(name), Slot.INDEX: str(index)}
        slots[Slot.ARGUMENTS] = written_arguments
        layout = (*tool_format.separator, *tool_format.call) if index else tool_format.call
        pieces += [slots[piece] if isinstance(piece, Slot) else mark(piece) for piece in layout]
    pieces += map(mark, tool_format.after_calls)
    return "".join(pieces)


def _xml_pieces(arguments: dict[str, object], xml: XmlArguments, mark: Mark) -> Iterator[str]:
    for key, value in arguments.items():
        yield from map(mark, xml.before_key)
        yield key
        yield from map(mark, xml.before_value)
        yield value if isinstance(value, str) else _json(value)
        yield from map(mark, (xml.value_padding, xml.value_end, *xml.after_value))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
