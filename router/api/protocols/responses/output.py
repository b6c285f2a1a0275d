"""Builds a response's output items from deltas, together with the events that describe each step to a stream."""

from collections.abc import Iterator, Sequence

import msgspec

from pdserve.router.api.protocols.responses.ids import item_id
from pdserve.router.api.protocols.responses.tools import Toolset, custom_input
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta, ToolCallDelta

# Each event is its type without the prefix "response.", and its other fields.
Events = Iterator[tuple[str, Json]]

# The name of an item's text in its events, by the type of the item.
_TEXT_NAMES = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class OutputBuilder:
    """One item is open at a time. A dict is never changed after it has appeared in an event."""

    def __init__(self, response_id: str, toolset: Toolset) -> None:
        self._response_id = response_id
        self._toolset = toolset
        self.items: list[Json] = []  # The items that are done.
        self._open_item: Json | None = None
        self._text_pieces: list[str] = []
        self._dropped_call_index: int | None = None
        self._logprobs: list[bytes] = []  # Those of the open message.

    def add(self, delta: Delta, logprobs: Sequence[bytes] = ()) -> Events:
        """The delta is added only as the events are consumed. `logprobs` has the JSON for each token of its text."""
        # The rest of the open call's arguments comes before any text that follows the call.
        for call in delta.calls:
            if call.id is None and call.index != self._dropped_call_index:
                yield from self._write(call.arguments)
        yield from self._write_to("reasoning", delta.reasoning)
        yield from self._write_to("message", delta.text, logprobs)
        for call in delta.calls:
            if call.id is not None:
                yield from self._begin_call(call)
        if delta.finish_reason:
            if self._open_item is None:
                yield from self._begin_text_item("message")
            yield from self._end("incomplete" if delta.finish_reason == "length" else "completed")

    def _write_to(self, item_type: str, text: str, logprobs: Sequence[bytes] = ()) -> Events:
        if not text:
            return
        if self._open_item is None or self._open_item["type"] != item_type:
            yield from self._begin_text_item(item_type)
        yield from self._write(text, logprobs)

    def _begin_call(self, call: ToolCallDelta) -> Events:
        assert call.name is not None
        if not self._toolset.allows(call.name):
            self._dropped_call_index = call.index
            return
        tool = self._toolset.called(call.name)
        fields: Json = {"call_id": call.id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.type == "custom":
            yield from self._begin("custom_tool_call", {**fields, "input": ""})
        else:
            yield from self._begin("function_call", {**fields, "arguments": ""})
        yield from self._write(call.arguments)

    def _begin_text_item(self, item_type: str) -> Events:
        fields: Json = {"summary": []} if item_type == "reasoning" else {"role": "assistant"}
        yield from self._begin(item_type, {**fields, "content": []})
        yield "content_part.added", {**self._location(), "part": _content_part(item_type, "")}

    def _begin(self, item_type: str, fields: Json) -> Events:
        yield from self._end("completed")
        new_id = item_id(self._response_id, item_type, index=len(self.items))
        self._open_item = {"id": new_id, "type": item_type, "status": "in_progress", **fields}
        yield "output_item.added", {"output_index": len(self.items), "item": self._open_item}

    def _write(self, text: str, logprobs: Sequence[bytes] = ()) -> Events:
        if not text:
            return
        assert self._open_item is not None
        self._text_pieces.append(text)
        self._logprobs += logprobs
        # A custom tool's input is known only when the JSON around it is complete.
        if self._open_item["type"] != "custom_tool_call":
            yield self._text_event("delta", logprobs, delta=text)

    def _end(self, status: str) -> Events:
        if self._open_item is None:
            return
        item_type = self._open_item["type"]
        text = "".join(self._text_pieces)
        item = {**self._open_item, "status": status}
        if item_type == "function_call":
            item["arguments"] = text
            yield self._text_event("done", name=item["name"], arguments=text)
        elif item_type == "custom_tool_call":
            item["input"] = custom_input(text)
            yield self._text_event("delta", delta=item["input"])
            yield self._text_event("done", input=item["input"])
        else:
            part = _content_part(item_type, text, self._logprobs)
            item["content"] = [part]
            yield self._text_event("done", self._logprobs, text=text)
            yield "content_part.done", {**self._location(), "part": part}
        yield "output_item.done", {"output_index": len(self.items), "item": item}
        self.items.append(item)
        self._open_item = None
        self._text_pieces = []
        self._logprobs = []

    def _text_event(self, step: str, logprobs: Sequence[bytes] = (), **fields: object) -> tuple[str, Json]:
        assert self._open_item is not None
        item_type = self._open_item["type"]
        if item_type == "message":
            fields["logprobs"] = _json_array(logprobs)
        return f"{_TEXT_NAMES[item_type]}.{step}", {**self._location(), **fields}

    def _location(self) -> Json:
        """Returns the fields by which an event refers to the open item."""
        assert self._open_item is not None
        location = {"item_id": self._open_item["id"], "output_index": len(self.items)}
        if "content" in self._open_item:
            location["content_index"] = 0
        return location


def without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return {**item, "content": [{**part, "logprobs": []} for part in item["content"]]}


def _json_array(encoded_values: Sequence[bytes]) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % b",".join(encoded_values))


def _content_part(item_type: str, text: str, logprobs: Sequence[bytes] = ()) -> Json:
    part: Json = {"type": _TEXT_NAMES[item_type], "text": text}
    if item_type == "message":
        part |= {"annotations": [], "logprobs": _json_array(logprobs)}
    return part
