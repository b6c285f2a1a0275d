"""Tracks whether a sequence is reasoning, from the markers that start and end reasoning, and enforces its budget."""

from collections.abc import Sequence
from enum import Enum, auto

from pdserve.common.sampling import Reasoning


class Stage(Enum):
    OPENING = auto()  # The output so far may still turn out to be the start marker.
    REASONING = auto()
    ANSWERING = auto()


class ReasoningTracker:
    def __init__(self, reasoning: Reasoning, prompt_len: int) -> None:
        self.stage = Stage.OPENING
        self.stage_start = prompt_len  # The position at which the stage began.
        self._start_marker = reasoning.start
        self._end_marker = reasoning.end
        self._max_tokens = reasoning.max_tokens
        self._search_from = 0  # The end marker begins at no position before this one.

    def update(self, tokens: Sequence[int]) -> None:
        """`tokens` may only grow from call to call."""
        if self.stage is Stage.OPENING:
            opening = tuple(tokens[self.stage_start : self.stage_start + len(self._start_marker)])
            if opening == self._start_marker:
                self.stage = Stage.REASONING
                self.stage_start += len(opening)
            elif opening != self._start_marker[: len(opening)]:
                self.stage = Stage.ANSWERING
        if self.stage is Stage.REASONING:
            marker_len = len(self._end_marker)
            for position in range(max(self.stage_start, self._search_from), len(tokens) - marker_len + 1):
                if tuple(tokens[position : position + marker_len]) == self._end_marker:
                    self.stage = Stage.ANSWERING
                    self.stage_start = position + marker_len
                    return
                self._search_from = position + 1

    def next_start_token(self, tokens: list[int]) -> int:
        """While the stage is OPENING, returns the token that would continue the start marker."""
        return self._start_marker[len(tokens) - self.stage_start]

    def forced_token(self, tokens: list[int]) -> int | None:
        """Once the budget is spent, returns the next token of the end marker, which the model may have begun itself."""
        reasoning_len = len(tokens) - self.stage_start
        if self.stage is not Stage.REASONING or self._max_tokens is None or reasoning_len < self._max_tokens:
            return None
        for num_written in range(min(reasoning_len, len(self._end_marker) - 1), 0, -1):
            if tuple(tokens[-num_written:]) == self._end_marker[:num_written]:
                return self._end_marker[num_written]
        return self._end_marker[0]
