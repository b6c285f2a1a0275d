"""Hermes and Qwen: each call is a JSON object between `<tool_call>` tags, anywhere in the answer."""

from functools import partial

from pdserve.router.text.parsers.base import CallSink, ToolFormat
from pdserve.router.text.parsers.json_call import call_layout, read_call
from pdserve.router.text.parsers.reader import SPACE, Reader, Waiting
from pdserve.router.text.parsers.tagged import read_tagged

_OPENING = "<tool_call>"
_CLOSING = "</tool_call>"


def _read_call(reader: Reader, sink: CallSink) -> Waiting[bool]:
    if not (yield from read_call(reader, sink, any_name=True)):
        return False
    yield from reader.skip(SPACE + "}")  # Models sometimes write too many closing braces.
    yield from reader.take(_CLOSING)
    return True


def _fits(template: str) -> bool:
    # Qwen3-Coder and GLM use the same tags, but write XML between them.
    return _OPENING in template and "<function=" not in template and "<arg_key>" not in template


TOOLS = ToolFormat(
    names=("hermes", "qwen", "qwen25"),
    fits=_fits,
    read=partial(read_tagged, opening=_OPENING, read_calls=_read_call),
    markers=(_OPENING, _CLOSING),
    opening=_OPENING,
    call=("\n", *call_layout("arguments"), "\n", _CLOSING),
    separator=("\n", _OPENING),
)
