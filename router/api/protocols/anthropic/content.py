"""Lays out an answer as content blocks: whole, or as the events of a stream."""

from collections.abc import Container, Iterator

import msgspec

from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.memory import MemoryReservation
from pdserve.router.api.parsing.body import check_structure
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta, ToolCallDelta

# Some clients drop a thinking block that has no signature. Nothing checks it when the block comes back.
_SIGNATURE = "unsigned"


def whole_content(output: Delta) -> list[Json]:
    blocks: list[Json] = []
    if output.reasoning:
        blocks.append({"type": "thinking", "thinking": output.reasoning, "signature": _SIGNATURE})
    if output.text:
        blocks.append({"type": "text", "text": output.text})
    for call in output.calls:
        blocks.append(_tool_use(call, tool_input=msgspec.Raw(_object_or_empty(call.arguments.encode()))))
    return blocks


class ContentEvents:
    """Turns deltas into `content_block_*` events. One block is open at a time.

    Clients raise on input that is not JSON, so a call's input is held back until it is whole and can be checked. The
    input of `eager_tools` is sent as it arrives.
    """

    def __init__(self, *, eager_tools: Container[str], memory: MemoryReservation) -> None:
        self._eager_tools = eager_tools
        self._memory = memory
        self._index = -1
        self._open_type: str | None = None
        self._held_input: bytearray | None = None  # None unless a call is open whose input is held back.

    def add(self, delta: Delta) -> Iterator[Json]:
        """The delta is added only as the events are consumed."""
        begun_calls = [call for call in delta.calls if call.id is not None]
        if len(begun_calls) < len(delta.calls):
            # The first entry continues the open call, which comes before any text that follows that call.
            yield from self._write_input(delta.calls[0].arguments)
        if delta.reasoning:
            if self._open_type != "thinking":
                yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta_event(type="thinking_delta", thinking=delta.reasoning)
        if delta.text:
            if self._open_type != "text":
                yield from self._start({"type": "text", "text": ""})
            yield self._delta_event(type="text_delta", text=delta.text)
        for call in begun_calls:
            yield from self._start(_tool_use(call, tool_input={}))
            self._held_input = None if call.name in self._eager_tools else bytearray()
            yield from self._write_input(call.arguments)
        if delta.finish_reason:
            yield from self._stop()

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._index += 1
        self._open_type = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _write_input(self, text: str) -> Iterator[Json]:
        if self._held_input is not None:
            encoded = text.encode()
            self._memory.reserve(len(encoded), is_running=True)
            self._held_input += encoded
        elif text:
            yield self._delta_event(type="input_json_delta", partial_json=text)

    def _stop(self) -> Iterator[Json]:
        if self._open_type is None:
            return
        if self._open_type == "thinking":
            yield self._delta_event(type="signature_delta", signature=_SIGNATURE)
        if self._held_input is not None:
            yield self._delta_event(type="input_json_delta", partial_json=_object_or_empty(self._held_input).decode())
        yield {"type": "content_block_stop", "index": self._index}
        self._open_type = None
        self._held_input = None

    def _delta_event(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _tool_use(call: ToolCallDelta, *, tool_input: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": tool_input}


def _object_or_empty(arguments: bytes | bytearray) -> bytes:
    """A call's input must be an object. One that the model broke or could not finish becomes an empty object."""
    try:
        check_structure(arguments)
        msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, ApiError):
        return b"{}"
    return bytes(arguments)
