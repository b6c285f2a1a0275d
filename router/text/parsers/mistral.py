"""Mistral: `[TOOL_CALLS]` comes before a JSON list of calls or, in newer models, before each `NAME[ARGS]{...}`."""

from dataclasses import replace
from functools import partial

from pdserve.router.text.parsers.base import CallSink, ReasoningFormat, Slot, ToolFormat
from pdserve.router.text.parsers.history import with_call_ids
from pdserve.router.text.parsers.json_call import call_layout, read_call
from pdserve.router.text.parsers.reader import Reader, Waiting
from pdserve.router.text.parsers.tagged import is_function_name, read_json_arguments, read_name, read_tagged, take_tag

_OPENING = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"


def _read_calls(reader: Reader, sink: CallSink) -> Waiting[bool]:
    if (yield from take_tag(reader, "[")):
        return (yield from _read_list(reader, sink))
    name = yield from read_name(reader, ends="[{")
    if not is_function_name(name, sink):
        return False
    if (yield from reader.take(_CALL_ID)):
        yield from read_name(reader, ends="[{")
    if not (yield from reader.take(_ARGUMENTS)) and (yield from reader.peek()) != "{":
        return False
    yield from read_json_arguments(reader, sink, name)
    return True


def _read_list(reader: Reader, sink: CallSink) -> Waiting[bool]:
    has_call = False
    while (yield from read_call(reader, sink, any_name=True)):
        has_call = True
        yield from take_tag(reader, ",")
    if has_call:
        yield from reader.take("]")
    return has_call


TOOLS = ToolFormat(
    names=("mistral",),
    fits=lambda template: _OPENING in template and _ARGUMENTS in template,
    read=partial(read_tagged, opening=_OPENING, read_calls=_read_calls),
    markers=(_OPENING, _CALL_ID, _ARGUMENTS),
    opening=_OPENING,
    call=(Slot.NAME, _ARGUMENTS, Slot.ARGUMENTS),
    separator=(_OPENING,),
    # The templates refuse any id that does not have nine characters.
    fit_history=partial(with_call_ids, make_id=lambda _, number: f"call{number:05d}"),
)
LISTED_TOOLS = replace(
    TOOLS,
    fits=lambda template: _OPENING in template and _ARGUMENTS not in template,
    before_calls=("[",),
    call=call_layout("arguments"),
    separator=(", ",),
    after_calls=("]",),
)
REASONING = ReasoningFormat(
    names=("mistral",), fits=lambda template: "[THINK]" in template, start="[THINK]", end="[/THINK]"
)
