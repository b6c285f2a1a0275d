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
        self._follows_tokens = bool(rules.repetition_penalty != 1 or rules.presence_penalty or rules.frequency_penalty)
        self._counts: Counter[int] = Counter()  # in the answer
        self._length = len(prompt)
        repeated = dict.fromkeys(prompt if rules.repetition_penalty != 1 else ())
        self._rows = {token: row for row, token in enumerate(repeated | self._bias)}
        self._table = np.zeros(len(self._rows), ADJUSTMENT)
        self._table["token"] = list(self._rows)
        self._table["bias"][[self._rows[token] for token in self._bias]] = list(self._bias.values())
        self._table["repetition"] = 1
        self._table["repetition"][: len(repeated)] = rules.repetition_penalty

    def fork(self) -> "Penalties":
        """One that can be given other tokens from here on, and leaves this one's result as it is."""
        other = copy.copy(self)
        if self._follows_tokens:
            other._counts = self._counts.copy()
            other._rows = self._rows.copy()
            other._table = self._table.copy()
        return other

    def after(self, tokens: list[int]) -> NDArray[np.void]:
        """`tokens` only grow from call to call, and each call overwrites the result of the one before."""
        rules = self._rules
        if self._follows_tokens:
            new = tokens[self._length :]
            self._length = len(tokens)
            for token in new:
                self._counts[token] += 1
            for token in set(new):
                row = self._rows.setdefault(token, len(self._rows))
                if row == len(self._table):
                    self._table = np.resize(self._table, 2 * row + 64)
                penalty = rules.presence_penalty + rules.frequency_penalty * self._counts[token]
                self._table[row] = (token, self._bias.get(token, 0.0), rules.repetition_penalty, penalty)
        return self._table[: len(self._rows)]
