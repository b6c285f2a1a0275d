"""Picks out the logprobs of the tokens that wrote a message's text.

A response has no place for those of reasoning, tool calls, tags and stops.
"""

from dataclasses import dataclass

import msgspec

from pdserve.common.sampling import Logprobs
from pdserve.router.api.answering.answer import Answer
from pdserve.router.streams.generation import FinishReason
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.output.delta import Delta

# A token's JSON is held by itself, in its message, and in the event or body that is being sent.
_COPIES_OF_JSON = 3


@dataclass(slots=True)
class _PendingToken:
    token: int
    unshown: bytes  # The part of the token's text that no delta has had yet.
    logprobs: Logprobs | None  # None once they have been given out.


class TextLogprobs:
    """Parsers and stop strings hold text back, so a token's logprobs wait until its text appears in a delta."""

    def __init__(self, answer: Answer, *, as_token_ids: bool) -> None:
        (self._choice,) = answer.choices
        self._memory = answer.memory
        self._spelling = answer.model.spelling
        self._as_token_ids = as_token_ids
        self._pending: list[_PendingToken] = []

    def to_deltas(self, tokens: list[int], finish_reason: FinishReason | None) -> list[tuple[Delta, list[bytes]]]:
        """Like `Choice.to_delta`, with a delta for each token. Each comes with the JSON of its text's logprobs."""
        if not tokens:
            return [self._with_logprobs(self._choice.to_delta([], finish_reason))]
        all_logprobs = self._choice.generation.take_logprobs()
        deltas = []
        for position, (token, logprobs) in enumerate(zip(tokens, all_logprobs, strict=True), start=1):
            reason = finish_reason if position == len(tokens) else None
            if reason != "stop":
                self._pending.append(_PendingToken(token=token, unshown=self._spelling.utf8(token), logprobs=logprobs))
            deltas.append(self._with_logprobs(self._choice.to_delta([token], reason)))
            if self._choice.finished:
                break
        return deltas

    def _with_logprobs(self, delta: Delta) -> tuple[Delta, list[bytes]]:
        encoded = self._take(delta.text.encode()) if delta.text else []
        if delta.reasoning or delta.calls:
            self._pending.clear()
        return delta, encoded

    def _take(self, text: bytes) -> list[bytes]:
        """Returns the logprobs of the pending tokens that wrote `text`, and forgets the markup before it."""
        unshown = b"".join(pending.unshown for pending in self._pending)
        start = 0 if unshown.startswith(text) else unshown.rfind(text)
        end = start + len(text)
        if start < 0:
            # The text differs from its tokens' bytes, as U+FFFD does.
            start = 0
            end = len(unshown)
        encoded = []
        still_pending = []
        offset = 0
        for pending in self._pending:
            token_end = offset + len(pending.unshown)
            if offset < end and token_end > start and pending.logprobs is not None:
                encoded.append(self._encode(pending.token, pending.logprobs))
                pending.logprobs = None
            if token_end > end:
                pending.unshown = pending.unshown[max(0, end - offset) :]
                still_pending.append(pending)
            offset = token_end
        self._pending = still_pending
        return encoded

    def _encode(self, token: int, logprobs: Logprobs) -> bytes:
        likeliest = zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True)
        top = [self._scored(top_token, logprob) for top_token, logprob in likeliest]
        encoded = msgspec.json.encode({**self._scored(token, logprobs.logprob), "top_logprobs": top})
        self._memory.reserve(_COPIES_OF_JSON * len(encoded), is_running=True)
        return encoded

    def _scored(self, token: int, logprob: float) -> Json:
        name = f"token_id:{token}" if self._as_token_ids else self._spelling.text(token)
        return {"token": name, "logprob": logprob, "bytes": list(self._spelling.utf8(token))}
