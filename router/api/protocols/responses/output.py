"""Builds a response's output items from deltas, together with the events that describe each step to a stream."""

import uuid
from collections.abc import Iterator

from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta

# Each event is its type without the prefix "response.", and its other fields.
Events = Iterator[tuple[str, Json]]

# Both are by the type of the item.
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_TEXT_NAMES = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


class OutputBuilder:
    """One item is open at a time. A dict is never changed after it has appeared in an event."""

    def __init__(self) -> None:
        self.items: list[Json] = []  # The items that are done.
        self._open_item: Json | None = None
        self._text_pieces: list[str] = []

    def add(self, delta: Delta) -> Events:
        """The delta is added only as the events are consumed."""
        # The rest of the open call's arguments comes before any text that follows the call.
        for call in delta.calls:
            if call.id is None:
                yield from self._write(call.arguments)
        yield from self._write_to("reasoning", delta.reasoning)
        yield from self._write_to("message", delta.text)
        for call in delta.calls:
            if call.id is not None:
                yield from self._begin("function_call", {"call_id": call.id, "name": call.name, "arguments": ""})
                yield from self._write(call.arguments)
        if delta.finish_reason:
            if self._open_item is None:
                yield from self._begin_text_item("message")
            yield from self._end("incomplete" if delta.finish_reason == "length" else "completed")

    def _write_to(self, item_type: str, text: str) -> Events:
        if not text:
            return
        if self._open_item is None or self._open_item["type"] != item_type:
            yield from self._begin_text_item(item_type)
        yield from self._write(text)

    def _begin_text_item(self, item_type: str) -> Events:
        fields: Json = {"summary": []} if item_type == "reasoning" else {"role": "assistant"}
        yield from self._begin(item_type, {**fields, "content": []})
        yield "content_part.added", {**self._location(), "part": _content_part(item_type, "")}

    def _begin(self, item_type: str, fields: Json) -> Events:
        yield from self._end("completed")
        item_id = f"{_ID_PREFIXES[item_type]}_{uuid.uuid4().hex}"
        self._open_item = {"id": item_id, "type": item_type, "status": "in_progress", **fields}
        yield "output_item.added", {"output_index": len(self.items), "item": self._open_item}

    def _write(self, text: str) -> Events:
        if text:
            self._text_pieces.append(text)
            yield self._text_event("delta", delta=text)

    def _end(self, status: str) -> Events:
        if self._open_item is None:
            return
        item_type = self._open_item["type"]
        text = "".join(self._text_pieces)
        item = {**self._open_item, "status": status}
        if item_type == "function_call":
            item["arguments"] = text
            yield self._text_event("done", name=item["name"], arguments=text)
        else:
            item["content"] = [_content_part(item_type, text)]
            yield self._text_event("done", text=text)
            yield "content_part.done", {**self._location(), "part": _content_part(item_type, text)}
        yield "output_item.done", {"output_index": len(self.items), "item": item}
        self.items.append(item)
        self._open_item = None
        self._text_pieces = []

    def _text_event(self, step: str, **fields: object) -> tuple[str, Json]:
        assert self._open_item is not None
        item_type = self._open_item["type"]
        if item_type == "message":
            fields["logprobs"] = []
        return f"{_TEXT_NAMES[item_type]}.{step}", {**self._location(), **fields}

    def _location(self) -> Json:
        """Returns the fields by which an event refers to the open item."""
        assert self._open_item is not None
        location = {"item_id": self._open_item["id"], "output_index": len(self.items)}
        if self._open_item["type"] != "function_call":
            location["content_index"] = 0
        return location


def _content_part(item_type: str, text: str) -> Json:
    part: Json = {"type": _TEXT_NAMES[item_type], "text": text}
    if item_type == "message":
        part |= {"annotations": [], "logprobs": []}
    return part
