"""The logits processor of one sequence, which combines all its rules.

Its edits depend only on the tokens, so a sequence that was resumed on another node gets the same ones.
"""

import copy
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from pdserve.common.reasoning import ReasoningTracker, Stage
from pdserve.engine.backends.step_output import LogitsEdit
from pdserve.engine.logits.masks import BadWords, Mask, mask_of
from pdserve.engine.logits.matching import Match
from pdserve.engine.logits.penalties import Penalties
from pdserve.engine.messages import Submit

# The choices of one request have the same bad words and allowed tokens, and share their masks.
_shared_bad_words = lru_cache(8)(BadWords)
_shared_mask_of = lru_cache(8)(mask_of)


class DeadEndError(Exception):
    """No token can follow."""


class LogitsProcessor:
    def __init__(self, submit: Submit, vocab_size: int) -> None:
        assert submit.rules
        rules = submit.rules
        self.rules = rules
        self._prompt_len = submit.prompt_len
        self._vocab_size = vocab_size
        self._penalties = Penalties(rules, list(submit.prompt.tokens[: submit.prompt_len]))
        self._bad_words = _shared_bad_words(rules.bad_words, vocab_size)
        self._stop_mask = mask_of(submit.stop_token_ids, vocab_size)
        self._allowed_mask: Mask | None = None
        if rules.allowed_tokens:
            self._allowed_mask = _shared_mask_of(rules.allowed_tokens, vocab_size)
            if rules.grammar:  # A finished match can only be followed by a stop token.
                self._allowed_mask = self._allowed_mask | self._stop_mask
        self._reasoning = ReasoningTracker(rules.reasoning, submit.prompt_len) if rules.reasoning else None

    def grammar_span(self, tokens: list[int]) -> range:
        """Returns the positions of the tokens that the grammar has to match."""
        if not self._reasoning:
            return range(self._prompt_len, len(tokens))
        self._reasoning.update(tokens)
        if self._reasoning.stage is not Stage.ANSWERING:
            return range(0)
        return range(self._reasoning.stage_start, len(tokens))

    def edit(self, tokens: list[int], match: Match | None) -> LogitsEdit | None:
        """Returns the edit for the position after `tokens`, or None if nothing changes. Raises `DeadEndError`.

        If the sequence has a grammar, `match` is the grammar's match after `grammar_span(tokens)`.
        """
        if match and match.error:
            raise DeadEndError(f"the grammar failed: {match.error}")
        adjustments = self._penalties.after(tokens)
        allowed = self._allowed(tokens, match)
        if len(adjustments) == 0 and allowed is None:
            return None
        return LogitsEdit(adjustments, allowed)

    def edits_ahead(
        self, tokens: list[int], drafts: list[int], match: Match | None, ahead: list[Match]
    ) -> Iterator[LogitsEdit | None]:
        """Yields the edit after each draft, for as long as it is known. The processor itself stays at `tokens`.

        `ahead` has the grammar's match after each draft. If a draft leads to a dead end, the next step reports that.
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
                return  # The grammar would have to move on, and we do not have its next match.
            try:
                edit = fork.edit(tokens, match)
            except DeadEndError:
                return
            # The fork's next edit overwrites these adjustments, so they are copied.
            yield LogitsEdit(edit.adjustments.copy(), edit.allowed) if edit else None

    def _allowed(self, tokens: list[int], match: Match | None) -> Mask | None:
        if self._reasoning:
            self._reasoning.update(tokens)
            forced = self._reasoning.forced_token(tokens)
            if forced is not None:
                return mask_of([forced], self._vocab_size)
        too_short = len(tokens) - self._prompt_len < self.rules.min_tokens
        if not (match or too_short or self.rules.bad_words or self.rules.allowed_tokens):
            return None
        allowed = self._bad_words.allowed(tokens, self._prompt_len)
        if self._allowed_mask is not None:
            allowed = allowed & self._allowed_mask
        if match:
            allowed = allowed & self._allowed_by_grammar(tokens, match)
        if too_short:
            # min_tokens gives way where nothing but a stop token is allowed.
            without_stops = allowed & ~self._stop_mask
            if without_stops.any():
                return without_stops
        if not allowed.any():
            raise DeadEndError("no token is left that the grammar, bad_words and allowed_token_ids allow")
        return allowed

    def _allowed_by_grammar(self, tokens: list[int], match: Match) -> Mask:
        allowed = np.frombuffer(match.allowed, np.uint32)
        if match.may_end:
            allowed = allowed | self._stop_mask
        reasoning = self._reasoning
        if not reasoning or reasoning.stage is Stage.ANSWERING:
            return allowed
        if reasoning.stage is Stage.REASONING:  # Stopping here would leave the grammar unmatched.
            return ~self._stop_mask
        # The first token may begin either reasoning or the answer. Once the start marker is begun, it must be finished.
        start_marker = mask_of([reasoning.next_start_token(tokens)], self._vocab_size)
        is_first_token = len(tokens) == self._prompt_len
        return start_marker | allowed if is_first_token else start_marker
