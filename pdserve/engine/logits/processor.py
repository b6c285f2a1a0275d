"""One sequence's rules, put together. What it says depends only on the tokens, however it came to know them."""

import copy
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from pdserve.engine.backends.step_output import LogitsEdit
from pdserve.engine.logits.masks import BadWords, Mask, mask_of
from pdserve.engine.logits.matching import Match
from pdserve.engine.logits.penalties import Penalties
from pdserve.engine.logits.reasoning import ReasoningTracker, Stage
from pdserve.engine.messages import Submit

_shared_bad_words = lru_cache(8)(BadWords)  # for the choices of a request


class DeadEndError(Exception):
    """No token can follow."""


class LogitsProcessor:
    def __init__(self, order: Submit, vocab_size: int) -> None:
        assert order.rules
        self.rules = rules = order.rules
        self._prompt_len = order.prompt_len
        self._vocab_size = vocab_size
        self._penalties = Penalties(rules, order.tokens[: order.prompt_len])
        self._bad_words = _shared_bad_words(rules.bad_words, vocab_size)
        self._stops = mask_of(order.stop_token_ids, vocab_size)
        self._reasoning = ReasoningTracker(rules.reasoning, order.prompt_len) if rules.reasoning else None

    def grammar_span(self, tokens: list[int]) -> range:
        """The positions of the tokens that the grammar has to match."""
        if not self._reasoning:
            return range(self._prompt_len, len(tokens))
        self._reasoning.follow(tokens)
        return range(self._reasoning.since, len(tokens)) if self._reasoning.stage is Stage.ANSWERING else range(0)

    def edit(self, tokens: list[int], match: Match | None) -> LogitsEdit | None:
        """With a grammar, `match` is what it made of `grammar_span`. Raises `DeadEndError`."""
        if match and match.error:
            raise DeadEndError(f"the grammar failed: {match.error}")
        adjustments = self._penalties.after(tokens)
        allowed = self._allowed(tokens, match)
        return LogitsEdit(adjustments, allowed) if len(adjustments) or allowed is not None else None

    def edits_ahead(
        self, tokens: list[int], drafts: list[int], match: Match | None, ahead: list[Match]
    ) -> Iterator[LogitsEdit | None]:
        """The edit after each draft, for as long as it is known. The guide stays at `tokens`.

        `ahead` is what the grammar made of the drafts. One that leads to a dead end is left for the next step to find.
        """
        fork = copy.copy(self)
        span = self.grammar_span(tokens)
        tokens = tokens.copy()
        fork._penalties = self._penalties.fork()
        fork._reasoning = copy.copy(self._reasoning)
        for index, draft in enumerate(drafts):
            tokens.append(draft)
            if index < len(ahead):
                match = ahead[index]
            elif match and fork.grammar_span(tokens) != span:
                return
            try:
                edit = fork.edit(tokens, match)
            except DeadEndError:
                return
            yield edit and LogitsEdit(edit.adjustments.copy(), edit.allowed)

    def _allowed(self, tokens: list[int], match: Match | None) -> Mask | None:
        if reasoning := self._reasoning:
            reasoning.follow(tokens)
            if (forced := reasoning.forced(tokens)) is not None:
                return mask_of([forced], self._vocab_size)
        too_short = len(tokens) - self._prompt_len < self.rules.min_tokens
        if not (match or too_short or self.rules.bad_words):
            return None
        allowed = self._bad_words.allowed(tokens, self._prompt_len)
        if match:
            allowed = allowed & self._by_grammar(tokens, match)
        if too_short and (going_on := allowed & ~self._stops).any():
            return going_on
        if not allowed.any():
            raise DeadEndError("no token is left that the grammar and bad_words allow")
        return allowed

    def _by_grammar(self, tokens: list[int], match: Match) -> Mask:
        allowed = np.frombuffer(match.allowed, np.uint32)
        if match.may_end:
            allowed = allowed | self._stops
        reasoning = self._reasoning
        if not reasoning or reasoning.stage is Stage.ANSWERING:
            return allowed
        if reasoning.stage is Stage.REASONING:  # To stop here would leave the grammar unmet.
            return ~self._stops
        # The first token decides: once the start of reasoning is begun, it is completed.
        opening = mask_of([reasoning.next_of_start(tokens)], self._vocab_size)
        return opening | allowed if len(tokens) == self._prompt_len else opening
