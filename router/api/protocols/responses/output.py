"""Builds a response's output items from deltas, with the events that tell a stream's client of each step."""

import uuid
from collections.abc import Iterator

from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta

Events = Iterator[tuple[str, Json]]  # the type, less "response.", and the other fields

# For each type of item: the start of its id, and the name of its text in events.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class Output:
    """One item is open at a time. No dict is changed once it has been in an event."""

    def __init__(self) -> None:
        self.items: list[Json] = []  # those that are done
        self._open: Json | None = None
        self._pieces: list[str] = []

    def add(self, delta: Delta) -> Events:
        for piece in delta.calls:
            if piece.id is None:  # The rest of the open call comes before any text that follows it.
                yield from self._write(piece.arguments)
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                if self._open is None or self._open["type"] != kind:
                    yield from self._begin(kind)
                yield from self._write(text)
        for piece in delta.calls:
            if piece.id is not None:
                yield from self._begin("function_call", call_id=piece.id, name=piece.name)
                yield from self._write(piece.arguments)
        if delta.finish_reason:
            if self._open is None:
                yield from self._begin("message")
            yield from self._end("incomplete" if delta.finish_reason == "length" else "completed")

    def _begin(self, kind: str, **fields: object) -> Events:
        yield from self._end("completed")
        own: dict[str, Json] = {
            "reasoning": {"summary": [], "content": []},
            "message": {"role": "assistant", "content": []},
            "function_call": {**fields, "arguments": ""},
        }
        self._open = {"id": f"{_KINDS[kind][0]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **own[kind]}
        yield "output_item.added", {"output_index": len(self.items), "item": self._open}
        if kind != "function_call":
            yield "content_part.added", {**self._place(), "part": _part(kind, "")}

    def _write(self, text: str) -> Events:
        if text:
            self._pieces.append(text)
            yield self._about_text("delta", delta=text)

    def _end(self, status: str) -> Events:
        if self._open is None:
            return
        kind = self._open["type"]
        text = "".join(self._pieces)
        item = {**self._open, "status": status}
        if kind == "function_call":
            item["arguments"] = text
            yield self._about_text("done", name=item["name"], arguments=text)
        else:
            item["content"] = [_part(kind, text)]
            yield self._about_text("done", text=text)
            yield "content_part.done", {**self._place(), "part": _part(kind, text)}
        yield "output_item.done", {"output_index": len(self.items), "item": item}
        self.items.append(item)
        self._open = None
        self._pieces = []

    def _about_text(self, step: str, **fields: object) -> tuple[str, Json]:
        assert self._open is not None
        if (kind := self._open["type"]) == "message":
            fields["logprobs"] = []
        return f"{_KINDS[kind][1]}.{step}", {**self._place(), **fields}

    def _place(self) -> Json:
        assert self._open is not None
        place = {"item_id": self._open["id"], "output_index": len(self.items)}
        return place if self._open["type"] == "function_call" else {**place, "content_index": 0}


def _part(kind: str, text: str) -> Json:
    part: Json = {"type": _KINDS[kind][1], "text": text}
    return {**part, "annotations": [], "logprobs": []} if kind == "message" else part
