"""Llama 3: calls are bare JSON objects, at the start of the answer or after `<|python_tag|>`."""

from pdserve.router.text.parsers.base import CallSink, ToolFormat
from pdserve.router.text.parsers.json_call import call_layout, read_call
from pdserve.router.text.parsers.reader import SPACE, Reader, Waiting

_TAG = "<|python_tag|>"


def _read(reader: Reader, sink: CallSink) -> Waiting[None]:
    while True:
        # Only a known tool's name distinguishes a call from an answer that happens to be JSON.
        while (yield from read_call(reader, sink, any_name=False)):
            reader.release()
            yield from reader.skip(SPACE + ";")
            if not (yield from reader.peek()):
                return
        if not (yield from reader.take(_TAG)):
            sink.add_text(reader.release())
            if not (yield from reader.pass_until(_TAG, sink.add_text)):
                return


TOOLS = ToolFormat(
    names=("llama3_json", "llama3", "llama4_json"),
    fits=lambda template: "<|start_header_id|>" in template and "ipython" in template,
    read=_read,
    markers=(_TAG,),
    call=call_layout("parameters"),
    separator=("\n",),
    parallel=False,
)
