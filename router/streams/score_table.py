"""Holds many `Logprobs` in a few arrays. As objects they take ten times the memory, and slow the garbage collector."""

from array import array
from collections.abc import Sequence
from typing import overload

from pdserve.common.sampling import Logprobs


class ScoreTable(Sequence[Logprobs]):
    def __init__(self) -> None:
        self._logprobs = array("d")
        self._ranks = array("I")
        # Row i's top tokens and their logprobs lie from _top_starts[i] up to _top_starts[i + 1].
        self._top_starts = array("I", [0])
        self._top_tokens = array("I")
        self._top_logprobs = array("d")

    def __len__(self) -> int:
        return len(self._ranks)

    @overload
    def __getitem__(self, index: int) -> Logprobs: ...

    @overload
    def __getitem__(self, index: slice) -> list[Logprobs]: ...

    def __getitem__(self, index: int | slice) -> Logprobs | list[Logprobs]:
        rows = range(len(self))[index]
        return self._row(rows) if isinstance(rows, int) else list(map(self._row, rows))

    def append(self, scores: Logprobs) -> None:
        self._logprobs.append(scores.logprob)
        self._ranks.append(scores.rank)
        self._top_tokens.extend(scores.top_tokens)
        self._top_logprobs.extend(scores.top_logprobs)
        self._top_starts.append(len(self._top_tokens))

    def _row(self, row: int) -> Logprobs:
        top = slice(self._top_starts[row], self._top_starts[row + 1])
        return Logprobs(
            logprob=self._logprobs[row],
            rank=self._ranks[row],
            top_tokens=self._top_tokens[top].tolist(),
            top_logprobs=self._top_logprobs[top].tolist(),
        )
