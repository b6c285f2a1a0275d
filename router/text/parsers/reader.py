"""Lets a parser be written as if it had all of its text, although the text arrives in pieces.

A parser is a generator that yields when it needs more text. No method of `Reader` decides anything before the text
settles it, so the result does not depend on where the pieces were cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]  # A step of a parser. Call it with `yield from`, which gives its result.
Emit = Callable[[str], None]

SPACE = " \t\r\n"
_AFTER_VALUE = ",:}]" + SPACE


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._ended = False
        self._consumed: list[str] = []

    def feed(self, text: str, *, last: bool) -> None:
        self._text += text
        self._ended = last

    def release(self) -> str:
        """Returns and forgets what was consumed since the last `release` or `pass_until`.

        A parser shows this as text if it turns out not to be markup.
        """
        consumed = self._consumed
        self._consumed = []
        return "".join(consumed)

    def peek(self) -> Waiting[str]:
        """Returns the next character without consuming it. At the end of the text, it returns an empty string."""
        while not self._text and not self._ended:
            yield
        return self._text[:1]

    def skip(self, chars: str = SPACE) -> Waiting[None]:
        while True:
            next_char = yield from self.peek()
            if not next_char or next_char not in chars:
                return
            self._consume(len(self._text) - len(self._text.lstrip(chars)))

    def take(self, marker: str) -> Waiting[bool]:
        """Consumes `marker` if it comes next, and returns whether it did."""
        while len(self._text) < len(marker) and marker.startswith(self._text) and not self._ended:
            yield
        if not self._text.startswith(marker):
            return False
        self._consume(len(marker))
        return True

    def pass_until(self, marker: str, emit: Emit, padding: str = SPACE) -> Waiting[bool]:
        """Emits the text up to `marker`, then consumes the marker and the padding before it.

        Returns False if the text ends without the marker.
        """
        return bool((yield from self.pass_until_any((marker,), emit, padding)))

    def pass_until_any(self, markers: Sequence[str], emit: Emit, padding: str = SPACE) -> Waiting[str]:
        """Does what `pass_until` does for the marker that comes first, and returns that marker or an empty string."""
        self._consumed.clear()
        while not (found := [(self._text.find(marker), marker) for marker in markers if marker in self._text]):
            if self._ended:
                self._pass(len(self._text), emit)
                return ""
            # The end of the text may be the start of a marker, so it is held back with the padding before it.
            held_chars = max(map(self._begun_chars, markers))
            settled = self._text[: len(self._text) - held_chars].rstrip(padding)
            self._pass(len(settled), emit)
            yield
        marker_start, marker = min(found)
        padding_start = len(self._text[:marker_start].rstrip(padding))
        self._pass(padding_start, emit)
        self._consume(marker_start - padding_start + len(marker))
        return marker

    def pass_rest(self, emit: Emit) -> Waiting[None]:
        """Emits all remaining text as it arrives."""
        while (yield from self.peek()):
            self._pass(len(self._text), emit)

    def json_value(self, emit: Emit) -> Waiting[None]:
        """Consumes and emits one JSON value, judging only by its brackets and quotes.

        A "<" outside a string is the start of a tag. It ends a value that the model left open.
        """
        depth = 0
        is_in_string = False
        is_escaped = False
        while (yield from self.peek()):
            for index, char in enumerate(self._text):
                if is_in_string:
                    is_in_string = is_escaped or char != '"'
                    is_escaped = not is_escaped and char == "\\"
                elif char == "<" or (depth == 0 and char in _AFTER_VALUE):
                    emit(self._consume(index))
                    return
                elif char == '"':
                    is_in_string = True
                elif char in "{[":
                    depth += 1
                elif char in "}]":
                    depth -= 1
                    if depth == 0:
                        emit(self._consume(index + 1))
                        return
            emit(self._consume(len(self._text)))

    def _begun_chars(self, marker: str) -> int:
        """Returns how many characters at the end of the text are the start of `marker`."""
        if marker[0] not in self._text:
            return 0
        return next(size for size in range(len(marker) - 1, -1, -1) if self._text.endswith(marker[:size]))

    def _consume(self, size: int) -> str:
        text = self._text[:size]
        self._text = self._text[size:]
        self._consumed.append(text)
        return text

    def _pass(self, size: int, emit: Emit) -> None:
        text = self._text[:size]
        self._text = self._text[size:]
        emit(text)
