"""A sequence's logit bias and penalties, as a table with a row for each token that they touch."""

import copy
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from pdserve.common.sampling import Rules
from pdserve.engine.backends.step_output import ADJUSTMENT


class Penalties:
    def __init__(self, rules: Rules, prompt: list[int]) -> None:
        self._rules = rules
        self._bias = dict(rules.logit_bias)
        self._has_penalties = bool(rules.repetition_penalty != 1 or rules.presence_penalty or rules.frequency_penalty)
        self._output_counts: Counter[int] = Counter()
        self._num_tokens_seen = len(prompt)

        # Only the repetition penalty applies to the prompt's tokens. They get the first rows, and biased tokens follow.
        prompt_tokens = dict.fromkeys(prompt if rules.repetition_penalty != 1 else ())
        self._row_by_token = {token: row for row, token in enumerate(prompt_tokens | self._bias)}
        self._table = np.zeros(len(self._row_by_token), ADJUSTMENT)
        self._table["token"] = list(self._row_by_token)
        biased_rows = [self._row_by_token[token] for token in self._bias]
        self._table["bias"][biased_rows] = list(self._bias.values())
        self._table["repetition"] = 1
        self._table["repetition"][: len(prompt_tokens)] = rules.repetition_penalty

    def fork(self) -> "Penalties":
        """Returns a copy that can be given other tokens from here on, without changing this one's table."""
        other = copy.copy(self)
        if self._has_penalties:
            other._output_counts = self._output_counts.copy()
            other._row_by_token = self._row_by_token.copy()
            other._table = self._table.copy()
        return other

    def after(self, tokens: list[int]) -> NDArray[np.void]:
        """Returns the adjustments for the position after `tokens`, which may only grow from call to call.

        The result is a view that the next call overwrites.
        """
        if self._has_penalties:
            new_tokens = tokens[self._num_tokens_seen :]
            self._num_tokens_seen = len(tokens)
            for token in new_tokens:
                self._output_counts[token] += 1
            for token in set(new_tokens):
                self._update_row(token)
        return self._table[: len(self._row_by_token)]

    def _update_row(self, token: int) -> None:
        rules = self._rules
        row = self._row_by_token.setdefault(token, len(self._row_by_token))
        if row == len(self._table):
            self._table = np.resize(self._table, 2 * row + 64)
        penalty = rules.presence_penalty + rules.frequency_penalty * self._output_counts[token]
        self._table[row] = (token, self._bias.get(token, 0.0), rules.repetition_penalty, penalty)
