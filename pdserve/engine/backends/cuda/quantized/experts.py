"""Quantized MoE experts. For each projection, all the experts' rows are stacked in one packed matrix."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pdserve.common.errors import UserError
from pdserve.engine.backends.cuda.experts import dummy_routes, sum_choices
from pdserve.engine.backends.cuda.quantized.activations import permute_columns, quantize_input
from pdserve.engine.backends.cuda.quantized.gemm import experts_gemm
from pdserve.engine.backends.cuda.quantized.gemv import experts_gemv
from pdserve.engine.backends.cuda.quantized.packed import PackedMatrix, pack
from pdserve.engine.backends.cuda.quantized.tilings import EXPERT_TOKEN_LIMITS
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import PLAIN_EXPERTS, ExpertEpilogue, Tensor
from pdserve.engine.quantization.matrix import Quantized, join


@dataclass(frozen=True, slots=True)
class _StackedProjection:
    matrix: PackedMatrix
    num_experts: int
    orders: Tensor | None  # [expert, column]
    bias: Tensor | None  # [expert, row]
    gated: bool
    activation: Activation

    def apply(self, x: Tensor, routes: Routes, tokens_per_expert: float) -> Tensor:
        """Returns [pair, out]. The row of a pair that has no expert is not written."""
        if self.orders is not None:
            x = permute_columns(x, self.orders, routes.experts)
        if routes.counts is None:
            return experts_gemv(
                x, self.matrix, self.bias, self.num_experts, routes, gated=self.gated, activation=self.activation
            )
        if self.matrix.activations:
            x = quantize_input(x, self.matrix)
        return experts_gemm(
            x, self.matrix, self.bias, routes, tokens_per_expert, gated=self.gated, activation=self.activation
        )


@dataclass(frozen=True, slots=True)
class QuantizedExperts:
    gate_up: _StackedProjection
    down: _StackedProjection

    def mix(self, x: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        """Returns the weighted sum of each token's experts, plus `shared`, the output of the shared experts."""
        tokens_per_expert = routes.experts.numel() / self.down.num_experts
        return sum_choices(self.run(x, routes, tokens_per_expert), routes, shared)

    def run(self, x: Tensor, routes: Routes, tokens_per_expert: float) -> Tensor:
        """Returns the weighted outputs, [pair, hidden]. `tokens_per_expert` only chooses the tiling."""
        intermediate = self.gate_up.apply(x, routes, tokens_per_expert)
        return self.down.apply(intermediate, routes, tokens_per_expert)


def make_quantized_experts(
    gate_ups: list[Quantized], downs: list[Quantized], dtype: torch.dtype, epilogue: ExpertEpilogue = PLAIN_EXPERTS
) -> QuantizedExperts:
    experts = QuantizedExperts(
        gate_up=_stack(gate_ups, epilogue.gate_up_bias, gated=True, activation=epilogue.activation),
        down=_stack(downs, epilogue.down_bias, gated=False),
    )
    # No warm-up step is sure to use every tiling, so each is compiled here, with a token that goes to no expert.
    hidden = downs[0].shape[0]
    dummy_token = downs[0].codes.new_zeros(1, hidden, dtype=dtype)
    for tokens_per_expert in EXPERT_TOKEN_LIMITS:
        experts.run(dummy_token, dummy_routes(dummy_token, len(downs)), tokens_per_expert)
    return experts


def _stack(
    matrices: list[Quantized], bias: Tensor | None, *, gated: bool, activation: Activation = SILU
) -> _StackedProjection:
    if len({matrix.shape for matrix in matrices}) > 1:
        raise UserError(
            "the cuda backend cannot cut experts that were quantized in activation order (desc_act); "
            "--enable-expert-parallel gives each rank whole ones"
        )
    orders = None
    if any(matrix.order is not None for matrix in matrices):
        plain_order = np.arange(matrices[0].shape[1])
        expert_orders = [plain_order if matrix.order is None else matrix.order for matrix in matrices]
        orders = torch.tensor(np.array(expert_orders, np.int32), device=matrices[0].codes.device)
    stacked = join([replace(matrix, order=None) for matrix in matrices], torch.cat)
    return _StackedProjection(
        matrix=pack(stacked), num_experts=len(matrices), orders=orders, bias=bias, gated=gated, activation=activation
    )
