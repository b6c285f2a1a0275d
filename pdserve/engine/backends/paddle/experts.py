"""Mixtures of experts in Paddle. The host chooses the experts, and each expert then runs once for all its tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.quantized import Packed, gemm
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.quantization.matrix import Quantized


@dataclass(frozen=True, slots=True)
class Router:
    weight: Tensor
    bias: Tensor | None
    config: MoEConfig
    local_experts: range


@dataclass(frozen=True, slots=True)
class Expert:
    gate_up: Tensor | Packed  # [gate|up * width, hidden]
    down: Tensor | Packed  # [hidden, width]


@dataclass(frozen=True, slots=True)
class Route:
    """The tokens that chose one expert, and the weights that they give it."""

    expert: int  # Among this rank's experts.
    tokens: NDArray[np.intp]
    weights: NDArray[np.float32]


def make_experts(gates: list[Tensor], ups: list[Tensor], downs: list[Tensor]) -> list[Expert]:
    return [Expert(paddle.concat([gate, up]), down) for gate, up, down in zip(gates, ups, downs, strict=True)]


def make_quantized_experts(gate_ups: list[Quantized], downs: list[Quantized]) -> list[Expert]:
    return [Expert(Packed.of(gate_up), Packed.of(down)) for gate_up, down in zip(gate_ups, downs, strict=True)]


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


def run_experts(x: Tensor, routes: list[Route], experts: list[Expert], shared: Tensor | None) -> Tensor:
    total = paddle.zeros(x.shape, "float32") if shared is None else shared.astype("float32")
    for each_route in routes:
        expert = experts[each_route.expert]
        rows = from_host(each_route.tokens)
        activations = paddle.nn.functional.swiglu(gemm(paddle.gather(x, rows), expert.gate_up))
        outputs = gemm(activations, expert.down).astype("float32")
        paddle.index_add_(total, rows, 0, outputs.multiply_(from_host(each_route.weights[:, None])))
    return total.astype(x.dtype)
