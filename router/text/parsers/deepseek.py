"""DeepSeek: all calls stand in one section. Each is a name and a JSON object, which V3 and R1 put in a code fence."""

from dataclasses import replace
from functools import partial

from pdserve.router.text.parsers.base import CallSink, Slot, ToolFormat
from pdserve.router.text.parsers.reader import Reader, Waiting
from pdserve.router.text.parsers.tagged import read_json_arguments, read_name, read_tagged, take_tag

_SECTION = "<\uff5ctool▁calls▁begin\uff5c>"
_SECTION_END = "<\uff5ctool▁calls▁end\uff5c>"
_CALL = "<\uff5ctool▁call▁begin\uff5c>"
_CALL_END = "<\uff5ctool▁call▁end\uff5c>"
_SEPARATOR = "<\uff5ctool▁sep\uff5c>"
_FENCE = "```"


def _read_calls(reader: Reader, sink: CallSink) -> Waiting[bool]:
    has_call = False
    while (yield from take_tag(reader, _CALL)):
        name = yield from read_name(reader, ends="<")
        if not (yield from take_tag(reader, _SEPARATOR)):
            break
        # V3 and R1 write the call's type before the separator, and its name after it.
        if name == "function" and (yield from reader.peek()) != "{":
            name = yield from read_name(reader, ends="<{`")
        if not name:
            break
        if (yield from take_tag(reader, _FENCE)):
            yield from reader.take("json")
        has_call = True
        yield from read_json_arguments(reader, sink, name)
        yield from take_tag(reader, _FENCE)
        yield from take_tag(reader, _CALL_END)
    if has_call:
        yield from reader.take(_SECTION_END)
    return has_call


TOOLS_V31 = ToolFormat(
    names=("deepseek_v31",),
    fits=lambda template: _SECTION in template and _SEPARATOR in template,
    read=partial(read_tagged, opening=_SECTION, read_calls=_read_calls),
    markers=(_SECTION, _SECTION_END, _CALL, _CALL_END, _SEPARATOR),
    opening=_SECTION,
    call=(_CALL, Slot.NAME, _SEPARATOR, Slot.ARGUMENTS, _CALL_END),
    after_calls=(_SECTION_END,),
)
TOOLS_V3 = replace(
    TOOLS_V31,
    names=("deepseek_v3",),
    fits=lambda template: TOOLS_V31.fits(template) and f"{_FENCE}json" in template,
    call=(_CALL, "function", _SEPARATOR, Slot.NAME, f"\n{_FENCE}json\n", Slot.ARGUMENTS, f"\n{_FENCE}", _CALL_END),
    separator=("\n",),
)
