"""Kimi K2: all calls stand in one section. Each is an id of the form `functions.NAME:NUMBER`, and a JSON object."""

import re
from functools import partial

from pdserve.router.text.parsers.base import CallSink, Slot, ToolFormat
from pdserve.router.text.parsers.history import with_call_ids
from pdserve.router.text.parsers.reader import Reader, Waiting
from pdserve.router.text.parsers.tagged import read_json_arguments, read_name, read_tagged, take_tag

_SECTION = "<|tool_calls_section_begin|>"
_SECTION_END = "<|tool_calls_section_end|>"
_CALL = "<|tool_call_begin|>"
_CALL_END = "<|tool_call_end|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"
_PREFIX = "functions."


def _read_calls(reader: Reader, sink: CallSink) -> Waiting[bool]:
    has_call = False
    while (yield from take_tag(reader, _CALL)):
        call_id = yield from read_name(reader, ends="<")
        name = re.sub(":[0-9]+$", "", call_id.removeprefix(_PREFIX))
        if not name or not (yield from take_tag(reader, _ARGUMENTS)):
            break
        has_call = True
        yield from read_json_arguments(reader, sink, name)
        yield from take_tag(reader, _CALL_END)
    if has_call:
        yield from reader.take(_SECTION_END)
    return has_call


TOOLS = ToolFormat(
    names=("kimi_k2",),
    fits=lambda template: _SECTION in template,
    read=partial(read_tagged, opening=_SECTION, read_calls=_read_calls),
    markers=(_SECTION, _SECTION_END, _CALL, _CALL_END, _ARGUMENTS),
    opening=_SECTION,
    call=(_CALL, _PREFIX, Slot.NAME, ":", Slot.INDEX, _ARGUMENTS, Slot.ARGUMENTS, _CALL_END),
    after_calls=(_SECTION_END,),
    # The id is the only place in which the template shows the name of a function that was called.
    fit_history=partial(with_call_ids, make_id=lambda name, number: f"{_PREFIX}{name}:{number}"),
)
