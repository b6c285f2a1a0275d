"""Lays out logprobs in the three ways that clients know: chat's, completions' and vLLM's for prompts.

Long lists are made as they are sent, so what this returns must be encoded by `router.api.pieces`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pdserve.common.sampling import Logprobs
from pdserve.router.api.answering.choice import Prompt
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
class ScoredTokens:
    """The tokens of a prompt, if it is shown, followed by those of an answer."""

    prompt: Prompt | None = None
    answer: Delta | None = None

    def __len__(self) -> int:
        return self._num_prompt_tokens + (len(self.answer.token_ids) if self.answer else 0)

    @property
    def _num_prompt_tokens(self) -> int:
        return len(self.prompt.tokens) if self.prompt else 0

    def rows(self, wanted: slice) -> list[tuple[int, Logprobs | None]]:
        rows: list[tuple[int, Logprobs | None]] = []
        if self.prompt:
            # A prompt's first token has no score.
            scores = self.prompt.logprobs[max(0, wanted.start - 1) : wanted.stop - 1]
            rows += zip(self.prompt.tokens[wanted], scores if wanted.start else [None, *scores], strict=True)
        if self.answer:
            own = self.in_answer(wanted)
            rows += zip(self.answer.token_ids[own], self.answer.logprobs[own], strict=True)
        return rows

    def in_answer(self, wanted: slice) -> slice:
        return slice(max(0, wanted.start - self._num_prompt_tokens), max(0, wanted.stop - self._num_prompt_tokens))

    def column(self, cell: Callable[[int, Logprobs | None], T]) -> list[T]:
        return batched_array(len(self), lambda wanted: [cell(token, score) for token, score in self.rows(wanted)])


class Scores:
    def __init__(self, spelling: Spelling, *, as_token_ids: bool) -> None:
        self._spelling = spelling
        self._name = "token_id:{}".format if as_token_ids else spelling.text

    def for_chat(self, delta: Delta) -> ChatLogprobs:
        name = self._name
        utf8 = self._spelling.utf8

        def chosen(token: int, score: Logprobs | None) -> ChosenToken:
            assert score is not None
            top = [LikelyToken(name(other), logprob, list(utf8(other))) for other, logprob in _likeliest(score)]
            return ChosenToken(name(token), score.logprob, list(utf8(token)), top)

        return ChatLogprobs(ScoredTokens(answer=delta).column(chosen))

    def for_completion(
        self, prompt: Prompt | None, delta: Delta, echo_chars: int, echo_offsets: Sequence[int], count: int
    ) -> CompletionLogprobs:
        """With a `prompt`, its tokens come first. `echo_chars` of text precede the answer's in any case."""
        tokens = ScoredTokens(prompt, delta)

        def likeliest(token: int, score: Logprobs | None) -> dict[str, float] | None:
            if score is None:
                return None
            top: dict[str, float] = {}
            for other, logprob in (*_likeliest(score, count), (token, score.logprob)):
                top.setdefault(self._name(other), logprob)  # Of two tokens with one text, the likelier counts.
            return top

        def offsets(wanted: slice) -> list[int]:
            in_prompt = echo_offsets[wanted] if prompt else []
            return [*in_prompt, *(echo_chars + offset for offset in delta.offsets[tokens.in_answer(wanted)])]

        return CompletionLogprobs(
            tokens=tokens.column(lambda token, _: self._name(token)),
            token_logprobs=tokens.column(lambda _, score: score.logprob if score else None),
            top_logprobs=tokens.column(likeliest),
            text_offset=batched_array(len(tokens), offsets),
        )

    def for_prompt(self, prompt: Prompt, count: int) -> PromptLogprobs:
        def ranked(token: int, score: Logprobs | None) -> dict[int, RankedToken] | None:
            if score is None:
                return None
            entry = {token: RankedToken(score.logprob, score.rank, self._name(token))}
            for rank, (other, logprob) in enumerate(_likeliest(score, count), start=1):
                entry.setdefault(other, RankedToken(logprob, rank, self._name(other)))
            return entry

        return ScoredTokens(prompt).column(ranked)


def _likeliest(score: Logprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(score.top_tokens[:count], score.top_logprobs, strict=False)
