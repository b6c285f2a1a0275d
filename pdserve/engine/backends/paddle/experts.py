"""Mixtures of experts in Paddle. The host chooses, and each expert then takes its tokens in two matrix products."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.quantized import Packed, product
from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Quantized

Routes = list[tuple[int, NDArray[np.intp], NDArray[np.float32]]]  # an expert, its tokens and their weights
Experts = list[tuple[Tensor, Tensor]]  # [gate|up * width, hidden] and [hidden, width]


@dataclass(frozen=True, slots=True)
class Router:
    weight: Tensor
    bias: Tensor | None
    mixture: MoEConfig
    held: range


def make_experts(gates: list[Tensor], ups: list[Tensor], downs: list[Tensor]) -> Experts:
    return [(paddle.concat([gate, up]), down) for gate, up, down in zip(gates, ups, downs, strict=True)]


def make_quantized_experts(gate_ups: list[Quantized], downs: list[Quantized]) -> Experts:
    return [(Packed.of(gate_up), Packed.of(down)) for gate_up, down in zip(gate_ups, downs, strict=True)]


def route(x: Tensor, router: Router) -> Routes:
    logits = paddle.matmul(x.astype("float32"), router.weight, transpose_y=True).numpy()
    chosen, weights = router.mixture.choose(logits, None if router.bias is None else router.bias.numpy())
    return [
        (expert - router.held.start, np.nonzero(chosen == expert)[0], weights[chosen == expert])
        for expert in np.unique(chosen).tolist()
        if expert in router.held
    ]


def mix(x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
    total = paddle.zeros(x.shape, "float32") if shared is None else shared.astype("float32")
    for expert, tokens, weights in routes:
        (gate_up, down) = experts[expert]
        rows = from_host(tokens)
        inner = paddle.nn.functional.swiglu(product(paddle.gather(x, rows), gate_up))
        out = product(inner, down).astype("float32")
        paddle.index_add_(total, rows, 0, out.multiply_(from_host(weights[:, None])))
    return total.astype(x.dtype)
