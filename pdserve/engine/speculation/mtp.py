"""Drafts from the checkpoint's multi-token prediction layer. The backend runs the layer, and this keeps its output."""

from typing import Annotated

import msgspec

from pdserve.engine.speculation.base import NO_GUESS, DraftCount, Drafter, Guess, Speculation


class Mtp(Speculation, tag="mtp", frozen=True, kw_only=True):
    aliases = ("glm4_moe_mtp", "ernie_mtp", "deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp")
    in_model = True

    num_model_steps: DraftCount | None = None
    mtp_strategy: str = "default"
    # The folder of the layer's weights, if they are not among the model's.
    model: Annotated[str, msgspec.Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        self._either("num_speculative_tokens", "num_model_steps")
        if self.mtp_strategy != "default":
            raise ValueError(f"the mtp_strategy {self.mtp_strategy!r} is not supported; use 'default'")

    @property
    def tokens(self) -> int:
        return self.num_speculative_tokens or self.num_model_steps or 1

    def drafter(self) -> Drafter:
        return _LatestProposal()


class _LatestProposal(Drafter):
    def __init__(self) -> None:
        self._position = 0
        self._proposal: list[int] = []

    def take(self, position: int, proposal: list[int]) -> None:
        self._position = position
        self._proposal = proposal

    def guess(self, tokens: list[int], count: int) -> Guess:
        """Returns the rest of the proposal, if the sequence has followed it so far. A draft's grade is its depth."""
        used = len(tokens) - self._position
        if used >= len(self._proposal) or tokens[self._position :] != self._proposal[:used]:
            return NO_GUESS
        rest = self._proposal[used : used + count]
        return Guess(rest, list(range(used, used + len(rest))))
