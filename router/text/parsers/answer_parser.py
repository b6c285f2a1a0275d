"""Splits a chat answer into reasoning, text and tool calls while it arrives."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from pdserve.router.text.output.delta import Delta, ToolCallDelta, join_call_deltas
from pdserve.router.text.parsers.base import ReasoningFormat, ToolFormat
from pdserve.router.text.parsers.reader import Reader, Waiting


@dataclass(frozen=True, slots=True)
class AnswerMarkup:
    """The formats of reasoning and tool calls to look for in the answers to one request."""

    reasoning: ReasoningFormat | None = None
    reasoning_is_open: bool = False  # The prompt has already opened the reasoning.
    tools: ToolFormat | None = None
    tool_schemas: Mapping[str, object] = field(default_factory=dict)  # The schema of each tool's arguments, by name.
    parallel: bool = True  # If this is false, every call after the first is dropped.
    reasoning_padding: str = ""  # The newlines that the model writes before it opens the reasoning.

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning_markers = self.reasoning.markers if self.reasoning else ()
        tool_markers = self.tools.markers if self.tools else ()
        return reasoning_markers + tool_markers


class AnswerParser:
    """Runs two parsers in a row. The first separates the reasoning, and the second finds tool calls in the rest."""

    def __init__(self, markup: AnswerMarkup, content_reader: Reader | None = None) -> None:
        """`content_reader` gets the text that follows the reasoning. The caller's own reader can cut that text."""
        self.tool_schemas = markup.tool_schemas
        self.is_reasoning = markup.reasoning_is_open
        self._markup = markup
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._call_deltas: list[ToolCallDelta] = []
        self._num_calls = 0
        self._answer_reader = Reader()
        self._content_reader = content_reader or Reader()
        self._reasoning_parser = self._read_reasoning(self._answer_reader)
        if markup.tools:
            self._content_parser = markup.tools.read(self._content_reader, self)
        else:
            self._content_parser = self._content_reader.pass_rest(self.add_text)

    def feed(self, text: str, *, last: bool = False) -> None:
        self._answer_reader.feed(text, last=last)
        next(self._reasoning_parser, None)
        self._content_reader.feed("", last=last)
        next(self._content_parser, None)

    def fill(self, delta: Delta) -> None:
        """Moves the reasoning, text and calls that have been found since the last `fill` into `delta`."""
        delta.reasoning = "".join(self._reasoning)
        delta.text = "".join(self._text)
        delta.calls = join_call_deltas(self._call_deltas)
        self._reasoning.clear()
        self._text.clear()
        self._call_deltas.clear()
        if delta.finish_reason == "stop" and self._num_calls:
            delta.finish_reason = "tool_calls"

    def add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def add_text(self, text: str) -> None:
        self._text.append(text)

    def begin_call(self, name: str) -> None:
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        self._add_call_delta(ToolCallDelta(index=self._num_calls, arguments="", id=call_id, name=name))
        self._num_calls += 1

    def add_arguments(self, text: str) -> None:
        if text:
            self._add_call_delta(ToolCallDelta(index=self._num_calls - 1, arguments=text))

    def _add_call_delta(self, call_delta: ToolCallDelta) -> None:
        if self._markup.parallel or call_delta.index == 0:
            self._call_deltas.append(call_delta)

    def _read_reasoning(self, reader: Reader) -> Waiting[None]:
        def pass_on(text: str) -> None:
            self._content_reader.feed(text, last=False)

        reasoning_format = self._markup.reasoning
        if reasoning_format and reasoning_format.read:
            yield from reasoning_format.read(reader, self, pass_on)
        elif reasoning_format:
            # Only the newlines around tags are dropped: spaces may be the indentation of code.
            yield from reader.skip("\n")
            if self.is_reasoning or (yield from reader.take(reasoning_format.start)):
                self.is_reasoning = True
                yield from reader.skip("\n")
                yield from reader.pass_until(reasoning_format.end, self.add_reasoning, padding="\n")
                self.is_reasoning = False
                yield from reader.skip("\n")
            if reasoning_format.wrapper:
                opening, closing = reasoning_format.wrapper
                if (yield from reader.take(opening)):
                    yield from reader.skip("\n")
                    yield from reader.pass_until(closing, pass_on, padding="\n")
                    yield from reader.skip("\n")
        yield from reader.pass_rest(pass_on)
