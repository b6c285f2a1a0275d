"""Mixtures of experts: one description for every family, and the choice of experts that follows from it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.common.errors import UserError


@dataclass(frozen=True)
class MoEConfig:
    """A router scores the experts, and each token takes the weighted sum of its `top_k` best and the shared ones."""

    layers: tuple[int, ...]  # the others have a dense MLP
    num_experts: int
    top_k: int
    width: int  # of one expert's MLP
    num_shared: int = 0
    sigmoid: bool = False  # else softmax
    # A bias that is added to the scores for choosing, but not for weighting: its name in the MLP, and its shape.
    bias: tuple[str, tuple[int, ...]] | None = None
    # Only experts of the `top_groups` best groups are chosen. A group scores the sum of its two best.
    num_groups: int = 1
    top_groups: int = 1
    least_sum: float | None = None  # If set, weights are divided by their sum, or by this if it is more.
    scale: float = 1.0

    def __post_init__(self) -> None:
        members, rest = divmod(self.num_experts, self.num_groups)
        if rest or self.top_groups > self.num_groups or members < min(2, self.num_groups):
            raise UserError(
                f"config.json cannot pick {self.top_groups} of {self.num_groups} equal groups of two or more "
                f"from {self.num_experts} experts"
            )
        if self.top_k > members * self.top_groups:
            raise UserError(f"config.json gives a token {self.top_k} experts out of {members * self.top_groups}")

    def choose(
        self, logits: NDArray[np.float32], bias: NDArray[np.float32] | None
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """[token, expert] -> the experts and their weights, each [token, top_k]. Of equals, the first is taken."""
        if self.sigmoid:
            scores = np.exp(-np.logaddexp(0, -logits))
        else:
            scores = np.exp(logits - logits.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        merits = scores if bias is None else scores + bias
        if self.top_groups < self.num_groups:
            grouped = merits.reshape(len(merits), self.num_groups, -1)
            ranks = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable").argsort()
            merits = np.where(ranks[..., None] < self.top_groups, grouped, -np.inf).reshape(merits.shape)
        chosen = np.argsort(-merits, kind="stable")[:, : self.top_k]
        weights = np.take_along_axis(scores, chosen, -1)
        if self.least_sum is not None:
            weights /= np.maximum(weights.sum(-1, keepdims=True), self.least_sum)
        return chosen, weights * np.float32(self.scale)
