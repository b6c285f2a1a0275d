"""Formats logprobs in the three ways that clients know: for chat, for completions, and vLLM's way for prompts.

Long lists are lazy arrays, so the results must be encoded with `encode_in_blocks`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pdserve.common.sampling import Logprobs
from pdserve.router.api.answering.choice import SharedPrompt
from pdserve.router.api.protocols.openai.schema import (
    ChatLogprobs,
    ChosenToken,
    CompletionLogprobs,
    LikelyToken,
    PromptLogprobs,
    RankedToken,
)
from pdserve.router.api.sending.lazy_json import batched_array
from pdserve.router.text.output.delta import Delta
from pdserve.router.text.output.spelling import Spelling

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _TokenRows:
    """A row for each token with its logprobs: first those of a prompt, if it is shown, then those of an answer."""

    prompt: SharedPrompt | None = None
    answer: Delta | None = None

    def __len__(self) -> int:
        num_answer_tokens = len(self.answer.token_ids) if self.answer else 0
        return self._num_prompt_tokens + num_answer_tokens

    @property
    def _num_prompt_tokens(self) -> int:
        return len(self.prompt.tokens) if self.prompt else 0

    def rows(self, span: slice) -> list[tuple[int, Logprobs | None]]:
        rows: list[tuple[int, Logprobs | None]] = []
        if self.prompt:
            # A prompt's first token has no logprobs, so the table begins at its second token.
            logprobs: Sequence[Logprobs | None] = self.prompt.logprobs[max(0, span.start - 1) : span.stop - 1]
            if span.start == 0:
                logprobs = [None, *logprobs]
            rows += zip(self.prompt.tokens[span], logprobs, strict=True)
        if self.answer:
            answer_span = self.within_answer(span)
            rows += zip(self.answer.token_ids[answer_span], self.answer.logprobs[answer_span], strict=True)
        return rows

    def within_answer(self, span: slice) -> slice:
        """Converts a slice of all rows into a slice of the answer's tokens."""
        return slice(max(0, span.start - self._num_prompt_tokens), max(0, span.stop - self._num_prompt_tokens))

    def column(self, make_cell: Callable[[int, Logprobs | None], T]) -> list[T]:
        """Returns an array with the result of `make_cell` for each row."""

        def make_cells(span: slice) -> list[T]:
            return [make_cell(token, logprobs) for token, logprobs in self.rows(span)]

        return batched_array(len(self), make_cells)


class LogprobsFormatter:
    def __init__(self, spelling: Spelling, *, as_token_ids: bool) -> None:
        self._spelling = spelling
        self._token_name = "token_id:{}".format if as_token_ids else spelling.text

    def for_chat(self, delta: Delta) -> ChatLogprobs:
        name = self._token_name
        utf8 = self._spelling.utf8

        def chosen_token(token: int, logprobs: Logprobs | None) -> ChosenToken:
            assert logprobs is not None
            top = [
                LikelyToken(token=name(top_token), logprob=logprob, bytes=list(utf8(top_token)))
                for top_token, logprob in _top_logprobs(logprobs)
            ]
            return ChosenToken(token=name(token), logprob=logprobs.logprob, bytes=list(utf8(token)), top_logprobs=top)

        return ChatLogprobs(content=_TokenRows(answer=delta).column(chosen_token))

    def for_completion(
        self, delta: Delta, *, prompt: SharedPrompt | None, echo_chars: int, echo_offsets: Sequence[int], num_top: int
    ) -> CompletionLogprobs:
        """The tokens of `prompt`, if it is given, come first. The answer's offsets always start at `echo_chars`."""
        rows = _TokenRows(prompt=prompt, answer=delta)

        def top_by_name(token: int, logprobs: Logprobs | None) -> dict[str, float] | None:
            if logprobs is None:
                return None
            # If two tokens have the same text, the likelier one is shown.
            top: dict[str, float] = {}
            for top_token, logprob in _top_logprobs(logprobs, num_top):
                top.setdefault(self._token_name(top_token), logprob)
            top.setdefault(self._token_name(token), logprobs.logprob)
            return top

        def text_offsets(span: slice) -> list[int]:
            in_prompt = echo_offsets[span] if prompt else []
            in_answer = [echo_chars + offset for offset in delta.offsets[rows.within_answer(span)]]
            return [*in_prompt, *in_answer]

        return CompletionLogprobs(
            tokens=rows.column(lambda token, _: self._token_name(token)),
            token_logprobs=rows.column(lambda _, logprobs: logprobs.logprob if logprobs else None),
            top_logprobs=rows.column(top_by_name),
            text_offset=batched_array(len(rows), text_offsets),
        )

    def for_prompt(self, prompt: SharedPrompt, *, num_top: int) -> PromptLogprobs:
        name = self._token_name

        def ranked_tokens(token: int, logprobs: Logprobs | None) -> dict[int, RankedToken] | None:
            if logprobs is None:
                return None
            ranked = {token: RankedToken(logprob=logprobs.logprob, rank=logprobs.rank, decoded_token=name(token))}
            for rank, (top_token, logprob) in enumerate(_top_logprobs(logprobs, num_top), start=1):
                ranked.setdefault(top_token, RankedToken(logprob=logprob, rank=rank, decoded_token=name(top_token)))
            return ranked

        return _TokenRows(prompt=prompt).column(ranked_tokens)


def _top_logprobs(logprobs: Logprobs, num_top: int | None = None) -> Iterator[tuple[int, float]]:
    """Yields the likeliest tokens with their logprobs, the likeliest first."""
    return zip(logprobs.top_tokens[:num_top], logprobs.top_logprobs, strict=False)
