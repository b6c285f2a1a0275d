"""Mixtures of experts in Paddle. The host chooses the experts, and each expert then runs once for all its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.activation import activate
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.quantized import Matrix, Packed, gemm
from pdserve.engine.layers.ops import PLAIN_EXPERTS, ExpertEpilogue, Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.quantization.mxfp4 import Mxfp4


@dataclass(frozen=True, slots=True)
class Router:
    weight: Tensor
    bias: Tensor | None
    config: MoEConfig
    local_experts: range


@dataclass(frozen=True, slots=True)
class Experts:
    gate_ups: Sequence[Matrix]  # Each is [gate|up * width, hidden].
    downs: Sequence[Matrix]  # Each is [hidden, width].
    epilogue: ExpertEpilogue

    def run(self, x: Tensor, expert: int) -> Tensor:
        """Returns one expert's output in FP32."""
        gate_up = gemm(x, self.gate_ups[expert])
        if self.epilogue.gate_up_bias is not None:
            gate_up.add_(self.epilogue.gate_up_bias[expert])
        outputs = gemm(activate(gate_up, self.epilogue.activation), self.downs[expert])
        if self.epilogue.down_bias is not None:
            outputs.add_(self.epilogue.down_bias[expert])
        return outputs.astype("float32")


@dataclass(frozen=True, slots=True)
class Route:
    """The tokens that chose one expert, and the weights that they give it."""

    expert: int  # Among this rank's experts.
    tokens: NDArray[np.intp]
    weights: NDArray[np.float32]


def make_experts(
    gates: list[Tensor], ups: list[Tensor], downs: list[Tensor], epilogue: ExpertEpilogue = PLAIN_EXPERTS
) -> Experts:
    return Experts([paddle.concat([gate, up]) for gate, up in zip(gates, ups, strict=True)], downs, epilogue)


def make_quantized_experts(
    gate_ups: list[Quantized], downs: list[Quantized], epilogue: ExpertEpilogue = PLAIN_EXPERTS
) -> Experts:
    return Experts([Packed.of(matrix) for matrix in gate_ups], [Packed.of(matrix) for matrix in downs], epilogue)


def make_mxfp4_experts(gate_ups: list[Mxfp4], downs: list[Mxfp4], epilogue: ExpertEpilogue) -> Experts:
    return Experts(gate_ups, downs, epilogue)


def scale_by_gate(values: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    return values.multiply_(paddle.nn.functional.sigmoid(gemm(x, gate)))


def route(x: Tensor, router: Router) -> list[Route]:
    logits = paddle.matmul(x.astype("float32"), router.weight, transpose_y=True).numpy()
    bias = None if router.bias is None else router.bias.numpy()
    chosen, weights = router.config.choose(logits, bias)
    routes = []
    for expert in np.unique(chosen).tolist():
        if expert in router.local_experts:
            is_chosen = chosen == expert
            tokens, _ = np.nonzero(is_chosen)
            routes.append(Route(expert=expert - router.local_experts.start, tokens=tokens, weights=weights[is_chosen]))
    return routes


def run_experts(x: Tensor, routes: list[Route], experts: Experts, shared: Tensor | None) -> Tensor:
    total = paddle.zeros(x.shape, "float32") if shared is None else shared.astype("float32")
    for each_route in routes:
        rows = from_host(each_route.tokens)
        outputs = experts.run(paddle.gather(x, rows), each_route.expert)
        paddle.index_add_(total, rows, 0, outputs.multiply_(from_host(each_route.weights[:, None])))
    return total.astype(x.dtype)
