"""Follows a sequence into its reasoning and out of it."""

from enum import Enum, auto

from pdserve.common.sampling import Reasoning


class Stage(Enum):
    OPENING = auto()  # what there is of the answer may yet become the start of reasoning
    REASONING = auto()
    ANSWERING = auto()


class ReasoningTracker:
    def __init__(self, reasoning: Reasoning, prompt_len: int) -> None:
        self.stage = Stage.OPENING
        self.since = prompt_len  # the position at which the stage began
        self._start = list(reasoning.start)
        self._end = list(reasoning.end)
        self._max_tokens = reasoning.max_tokens
        self._searched = 0  # the end begins at no position before this one

    def follow(self, tokens: list[int]) -> None:
        """`tokens` only grow from call to call."""
        if self.stage is Stage.OPENING:
            head = tokens[self.since : self.since + len(self._start)]
            if head == self._start:
                self.stage, self.since = Stage.REASONING, self.since + len(head)
            elif head != self._start[: len(head)]:
                self.stage = Stage.ANSWERING
        if self.stage is Stage.REASONING:
            size = len(self._end)
            for position in range(max(self.since, self._searched), len(tokens) - size + 1):
                if tokens[position : position + size] == self._end:
                    self.stage = Stage.ANSWERING
                    self.since = position + size
                    return
                self._searched = position + 1

    def next_of_start(self, tokens: list[int]) -> int:
        return self._start[len(tokens) - self.since]

    def forced(self, tokens: list[int]) -> int | None:
        """Once the budget is spent, the next token of the end, which the model may have begun by itself."""
        length = len(tokens) - self.since
        if self.stage is not Stage.REASONING or self._max_tokens is None or length < self._max_tokens:
            return None
        begun = (size for size in range(min(length, len(self._end) - 1), 0, -1) if tokens[-size:] == self._end[:size])
        return self._end[next(begun, 0)]
