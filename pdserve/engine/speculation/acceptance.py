"""Estimates how likely a draft is to be accepted.

Every guess is scored against the tokens that follow, whether or not a step checked it.
"""

from collections.abc import Iterable

from pdserve.engine.speculation.base import NO_GUESS, Drafter

_PRIOR_RATE = 0.5
_PRIOR_TRIALS = 3.0
# With each trial of a grade, the earlier trials of that grade fade by this factor.
_NODE_DECAY = 0.995
_SEQUENCE_DECAY = 0.95
_MIN_USEFUL_CHANCE = 0.05


class AcceptanceRates:
    """For each grade, the share of recent guesses that were right. A sequence's rates start from its node's."""

    def __init__(self, node: "AcceptanceRates | None" = None) -> None:
        self._node = node
        self._decay = _SEQUENCE_DECAY if node else _NODE_DECAY
        self._hits_and_trials: dict[int, tuple[float, float]] = {}

    def rate(self, grade: int) -> float:
        hits, trials = self._hits_and_trials.get(grade, (0.0, 0.0))
        prior = self._node.rate(grade) if self._node else _PRIOR_RATE
        return (hits + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)

    def note(self, grade: int, hit: bool) -> None:
        hits, trials = self._hits_and_trials.get(grade, (0.0, 0.0))
        self._hits_and_trials[grade] = (hits * self._decay + hit, trials * self._decay + 1)
        if self._node:
            self._node.note(grade, hit)


class ScoredDrafter:
    """One sequence's drafter, with the record of how often it has been right."""

    def __init__(self, drafter: Drafter, node_rates: AcceptanceRates) -> None:
        self.drafter = drafter
        self._rates = AcceptanceRates(node_rates)
        self._last_guess = NO_GUESS
        self._last_position = 0

    def guess(self, tokens: list[int], count: int) -> tuple[list[int], list[float]]:
        """Returns drafts, and for each one the chance that it and all drafts before it are right."""
        self._score_last_guess(tokens)
        guess = self.drafter.guess(tokens, count)
        self._last_guess = guess
        self._last_position = len(tokens)
        return guess.tokens, self.chances(guess.grades)

    def chances(self, grades: Iterable[int]) -> list[float]:
        """Stops before the first draft that is too unlikely to be worth checking."""
        chances = []
        chance = 1.0
        for grade in grades:
            chance *= self._rates.rate(grade)
            if chance < _MIN_USEFUL_CHANCE:
                break
            chances.append(chance)
        return chances

    def _score_last_guess(self, tokens: list[int]) -> None:
        guess = self._last_guess
        actual = tokens[self._last_position : self._last_position + len(guess.tokens)]
        for draft, grade, token in zip(guess.tokens, guess.grades, actual, strict=False):
            self._rates.note(grade, draft == token)
            if draft != token:
                break
