"""The experts of a mixture and the rule that chooses among them: one description that fits every family."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.common.errors import UserError
from pdserve.engine.layers.activation import SILU, Activation


@dataclass(frozen=True)
class MoEConfig:
    """A router scores the experts. A token takes the weighted sum of its `top_k` best, plus the shared experts.

    The names of the fields are hashed into the model's identity, so they cannot be renamed.
    """

    layers: tuple[int, ...]  # The layers that have experts. The others have a dense MLP.
    num_experts: int
    top_k: int
    width: int  # Of one expert's MLP.
    num_shared: int = 0
    sigmoid: bool = False  # Whether scores come from a sigmoid instead of a softmax.
    # The name within the MLP, and the shape, of a bias that is added to the scores for choosing but not for weighting.
    bias: tuple[str, tuple[int, ...]] | None = None
    # Only experts of the `top_groups` best groups are chosen.
    num_groups: int = 1
    top_groups: int = 1
    # If this is set, a token's weights are divided by their sum, or by this value if the sum is smaller.
    least_sum: float | None = None
    scale: float = 1.0
    group_score_experts: int = 2  # A group's score is the sum of the scores of this many of its best experts: 1 or 2.
    router_name: str = "gate"  # Within the MLP.
    bias_in_logits: bool = (
        False  # Whether `bias` is an ordinary bias of the router, which then affects the weights too.
    )
    # The width of one shared expert, in place of `num_shared`, whose output is scaled by a sigmoid gate of its own.
    gated_shared_width: int = 0
    # Whether the experts are stored as GPT-OSS's are: with biases, in one tensor in which gate and up alternate.
    interleaved: bool = False
    activation: Activation = SILU  # Only interleaved experts may have another.

    def __post_init__(self) -> None:
        assert self.interleaved or self.activation == SILU
        group_size, remainder = divmod(self.num_experts, self.num_groups)
        if (
            remainder
            or self.top_groups > self.num_groups
            or group_size < min(self.group_score_experts, self.num_groups)
        ):
            raise UserError(
                f"config.json cannot pick {self.top_groups} of {self.num_groups} equal groups of two or more "
                f"from {self.num_experts} experts"
            )
        num_candidates = group_size * self.top_groups
        if self.top_k > num_candidates:
            raise UserError(f"config.json gives a token {self.top_k} experts out of {num_candidates}")

    @property
    def shared_width(self) -> int:
        """The width of the one MLP that the shared experts amount to."""
        return self.gated_shared_width or self.num_shared * self.width

    def choose(
        self, logits: NDArray[np.float32], bias: NDArray[np.float32] | None
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Takes [token, expert], and returns the chosen experts and their weights, each as [token, top_k].

        Among experts with equal scores, the first is chosen.
        """
        if bias is not None and self.bias_in_logits:
            logits = logits + bias
            bias = None
        if self.sigmoid:
            scores = np.exp(-np.logaddexp(0, -logits))
        else:
            scores = np.exp(logits - logits.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        biased_scores = scores if bias is None else scores + bias
        if self.top_groups < self.num_groups:
            biased_scores = self._keep_best_groups(biased_scores)
        chosen = np.argsort(-biased_scores, kind="stable")[:, : self.top_k]
        weights = np.take_along_axis(scores, chosen, -1)
        if self.least_sum is not None:
            weights /= np.maximum(weights.sum(-1, keepdims=True), self.least_sum)
        return chosen, weights * np.float32(self.scale)

    def _keep_best_groups(self, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        grouped = scores.reshape(len(scores), self.num_groups, -1)
        group_scores = np.sort(grouped)[..., -self.group_score_experts :].sum(-1)
        group_ranks = np.argsort(-group_scores, kind="stable").argsort()
        return np.where(group_ranks[..., None] < self.top_groups, grouped, -np.inf).reshape(scores.shape)
