"""Collects one choice of an answer that is sent whole. It may have millions of tokens, so it keeps them compactly."""

from array import array
from dataclasses import replace

from pdserve.router.api.guards.memory import BYTES_PER_KEPT_SCORE, Lease
from pdserve.router.streams.score_table import ScoreTable
from pdserve.router.text.output.delta import CallPiece, Delta, Ending

_BYTES_PER_TOKEN = 16  # here and in its stream
_BYTES_PER_CALL = 400


class Transcript:
    def __init__(self, memory: Lease) -> None:
        self._memory = memory
        self._text = bytearray()
        self._reasoning = bytearray()
        self._calls: list[tuple[CallPiece, bytearray]] = []  # each call's first piece, and all of its arguments
        self._token_ids = array("I")
        self._offsets = array("I")
        self._logprobs = ScoreTable()
        self._finish_reason: Ending | None = None

    def add(self, delta: Delta) -> None:
        size_bytes = _BYTES_PER_TOKEN * len(delta.token_ids)
        size_bytes += _append(self._text, delta.text) + _append(self._reasoning, delta.reasoning)
        for piece in delta.calls:
            if not self._calls or self._calls[-1][0].index != piece.index:
                self._calls.append((piece, bytearray()))
                size_bytes += _BYTES_PER_CALL
            size_bytes += _append(self._calls[-1][1], piece.arguments)
        for scores in delta.logprobs:
            self._logprobs.append(scores)
            size_bytes += BYTES_PER_KEPT_SCORE * (1 + len(scores.top_tokens))
        self._token_ids.extend(delta.token_ids)
        self._offsets.extend(delta.offsets)
        self._finish_reason = delta.finish_reason
        self._memory.take(size_bytes, is_running=True)

    def whole(self) -> Delta:
        return Delta(
            text=self._text.decode(),
            token_ids=self._token_ids.tolist(),
            finish_reason=self._finish_reason,
            reasoning=self._reasoning.decode(),
            calls=[replace(first, arguments=arguments.decode()) for first, arguments in self._calls],
            logprobs=self._logprobs,
            offsets=self._offsets,
        )


def _append(utf8: bytearray, text: str) -> int:
    encoded = text.encode()
    utf8 += encoded
    return len(encoded)
