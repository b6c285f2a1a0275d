"""Qwen3-Coder and Qwen3.5: `<function=NAME>` inside `<tool_call>`, with `<parameter=KEY>` for each argument."""

from functools import partial

from pdserve.router.text.parsers.base import CallSink, Slot, ToolFormat, XmlArguments
from pdserve.router.text.parsers.reader import Reader, Waiting
from pdserve.router.text.parsers.tagged import read_name, read_tagged, take_tag
from pdserve.router.text.parsers.xml_call import XmlCall

_OPENING = "<tool_call>"
_CLOSING = "</tool_call>"
_FUNCTION = "<function="
_FUNCTION_END = "</function>"
_PARAMETER = "<parameter="
_PARAMETER_END = "</parameter>"


def _read_call(reader: Reader, sink: CallSink) -> Waiting[bool]:
    has_call = False
    while (yield from take_tag(reader, _FUNCTION)):
        name = yield from read_name(reader, ends=">")
        if not name or not (yield from reader.take(">")):
            break
        has_call = True
        yield from _read_arguments(reader, XmlCall(sink, name))
    if has_call:
        yield from reader.take(_CLOSING)
    return has_call


def _read_arguments(reader: Reader, call: XmlCall) -> Waiting[None]:
    while (yield from take_tag(reader, _PARAMETER)):
        key = yield from read_name(reader, ends=">")
        if not (yield from reader.take(">")):
            return
        # One newline on each side belongs to the tags. Any others are part of the value, as in a file's content.
        yield from reader.take("\n")
        yield from call.read_argument(reader, key, ends=("\n" + _PARAMETER_END, _PARAMETER_END))
    call.close()
    yield from reader.take(_FUNCTION_END)


TOOLS = ToolFormat(
    names=("qwen3_coder", "qwen3_xml"),
    fits=lambda template: all(tag in template for tag in (_OPENING, _FUNCTION, _PARAMETER)),
    read=partial(read_tagged, opening=_OPENING, read_calls=_read_call),
    markers=(_OPENING, _CLOSING, _FUNCTION, _FUNCTION_END, _PARAMETER, _PARAMETER_END),
    opening=_OPENING,
    call=("\n", _FUNCTION, Slot.NAME, ">\n", Slot.ARGUMENTS, _FUNCTION_END, "\n", _CLOSING),
    separator=("\n", _OPENING),
    xml=XmlArguments(
        before_key=(_PARAMETER,),
        before_value=(">\n",),
        value_padding="\n",
        value_end=_PARAMETER_END,
        after_value=("\n",),
    ),
)
