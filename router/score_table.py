"""Holds many `Logprobs` in a few arrays. As objects they take ten times the memory, and slow the garbage collector."""

from array import array
from collections.abc import Iterator

from pdcluster.sampling import Logprobs


class ScoreTable:
    def __init__(self) -> None:
        self._logprobs = array("d")
        self._ranks = array("I")
        self._top_starts = array("I", [0])  # where each row begins in the next two, and where the last ends
        self._top_tokens = array("I")
        self._top_logprobs = array("d")

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Logprobs]:
        return map(self._row, range(len(self)))

    def __getitem__(self, rows: slice) -> list[Logprobs]:
        return [self._row(row) for row in range(len(self))[rows]]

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
