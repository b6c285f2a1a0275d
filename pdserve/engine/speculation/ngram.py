"""Drafts from the sequence's own tokens: what followed its last few tokens when they occurred before."""

from dataclasses import dataclass
from typing import Self

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.speculation.base import MAX_TOKENS, NO_GUESS, Drafter, Guess, Speculation
from pdserve.engine.speculation.keys import Keys, refusal

_MAX_LOOKUP = 64
# A draft's grade is the length of the match before it, in steps that widen, since long matches are much alike.
_GRADES = (0, 1, 2, 3, 4, 5, 5, 6, 6, 6, 7, 7, 7, 7, 7, 7, 8)
_TOP_LENGTH = len(_GRADES) - 1


@dataclass(frozen=True)
class Ngram(Speculation):
    method = "ngram"
    aliases = ("ngram_match", "ngram_gpu")

    shortest: int
    longest: int

    @classmethod
    def read(cls, keys: Keys, max_batch: int) -> Self:
        tokens = keys.number("num_speculative_tokens", most=MAX_TOKENS)
        shortest = keys.number("prompt_lookup_min", "min_ngram_size", most=_MAX_LOOKUP)
        longest = keys.number("prompt_lookup_max", "max_ngram_size", most=_MAX_LOOKUP) or max(5, shortest or 0)
        if shortest and shortest > longest:
            raise refusal(f"the shortest n-gram, {shortest}, is longer than the longest, {longest}")
        return cls(tokens or 8, max_batch, shortest or min(2, longest), longest)

    def drafter(self) -> Drafter:
        return _Lookup(self.shortest, self.longest)


class _Lookup(Drafter):
    """Follows a match for as long as it holds, and searches only when it breaks.

    The tokens are kept as a string, a character each. One pass of `rfind` over that is far cheaper than a step's
    attention over the same tokens, and an index would stall the engine while it took in a long prompt.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest = shortest
        self._longest = longest
        self._text = ""
        self._source = self._length = 0  # the `_length` tokens before `_source` equal the last ones

    def guess(self, tokens: list[int], count: int) -> Guess:
        if new := "".join([chr(token & 0xFFFFF) for token in tokens[len(self._text) :]]):
            self._text += new
            if self._length and self._text.startswith(new, self._source):
                self._source, self._length = self._source + len(new), self._length + len(new)
            else:
                self._search()
        if not self._length:
            return NO_GUESS
        found = tokens[self._source : self._source + count]
        # A match that runs into the end is a loop.
        drafts = (found * ceil_div(count, len(found)))[:count]
        return Guess(drafts, [_GRADES[min(self._length + index, _TOP_LENGTH)] for index in range(count)])

    def _search(self) -> None:
        """The latest of the longest matches. A longer one can only lie further back, so this is one pass."""
        text = self._text
        size = self._shortest
        before = len(self._text) - 1
        self._length = 0
        while size <= min(self._longest, before) and (start := text.rfind(text[-size:], 0, before)) >= 0:
            source = start + size
            length = size
            while length < min(source, _MAX_LOOKUP) and text[source - length - 1] == text[-length - 1]:
                length += 1
            self._source = source
            self._length = length
            size = length + 1
            before = source - 1
