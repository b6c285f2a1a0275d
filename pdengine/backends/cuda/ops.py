"""The decoder's operations on an NVIDIA GPU."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pdengine.backends.cuda import experts, kernels, routing
from pdengine.backends.cuda.attention import Attention
from pdengine.backends.cuda.inputs import Inputs
from pdengine.model.decoder import Layer, Linear, Tensor
from pdengine.model.mixture import Mixture


class TorchTensors:
    framework = "pt"
    make_experts = staticmethod(experts.make_experts)

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def adopt(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        dtype = torch.float32 if wide else self._dtype
        return tensor.to("cuda", dtype, copy=True, memory_format=torch.contiguous_format)

    def bfloat16(self, bits: NDArray[np.uint16]) -> Tensor:
        return torch.from_numpy(bits).view(torch.bfloat16)

    def normal(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> Tensor:
        generator = torch.Generator("cuda").manual_seed(seed)
        return torch.empty(shape, dtype=self._dtype, device="cuda").normal_(mean, std, generator=generator)

    def make_linear(self, weights: list[Tensor], biases: list[Tensor]) -> Linear:
        return weights[0] if len(weights) == 1 else torch.cat(weights), torch.cat(biases) if biases else None

    def make_router(self, weight: Tensor, bias: Tensor | None, mixture: Mixture, held: range) -> routing.Router:
        return routing.make_router(weight, bias, mixture, held, self._dtype)


def apply_linear(x: Tensor, linear: Linear) -> Tensor:
    weight, bias = linear
    if len(x) == 1 and bias is None:
        return kernels.matrix_vector(x, weight)
    return torch.nn.functional.linear(x, weight, bias)


@dataclass(frozen=True, slots=True)
class CudaOps:
    inputs: Inputs
    attention: Attention
    kv: list[tuple[Tensor, Tensor]]  # each layer's keys and values, [block, kv_head, token, dim]
    rope: Tensor
    samples: Tensor  # those of the step before
    eps: float
    num_tokens: int
    num_samples: int

    linear = staticmethod(apply_linear)
    silu_mul = staticmethod(kernels.silu_mul)
    mix = staticmethod(experts.mix)

    def embed(self, table: Tensor) -> Tensor:
        tokens, feeds = (self.inputs.device[name][: self.num_tokens] for name in ("tokens", "feeds"))
        return table.index_select(0, torch.where(feeds < 0, tokens, self.samples[feeds]))

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.add_norm(x, residual, weight, self.eps)

    def rope_and_store(self, qkv: Tensor, layer: Layer, index: int) -> Tensor:
        positions, slots = self.inputs.device["positions"], self.inputs.device["slots"]
        norms = (layer.q_norm, layer.k_norm)
        return kernels.rope_and_store(qkv, positions, slots, self.rope, norms, self.kv[index][0], self.eps)

    def attend(self, q: Tensor, index: int) -> Tensor:
        return self.attention.run(q, self.kv[index])

    def route(self, x: Tensor, router: routing.Router) -> routing.Routes:
        # Only a graph's steps have padding, and there every row is sampled, so the slots always line up with `x`.
        return routing.route(x, router, self.inputs.device["slots"])

    def sampled_rows(self, x: Tensor) -> Tensor:
        if self.num_samples == self.num_tokens:
            return x
        return x.index_select(0, self.inputs.device["sampled"][: self.num_samples])
