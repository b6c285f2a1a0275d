"""Turns what the cluster generates for one sequence into what its client is shown."""

from collections.abc import Sequence

from pdserve.common.sampling import Logprobs
from pdserve.router.streams.generation import FinishReason
from pdserve.router.text.model import ServedModel
from pdserve.router.text.output.delta import Delta
from pdserve.router.text.output.detokenizer import Detokenizer
from pdserve.router.text.output.stop_strings import StopStrings
from pdserve.router.text.parsers.answer_parser import AnswerMarkup, AnswerParser


class OutputText:
    """Detokenizes one sequence, applies its stop strings, and parses its reasoning and tool calls."""

    def __init__(
        self,
        model: ServedModel,
        prompt: list[int],
        *,
        stops: Sequence[str],
        skip_special_tokens: bool,
        include_stop: bool = False,
        min_tokens: int = 0,
        markup: AnswerMarkup | None = None,
    ) -> None:
        hidden = model.hidden_token_ids(skip_special_tokens=skip_special_tokens, keep=markup.markers if markup else ())
        self._detokenizer = Detokenizer(model, prompt, hidden)
        self._stops = StopStrings(stops, include=include_stop) if any(stops) else None
        self._include_stop = include_stop
        self._min_tokens = min_tokens
        self._parser = AnswerParser(markup) if markup else None
        self._num_chars = 0
        self.num_tokens = 0
        self.num_reasoning_tokens = 0

    @property
    def stop_string(self) -> str:
        """The stop string that ended the text. It is empty if none did."""
        return self._stops.found if self._stops else ""

    def add(self, tokens: list[int], finish_reason: FinishReason | None, logprobs: Sequence[Logprobs] = ()) -> Delta:
        """Takes one result of `Generation.read`. Tokens after the one that completes a stop string are dropped."""
        stops = self._stops
        parser = self._parser
        text = ""
        offsets = []
        # A stop token counts as generated, but its text is not shown. Positions start at 1, so 0 means none.
        stop_token_position = len(tokens) if finish_reason == "stop" and not self._include_stop else 0
        for position, token in enumerate(tokens, start=1):
            piece = "" if position == stop_token_position else self._detokenizer.step(token)
            self.num_tokens += 1
            if logprobs:
                offsets.append(self._num_chars)
                self._num_chars += len(piece)
            if stops and self.num_tokens > self._min_tokens:
                piece = stops.feed(piece)
            if parser:
                if parser.is_reasoning:
                    self.num_reasoning_tokens += 1
                parser.feed(piece)
            else:
                text += piece
            if stops and stops.found:
                tokens = tokens[:position]
                finish_reason = "stop"
                break
        delta = Delta(text, tokens, finish_reason)
        if logprobs:
            delta.logprobs = tuple(logprobs[: len(tokens)])
            delta.offsets = tuple(offsets)
        if finish_reason is not None:
            self._finish(delta)
        if parser:
            parser.fill(delta)
        return delta

    def _finish(self, delta: Delta) -> None:
        """Adds the text that the detokenizer and the stop strings were still holding back."""
        rest = self._detokenizer.flush()
        if stops := self._stops:
            rest = "" if stops.found else stops.feed(rest) + stops.flush()
            if stops.found:
                delta.finish_reason = "stop"
        if self._parser:
            self._parser.feed(rest, last=True)
        else:
            delta.text += rest
