"""Lays out logprobs in the three ways that clients know: chat's, completions' and vLLM's for prompts."""

from collections.abc import Iterator, Sequence

from pdcluster.sampling import Logprobs
from router.api.choice import Prompt
from router.api.reply_schema import (
    ChatLogprobs,
    ChosenToken,
    CompletionLogprobs,
    LikelyToken,
    PromptLogprobs,
    RankedToken,
)
from router.text.delta import Delta
from router.text.spelling import Spelling


class Scores:
    def __init__(self, spelling: Spelling, *, as_token_ids: bool) -> None:
        self._spelling = spelling
        self._name = "token_id:{}".format if as_token_ids else spelling.text

    def for_chat(self, delta: Delta) -> ChatLogprobs:
        name, utf8 = self._name, self._spelling.utf8
        content = []
        for token, score in zip(delta.token_ids, delta.logprobs, strict=True):
            top = [LikelyToken(name(other), logprob, list(utf8(other))) for other, logprob in _likeliest(score)]
            content.append(ChosenToken(name(token), score.logprob, list(utf8(token)), top))
        return ChatLogprobs(content)

    def for_completion(
        self, tokens: list[int], scores: Sequence[Logprobs | None], offsets: list[int], count: int
    ) -> CompletionLogprobs:
        tops: list[dict[str, float] | None] = []
        for token, score in zip(tokens, scores, strict=True):
            top: dict[str, float] = {}
            for other, logprob in (*_likeliest(score, count), (token, score.logprob)) if score else ():
                top.setdefault(self._name(other), logprob)  # Of two tokens with one text, the likelier counts.
            tops.append(top or None)
        own = [score.logprob if score else None for score in scores]
        return CompletionLogprobs(list(map(self._name, tokens)), own, tops, offsets)

    def for_prompt(self, prompt: Prompt, count: int) -> PromptLogprobs:
        entries: PromptLogprobs = [None]
        for token, score in zip(prompt.tokens[1:], prompt.logprobs, strict=True):
            entry = {token: RankedToken(score.logprob, score.rank, self._name(token))}
            for rank, (other, logprob) in enumerate(_likeliest(score, count), start=1):
                entry.setdefault(other, RankedToken(logprob, rank, self._name(other)))
            entries.append(entry)
        return entries


def _likeliest(score: Logprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(score.top_tokens[:count], score.top_logprobs, strict=False)
