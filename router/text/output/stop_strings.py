"""Finds stop strings in text that arrives in pieces, and holds back text that may be the start of one."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._include = include
        self._stops = sorted(stop for stop in stops if stop)
        self._first_chars = {stop[0] for stop in self._stops}
        self._held = ""
        self.found = ""  # The stop string that was found.

    def feed(self, piece: str) -> str:
        """Returns the text that can be shown. Once `found` is set, the text has ended."""
        text = self._held + piece
        # The stop that ends first wins, so the result does not depend on where the pieces were cut.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            self._held = ""
            return text[: end if self._include else start]
        for start, char in enumerate(text):
            if char in self._first_chars and self._begins_a_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        self._held = ""
        return text

    def _begins_a_stop(self, text: str) -> bool:
        """Uses binary search: in sorted order, the stops that begin with a text come right after that text."""
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held
