"""Finds stop strings in text that arrives in pieces, and holds back text that may be the start of one."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress

from pdserve.router.text.parsers.reader import Reader


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._include = include
        self._stops = sorted(stop for stop in stops if stop)
        self._first_chars = {stop[0] for stop in self._stops}
        self._held = ""
        # Whether each held character may be shown. It is empty while no hidden text is held.
        self._is_shown: list[bool] = []
        self.is_active = True  # While this is false, all text passes.
        self.found = ""  # The stop string that was found.

    def feed(self, piece: str) -> str:
        """Returns the text that can be shown. Once `found` is set, the text has ended."""
        if self.found:
            return ""
        if not self.is_active:
            return piece
        self._held += piece
        if self._is_shown:
            self._is_shown += [True] * len(piece)
        return self._release()

    def feed_hidden(self, piece: str) -> str:
        """Like `feed`, for the text of a special token. That can match a stop string, but is not shown otherwise."""
        if self.found or not self.is_active:
            return ""
        text = self._held + piece
        if self._first_match(text) is None and self._start_of_possible_stop(text) == len(text):
            # No stop string needs this token, and one may still be made of the text on both sides of it.
            return ""
        self._is_shown = (self._is_shown or [True] * len(self._held)) + [False] * len(piece)
        self._held = text
        return self._release()

    def flush(self) -> str:
        return "" if self.found else self._take(len(self._held))

    def _release(self) -> str:
        match = self._first_match(self._held)
        if match is None:
            return self._take(self._start_of_possible_stop(self._held))
        end, start = match
        self.found = self._held[start:end]
        return self._take(start) + (self.found if self._include else "")

    def _take(self, num_chars: int) -> str:
        text = self._held[:num_chars]
        self._held = self._held[num_chars:]
        if self._is_shown:
            text = "".join(compress(text, self._is_shown))
            del self._is_shown[:num_chars]
        return text

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """Returns the end and the start of the stop that ends first, which does not depend on how the text was cut."""
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        return min(matches) if matches else None

    def _start_of_possible_stop(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._first_chars and self._begins_a_stop(text[start:]):
                return start
        return len(text)

    def _begins_a_stop(self, text: str) -> bool:
        """Uses binary search: in sorted order, the stops that begin with a text come right after that text."""
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class StoppingReader(Reader):
    """A reader whose text ends at the first stop string."""

    def __init__(self, stops: StopStrings) -> None:
        super().__init__()
        self.stops = stops

    def feed(self, text: str, *, last: bool) -> None:
        shown = self.stops.feed(text) if text else ""
        super().feed(shown + self.stops.flush() if last else shown, last=last)

    def feed_hidden(self, text: str) -> None:
        super().feed(self.stops.feed_hidden(text), last=False)
