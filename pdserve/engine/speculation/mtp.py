"""Drafts from the checkpoint's multi-token prediction layer. The backend runs it, and this keeps what it said."""

from dataclasses import dataclass
from typing import Self

from pdserve.engine.speculation.base import MAX_TOKENS, NO_GUESS, Drafter, Guess, Speculation
from pdserve.engine.speculation.keys import Keys, refusal


@dataclass(frozen=True)
class Mtp(Speculation):
    method = "mtp"
    aliases = ("glm4_moe_mtp", "ernie_mtp")
    in_model = True

    model: str | None  # where the layer's weights are, if not among the model's

    @classmethod
    def read(cls, keys: Keys, max_batch: int) -> Self:
        if (strategy := keys.text("mtp_strategy")) not in (None, "default"):
            raise refusal(f"the mtp_strategy {strategy!r} is not supported; default is")
        tokens = keys.number("num_speculative_tokens", "num_model_steps", most=MAX_TOKENS)
        return cls(tokens or 1, max_batch, keys.text("model"))

    def drafter(self) -> Drafter:
        return _Proposal()


class _Proposal(Drafter):
    def __init__(self) -> None:
        self._position = 0
        self._tokens = list[int]()

    def take(self, position: int, proposed: list[int]) -> None:
        self._position = position
        self._tokens = proposed

    def guess(self, tokens: list[int], count: int) -> Guess:
        """What is left of the latest proposal, for as long as the sequence has gone its way."""
        used = len(tokens) - self._position
        if used >= len(self._tokens) or tokens[self._position :] != self._tokens[:used]:
            return NO_GUESS
        rest = self._tokens[used : used + count]
        return Guess(rest, list(range(used, used + len(rest))))
