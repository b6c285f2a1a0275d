"""Turns what the cluster generates for one sequence into what its client is shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.generation import FinishReason
from router.text.detokenizer import Detokenizer
from router.text.model import ServedModel
from router.text.stops import StopStrings


@dataclass(slots=True)
class Delta:
    """A stretch of one sequence's output."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None

    @staticmethod
    def join(deltas: Sequence["Delta"]) -> "Delta":
        token_ids = [token for delta in deltas for token in delta.token_ids]
        return Delta("".join(delta.text for delta in deltas), token_ids, deltas[-1].finish_reason)


class OutputText:
    def __init__(
        self, model: ServedModel, prompt: list[int], *, stops: Sequence[str], skip_special_tokens: bool
    ) -> None:
        self._detokenizer = Detokenizer(model, prompt, skip_special_tokens=skip_special_tokens)
        self._stops = StopStrings(stops)

    def add(self, tokens: list[int], finish_reason: FinishReason | None) -> Delta:
        """Takes one result of `Generation.read`. Tokens after the one that completes a stop string are dropped."""
        stops = self._stops
        text = ""
        # A stop token counts as generated, but its text is not shown.
        for count, token in enumerate(tokens[:-1] if finish_reason == "stop" else tokens, start=1):
            text += stops.feed(self._detokenizer.step(token))
            if stops.found:
                return Delta(text, tokens[:count], "stop")
        if finish_reason is not None:
            text += stops.feed(self._detokenizer.flush()) + stops.flush()
        return Delta(text, tokens, "stop" if stops.found else finish_reason)
