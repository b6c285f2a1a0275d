"""GLM-4.5 and later: `<tool_call>`, the function's name, and then `<arg_key>` and `<arg_value>` for each argument.

GLM-4.5 and 4.6 put each of these on a line of its own, and GLM-4.7 writes no newlines.
"""

from functools import partial

from pdserve.router.text.parsers.base import CallSink, Slot, ToolFormat, XmlArguments
from pdserve.router.text.parsers.reader import Reader, Waiting
from pdserve.router.text.parsers.tagged import is_function_name, read_name, read_tagged, take_tag
from pdserve.router.text.parsers.xml_call import XmlCall

_OPENING = "<tool_call>"
_CLOSING = "</tool_call>"
_KEY = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE = "<arg_value>"
_VALUE_END = "</arg_value>"


def _read_call(reader: Reader, sink: CallSink) -> Waiting[bool]:
    name = yield from read_name(reader, ends="<")
    if not is_function_name(name, sink):
        return False
    has_key = yield from take_tag(reader, _KEY)
    if not has_key:
        if not (yield from reader.take(_CLOSING)):
            return False
        XmlCall(sink, name).close()
        return True
    call = XmlCall(sink, name)
    while has_key:
        key = yield from read_name(reader, ends="<")
        yield from take_tag(reader, _KEY_END)
        if not (yield from take_tag(reader, _VALUE)):
            return True
        yield from call.read_argument(reader, key, ends=(_VALUE_END,))
        has_key = yield from take_tag(reader, _KEY)
    call.close()
    yield from reader.take(_CLOSING)
    return True


def _format(name: str, *, newline: tuple[str, ...], sign: str) -> ToolFormat:
    return ToolFormat(
        names=(name,),
        fits=lambda template: _OPENING in template and sign in template,
        read=partial(read_tagged, opening=_OPENING, read_calls=_read_call),
        markers=(_OPENING, _CLOSING, _KEY, _KEY_END, _VALUE, _VALUE_END),
        opening=_OPENING,
        call=(Slot.NAME, *newline, Slot.ARGUMENTS, _CLOSING),
        separator=(*newline, _OPENING),
        xml=XmlArguments(
            before_key=(_KEY,), before_value=(_KEY_END, *newline, _VALUE), value_end=_VALUE_END, after_value=newline
        ),
    )


TOOLS_45 = _format("glm45", newline=("\n",), sign=_KEY)
TOOLS_47 = _format("glm47", newline=(), sign=_KEY_END + _VALUE)
