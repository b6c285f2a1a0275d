"""Lets a parser be written as if it had all of its text, although the text arrives in pieces.

A parser is a generator, and yields when it needs more. No method here decides anything before the text settles it,
so the result does not depend on where the pieces were cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = " \t\r\n"


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._ended = False
        self._taken: list[str] = []

    def feed(self, text: str, *, last: bool) -> None:
        self._text += text
        self._ended = last

    def release(self) -> str:
        """Returns what was consumed since the last release or passed text, for when it was no markup after all."""
        taken = self._taken
        self._taken = []
        return "".join(taken)

    def peek(self) -> Waiting[str]:
        """The next character, or none at the end."""
        while not self._text and not self._ended:
            yield
        return self._text[:1]

    def skip(self, chars: str = SPACE) -> Waiting[None]:
        while (char := (yield from self.peek())) and char in chars:
            self._consume(len(self._text) - len(self._text.lstrip(chars)))

    def take(self, marker: str) -> Waiting[bool]:
        """Consumes `marker` if it comes next."""
        while len(self._text) < len(marker) and marker.startswith(self._text) and not self._ended:
            yield
        if found := self._text.startswith(marker):
            self._consume(len(marker))
        return found

    def pass_until(self, marker: str, emit: Emit, padding: str = SPACE) -> Waiting[bool]:
        """Passes text on, and consumes `marker` with the padding before it. False if the text ended first."""
        self._taken.clear()
        while (start := self._text.find(marker)) < 0:
            if self._ended:
                self._pass(len(self._text), emit)
                return False
            held = next(size for size in range(len(marker) - 1, -1, -1) if self._text.endswith(marker[:size]))
            self._pass(len(self._text[: len(self._text) - held].rstrip(padding)), emit)
            yield
        before = len(self._text[:start].rstrip(padding))
        self._pass(before, emit)
        self._consume(start - before + len(marker))
        return True

    def pass_rest(self, emit: Emit) -> Waiting[None]:
        while (yield from self.peek()):
            self._pass(len(self._text), emit)

    def json_value(self, emit: Emit) -> Waiting[None]:
        """Consumes one value, by its brackets and quotes alone. A tag ends a value that the model left open."""
        depth = 0
        quoted = False
        escaped = False
        while (yield from self.peek()):
            for at, char in enumerate(self._text):
                if quoted:
                    quoted = escaped or char != '"'
                    escaped = not escaped and char == "\\"
                elif char == "<" or (not depth and char in ",:}]" + SPACE):
                    return emit(self._consume(at))
                elif char in "}]" and depth == 1:
                    return emit(self._consume(at + 1))
                else:
                    quoted = char == '"'
                    depth += (char in "{[") - (char in "}]")
            emit(self._consume(len(self._text)))
        return None

    def _consume(self, size: int) -> str:
        text = self._text[:size]
        self._text = self._text[size:]
        self._taken.append(text)
        return text

    def _pass(self, size: int, emit: Emit) -> None:
        text = self._text[:size]
        self._text = self._text[size:]
        emit(text)
