"""How likely a draft is to be right. Every guess is scored against the tokens that come, checked in a step or not."""

from pdserve.engine.speculation.base import NO_GUESS, Drafter, Guess

_EVEN = 0.5
_PRIOR_TRIALS = 3.0
# with each trial of a grade
_NODE_FADING = 0.995
_SEQUENCE_FADING = 0.95
_HOPELESS = 0.05


class Odds:
    """For each grade, the share of recent guesses that were right. A sequence's start from its node's."""

    def __init__(self, node: "Odds | None" = None) -> None:
        self._node = node
        self._fading = _SEQUENCE_FADING if node else _NODE_FADING
        self._counts: dict[int, tuple[float, float]] = {}  # hits and trials

    def chance(self, grade: int) -> float:
        hits, trials = self._counts.get(grade, (0.0, 0.0))
        prior = self._node.chance(grade) if self._node else _EVEN
        return (hits + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)

    def note(self, grade: int, hit: bool) -> None:
        hits, trials = self._counts.get(grade, (0.0, 0.0))
        self._counts[grade] = hits * self._fading + hit, trials * self._fading + 1
        if self._node:
            self._node.note(grade, hit)


class Guesser:
    """A sequence's drafter, with its record."""

    def __init__(self, drafter: Drafter, node: Odds) -> None:
        self.drafter = drafter
        self._odds = Odds(node)
        self._position = 0
        self._latest = NO_GUESS

    def guess(self, tokens: list[int], count: int) -> tuple[list[int], list[float]]:
        """Drafts, and for each the chance that it and all before it are right."""
        come = tokens[self._position : self._position + len(self._latest.tokens)]
        for draft, grade, token in zip(*self._latest, come, strict=False):
            self._odds.note(grade, draft == token)
            if draft != token:
                break
        latest: Guess = self.drafter.guess(tokens, count)
        self._position = len(tokens)
        self._latest = latest
        return latest.tokens, self.chances(latest.grades)

    def chances(self, grades: list[int] | range) -> list[float]:
        chances = []
        chance = 1.0
        for grade in grades:
            if (chance := chance * self._odds.chance(grade)) < _HOPELESS:
                break
            chances.append(chance)
        return chances
