"""Turns what the cluster generates for one sequence into what its client is shown."""

from collections.abc import Sequence

from pdserve.common.sampling import Logprobs
from pdserve.router.streams.generation import FinishReason
from pdserve.router.text.model import ServedModel
from pdserve.router.text.output.delta import Delta
from pdserve.router.text.output.detokenizer import Detokenizer
from pdserve.router.text.output.stop_strings import StoppingReader, StopStrings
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
        self._hidden = hidden
        self._spelling = model.spelling
        # The answer's stops see only what follows the reasoning. The other stops see the text before it is parsed.
        answer_stops = [stop for stop in stops if stop and _is_for_answer_only(stop, markup)]
        other_stops = [stop for stop in stops if stop and stop not in answer_stops]
        self._stops = StopStrings(other_stops, include=include_stop) if other_stops else None
        self._answer_reader = StoppingReader(StopStrings(answer_stops, include=include_stop)) if answer_stops else None
        self._all_stops = [self._stops] if self._stops else []
        if self._answer_reader:
            self._all_stops.append(self._answer_reader.stops)
        self._include_stop = include_stop
        self._min_tokens = min_tokens
        self._parser = AnswerParser(markup, content_reader=self._answer_reader) if markup else None
        self._num_chars = 0
        self.num_tokens = 0
        self.num_reasoning_tokens = 0

    @property
    def stop_string(self) -> str:
        """The stop string that ended the text. It is empty if none did."""
        for stops in self._all_stops:
            if stops.found:
                return stops.found
        return ""

    def add(self, tokens: list[int], finish_reason: FinishReason | None, logprobs: Sequence[Logprobs] = ()) -> Delta:
        """Takes one result of `Generation.read`. Tokens after the one that completes a stop string are dropped."""
        has_stops = bool(self._all_stops)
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
            if has_stops:
                is_stop_token = finish_reason == "stop" and position == len(tokens)
                piece = self._apply_stops(token, piece, is_stop_token=is_stop_token)
            if parser:
                if parser.is_reasoning:
                    self.num_reasoning_tokens += 1
                parser.feed(piece)
            else:
                text += piece
            if has_stops and self.stop_string:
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

    def _apply_stops(self, token: int, piece: str, *, is_stop_token: bool) -> str:
        """Returns the text that goes on to the parser, or to the client if there is no parser."""
        for stops in self._all_stops:
            stops.is_active = self.num_tokens > self._min_tokens
        # A hidden token that has ended the sequence is itself the reason, whatever stop string its text contains.
        if is_stop_token or token not in self._hidden:
            return self._stops.feed(piece) if self._stops else piece
        hidden_text = self._spelling.text(token)
        if self._answer_reader and self._parser and not self._parser.is_reasoning:
            self._answer_reader.feed_hidden(hidden_text)
        return self._stops.feed_hidden(hidden_text) if self._stops else ""

    def _finish(self, delta: Delta) -> None:
        """Adds the text that the detokenizer and the stop strings were still holding back."""
        rest = self._detokenizer.flush()
        if self._stops:
            rest = self._stops.feed(rest) + self._stops.flush()
        if self._parser:
            self._parser.feed(rest, last=True)
        else:
            delta.text += rest
        if self.stop_string:
            delta.finish_reason = "stop"


def _is_for_answer_only(stop: str, markup: AnswerMarkup | None) -> bool:
    """The exception is a stop string with a closing tag, such as `</think>`, which the answer never contains."""
    reasoning = markup.reasoning if markup else None
    if reasoning is None:
        return False
    if reasoning.tags_delimit_turns:
        return True  # Harmony ends the reasoning with the tag that ends any message, which clients list as a stop.
    closing_tags = [reasoning.end, reasoning.wrapper[1]] if reasoning.wrapper else [reasoning.end]
    return not any(tag in stop for tag in closing_tags)
