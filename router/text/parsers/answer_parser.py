"""Splits a chat answer into reasoning, text and tool calls while it arrives."""

import uuid
from dataclasses import dataclass

from pdserve.router.text.output.delta import CallPiece, Delta, join_calls
from pdserve.router.text.parsers.base import ReasoningFormat, ToolFormat
from pdserve.router.text.parsers.reader import Reader, Waiting


@dataclass(frozen=True, slots=True)
class Markup:
    """What to look for in the answers to one request."""

    reasoning: ReasoningFormat | None = None
    reasoning_is_open: bool = False  # by the prompt
    tools: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    parallel: bool = True  # otherwise calls after the first are dropped
    reasoning_padding: str = ""  # the newlines that the model writes before it opens the reasoning

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.reasoning.markers if self.reasoning else ()), *(self.tools.markers if self.tools else ()))


class AnswerParser:
    """Two parsers in a row: the first takes the reasoning off, and the second finds calls in the rest."""

    def __init__(self, markup: Markup) -> None:
        self.tool_names = markup.tool_names
        self.is_reasoning = markup.reasoning_is_open
        self._markup = markup
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._pieces: list[CallPiece] = []
        self._num_calls = 0
        self._whole = Reader()
        self._rest = Reader()
        self._first = self._read_reasoning(self._whole)
        self._second = markup.tools.read(self._rest, self) if markup.tools else self._rest.pass_rest(self.add_text)

    def feed(self, text: str, *, last: bool = False) -> None:
        self._whole.feed(text, last=last)
        next(self._first, None)
        self._rest.feed("", last=last)
        next(self._second, None)

    def fill(self, delta: Delta) -> None:
        """Gives `delta` what has been found since the last call."""
        delta.reasoning = "".join(self._reasoning)
        delta.text = "".join(self._text)
        delta.calls = join_calls(self._pieces)
        for found in (self._reasoning, self._text, self._pieces):
            found.clear()
        if delta.finish_reason == "stop" and self._num_calls:
            delta.finish_reason = "tool_calls"

    def add_text(self, text: str) -> None:
        self._text.append(text)

    def begin_call(self, name: str) -> None:
        self._num_calls += 1
        self._add_piece(CallPiece(self._num_calls - 1, "", f"call_{uuid.uuid4().hex[:24]}", name))

    def add_arguments(self, text: str) -> None:
        if text:
            self._add_piece(CallPiece(self._num_calls - 1, text))

    def _add_piece(self, piece: CallPiece) -> None:
        if self._markup.parallel or piece.index == 0:
            self._pieces.append(piece)

    def _read_reasoning(self, reader: Reader) -> Waiting[None]:
        def pass_on(text: str) -> None:
            self._rest.feed(text, last=False)

        # Only the newlines around tags are dropped: spaces may be the indentation of code.
        if known := self._markup.reasoning:
            yield from reader.skip("\n")
            if self.is_reasoning or (yield from reader.take(known.start)):
                self.is_reasoning = True
                yield from reader.skip("\n")
                yield from reader.pass_until(known.end, self._reasoning.append, "\n")
                self.is_reasoning = False
                yield from reader.skip("\n")
            if known.wrapper and (yield from reader.take(known.wrapper[0])):
                yield from reader.skip("\n")
                yield from reader.pass_until(known.wrapper[1], pass_on, "\n")
                yield from reader.skip("\n")
        yield from reader.pass_rest(pass_on)
