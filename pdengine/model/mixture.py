"""Mixtures of experts: one description of them, and how each family's config.json spells it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdcluster.errors import UserError
from pdengine.model.options import Options


@dataclass(frozen=True)
class Mixture:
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


def read_qwen3(options: Options, num_layers: int) -> Mixture:
    every, dense = options.count("decoder_sparse_step", 1), options.read("mlp_only_layers", list[int], [])
    return Mixture(
        layers=tuple(index for index in range(every - 1, num_layers, every) if index not in dense),
        num_experts=options.count("num_experts", options.count("num_local_experts", 128)),
        top_k=options.count("num_experts_per_tok", 8),
        width=options.count("moe_intermediate_size"),
        least_sum=0.0 if options.switch("norm_topk_prob") else None,
    )


def read_ernie(options: Options, num_layers: int) -> Mixture:
    options.require({"use_bias": (False,), "moe_gate_act": ("softmax",), "moe_group_experts": (False,)})
    options.require({"moe_norm_gate_logits": (True,), "moe_use_hard_gate": (False,)})
    every, first = options.count("moe_layer_interval", 1), options.index("moe_layer_start_index", 1)
    last = options.index("moe_layer_end_index", -1, least=-1)
    num_experts, biased = options.count("moe_num_experts"), options.read("moe_use_aux_free", bool, True)
    return Mixture(
        layers=tuple(i for i in range(every - 1, num_layers, every) if first <= i and (last == -1 or i <= last)),
        num_experts=num_experts,
        top_k=options.count("moe_k"),
        width=options.count("moe_intermediate_size"),
        num_shared=options.index("moe_num_shared_experts", 0),  # ERNIE's own default, on which the 300B's config relies
        bias=("moe_statics.e_score_correction_bias", (1, num_experts)) if biased else None,
        least_sum=options.amount("moe_norm_min", 1e-12),
    )


def read_glm(options: Options, num_layers: int) -> Mixture:
    options.require({"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)})
    num_experts = options.count("n_routed_experts", options.count("num_local_experts", 128))
    return Mixture(
        layers=tuple(range(options.index("first_k_dense_replace", 1), num_layers)),
        num_experts=num_experts,
        top_k=options.count("num_experts_per_tok", 8),
        width=options.count("moe_intermediate_size"),
        num_shared=options.index("n_shared_experts", 1),
        sigmoid=True,
        bias=("gate.e_score_correction_bias", (num_experts,)),
        num_groups=options.count("n_group", 1),
        top_groups=options.count("topk_group", 1),
        least_sum=1e-20 if options.read("norm_topk_prob", bool, True) else None,
        scale=options.amount("routed_scaling_factor", 1.0),
    )
