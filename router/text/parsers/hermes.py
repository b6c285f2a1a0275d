"""Hermes and Qwen: each call is a JSON object between `<tool_call>` tags, anywhere in the answer."""

from pdserve.router.text.parsers.base import CallSink, ToolFormat
from pdserve.router.text.parsers.json_call import read_call
from pdserve.router.text.parsers.reader import SPACE, Reader, Waiting

_OPENING = "<tool_call>"
_CLOSING = "</tool_call>"


def _read(reader: Reader, sink: CallSink) -> Waiting[None]:
    has_opening = yield from reader.pass_until(_OPENING, sink.add_text)
    while has_opening:
        if (yield from read_call(reader, sink, any_name=True)):
            yield from reader.skip(SPACE + "}")  # Models sometimes write too many closing braces.
            yield from reader.take(_CLOSING)
            reader.release()
            yield from reader.skip()
            if not (yield from reader.peek()):
                return
            if (yield from reader.take(_OPENING)):
                continue
        # What was consumed since the last call turned out not to be a call, so it is text.
        sink.add_text(reader.release())
        has_opening = yield from reader.pass_until(_OPENING, sink.add_text)


def _fits(template: str) -> bool:
    # Qwen3-Coder and GLM use the same tags, but write XML between them.
    return _OPENING in template and "<function=" not in template and "<arg_key>" not in template


TOOLS = ToolFormat(
    names=("hermes", "qwen", "qwen25"),
    fits=_fits,
    read=_read,
    markers=(_OPENING, _CLOSING),
    opening=_OPENING,
    closing=_CLOSING,
)
