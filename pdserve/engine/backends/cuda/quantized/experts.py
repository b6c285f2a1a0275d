"""Quantized experts. The matrices of all are the rows of one packed matrix."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pdserve.common.errors import UserError
from pdserve.engine.backends.cuda.experts import idle_routes, sum_choices
from pdserve.engine.backends.cuda.quantized.packed import Packed, pack
from pdserve.engine.backends.cuda.quantized.product import experts_product
from pdserve.engine.backends.cuda.quantized.rounding import reorder, round_inputs
from pdserve.engine.backends.cuda.quantized.tilings import EXPERT_LOADS
from pdserve.engine.backends.cuda.quantized.vector import experts_vector
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Quantized, join


@dataclass(frozen=True, slots=True)
class _Stack:
    matrix: Packed
    count: int
    orders: Tensor | None  # [expert, column]
    gated: bool

    def apply(self, x: Tensor, routes: Routes, load: float) -> Tensor:
        """-> [pair, out]. The row of a pair without an expert is not written."""
        if self.orders is not None:
            x = reorder(x, self.orders, routes.experts)
        if routes.counts is None:
            return experts_vector(x, self.matrix, self.count, routes, gated=self.gated)
        if self.matrix.activations:
            x = round_inputs(x, self.matrix)
        return experts_product(x, self.matrix, routes, load, gated=self.gated)


@dataclass(frozen=True, slots=True)
class QuantizedExperts:
    gate_up: _Stack
    down: _Stack

    def mix(self, x: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        return sum_choices(self.products(x, routes, routes.experts.numel() / self.down.count), routes, shared)

    def products(self, x: Tensor, routes: Routes, load: float) -> Tensor:
        return self.down.apply(self.gate_up.apply(x, routes, load), routes, load)


def make_quantized_experts(gate_ups: list[Quantized], downs: list[Quantized], dtype: torch.dtype) -> QuantizedExperts:
    experts = QuantizedExperts(_stack(gate_ups, gated=True), _stack(downs, gated=False))
    # No warm-up step is sure to meet every tiling, so each is compiled here, on a token that takes no expert.
    x = downs[0].codes.new_zeros(1, downs[0].shape[0], dtype=dtype)
    for load in EXPERT_LOADS:
        experts.products(x, idle_routes(x, len(downs)), load)
    return experts


def _stack(matrices: list[Quantized], *, gated: bool) -> _Stack:
    if len({matrix.shape for matrix in matrices}) > 1:
        raise UserError(
            "the cuda backend cannot cut experts that were quantized in activation order (desc_act); "
            "--enable-expert-parallel gives each rank whole ones"
        )
    orders = None
    if any(matrix.order is not None for matrix in matrices):
        rows = [np.arange(matrix.shape[1]) if matrix.order is None else matrix.order for matrix in matrices]
        orders = torch.tensor(np.array(rows, np.int32), device=matrices[0].codes.device)
    joined = join([replace(matrix, order=None) for matrix in matrices], torch.cat)
    return _Stack(pack(joined), len(matrices), orders, gated)
