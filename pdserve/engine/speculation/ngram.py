"""Drafts by prompt lookup: the tokens that followed the sequence's last few tokens when those occurred before."""

from typing import Annotated

import msgspec

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.speculation.base import NO_GUESS, Drafter, Guess, Speculation

_MAX_MATCH_LEN = 64
_MatchLen = Annotated[int, msgspec.Meta(ge=1, le=_MAX_MATCH_LEN)]
# A draft's grade, by the length of the match before it. Long matches are much alike, so they share grades.
_GRADES = (0, 1, 2, 3, 4, 5, 5, 6, 6, 6, 7, 7, 7, 7, 7, 7, 8)


class Ngram(Speculation, tag="ngram", frozen=True, kw_only=True):
    aliases = ("ngram_match", "ngram_gpu")

    prompt_lookup_min: _MatchLen | None = None
    prompt_lookup_max: _MatchLen | None = None
    min_ngram_size: _MatchLen | None = None
    max_ngram_size: _MatchLen | None = None

    def __post_init__(self) -> None:
        shortest, longest = self.match_lengths()
        if shortest > longest:
            raise ValueError(f"the shortest n-gram, {shortest}, is longer than the longest, {longest}")

    @property
    def tokens(self) -> int:
        return self.num_speculative_tokens or 8

    def match_lengths(self) -> tuple[int, int]:
        """Returns the shortest match that counts, and the length at which the search for a longer one ends."""
        shortest = self._either("prompt_lookup_min", "min_ngram_size")
        longest = self._either("prompt_lookup_max", "max_ngram_size") or max(5, shortest or 0)
        return shortest or min(2, longest), longest

    def drafter(self) -> Drafter:
        shortest, longest = self.match_lengths()
        return _PromptLookup(shortest, longest)


class _PromptLookup(Drafter):
    """Follows a match for as long as it holds, and searches only when it breaks.

    The tokens are kept as a string, with a character for each. One pass of `rfind` over that is far cheaper than a
    step's attention over the same tokens, whereas building an index of a long prompt would stall the engine.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest = shortest
        self._longest = longest
        self._text = ""
        # The `_match_len` tokens before the position `_match_end` equal the sequence's last ones.
        self._match_end = 0
        self._match_len = 0

    def guess(self, tokens: list[int], count: int) -> Guess:
        if new_text := "".join([chr(token & 0xFFFFF) for token in tokens[len(self._text) :]]):
            self._text += new_text
            if self._match_len and self._text.startswith(new_text, self._match_end):
                self._match_end += len(new_text)
                self._match_len += len(new_text)
            else:
                self._search()
        if not self._match_len:
            return NO_GUESS
        continuation = tokens[self._match_end : self._match_end + count]
        # A continuation that runs into the sequence's end is a loop, so it is repeated.
        drafts = (continuation * ceil_div(count, len(continuation)))[:count]
        grades = [_GRADES[min(self._match_len + index, len(_GRADES) - 1)] for index in range(count)]
        return Guess(drafts, grades)

    def _search(self) -> None:
        """Finds the latest of the longest matches. A longer match can only lie further back, so this is one pass."""
        text = self._text
        wanted_len = self._shortest
        search_end = len(text) - 1
        self._match_len = 0
        while wanted_len <= min(self._longest, search_end):
            start = text.rfind(text[-wanted_len:], 0, search_end)
            if start < 0:
                return
            end = start + wanted_len
            length = wanted_len
            while length < min(end, _MAX_MATCH_LEN) and text[end - length - 1] == text[-length - 1]:
                length += 1
            self._match_end = end
            self._match_len = length
            wanted_len = length + 1
            search_end = end - 1
