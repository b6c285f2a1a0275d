"""The decoder's operations on an NVIDIA GPU."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pdserve.engine.backends.cuda import experts, kernels, routing
from pdserve.engine.backends.cuda.attention import Attention, LayerKv
from pdserve.engine.backends.cuda.graphs import PiecewiseGraph
from pdserve.engine.backends.cuda.inputs import Inputs
from pdserve.engine.backends.cuda.linear import apply_linear, linear_onto, make_linear, norm_linear
from pdserve.engine.backends.cuda.quantized.experts import QuantizedExperts, make_quantized_experts
from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear
from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.models.decoder import Experts, Layer, Linear, Tensor
from pdserve.engine.quantization.matrix import Quantized


class TorchTensors:
    framework = "pt"
    make_linear = staticmethod(make_linear)
    make_experts = staticmethod(experts.make_experts)
    concat = staticmethod(torch.cat)

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._scratch = torch.empty(0, dtype=dtype, device="cuda")

    def adopt(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        dtype = torch.float32 if wide else self._dtype
        return tensor.to("cuda", dtype, copy=True, memory_format=torch.contiguous_format)

    def bfloat16(self, bits: NDArray[np.uint16]) -> Tensor:
        return torch.from_numpy(bits).view(torch.bfloat16)

    def normal(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> Tensor:
        generator = torch.Generator("cuda").manual_seed(seed)
        return torch.empty(shape, dtype=self._dtype, device="cuda").normal_(mean, std, generator=generator)

    def place(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device="cuda")

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(torch.float8_e4m3fn).view(torch.uint8) if dtype == "fp8" else tensor.to(getattr(torch, dtype))

    def make_quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> Linear:
        return make_quantized_linear(matrix, bias, self._scratch)

    def make_quantized_experts(self, gate_ups: list[Quantized], downs: list[Quantized]) -> Experts:
        return make_quantized_experts(gate_ups, downs, self._dtype)

    def make_router(self, weight: Tensor, bias: Tensor | None, mixture: MoEConfig, held: range) -> routing.Router:
        return routing.make_router(weight, bias, mixture, held, self._dtype)


@dataclass(frozen=True, slots=True)
class CudaOps:
    inputs: Inputs
    attention: Attention
    kv: list[LayerKv]
    rope: Tensor
    samples: Tensor  # those of the step before
    eps: float
    num_tokens: int
    num_samples: int | None  # None keeps every row
    recording: PiecewiseGraph | None = None  # one that attention is to be left out of

    linear = staticmethod(apply_linear)
    linear_onto = staticmethod(linear_onto)

    def embed(self, table: Tensor) -> Tensor:
        device = self.inputs.device
        return kernels.embed(table, device["tokens"][: self.num_tokens], device["feeds"], self.samples)

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.add_norm(x, residual, weight, self.eps)

    def norm_linear(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, linear: Linear, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        return norm_linear(x, residual, weight, self.eps, linear, gated=gated)

    def rope_and_store(self, qkv: Tensor, layer: Layer, index: int) -> Tensor:
        positions = self.inputs.device["positions"]
        slots = self.inputs.device["slots"]
        q = self.attention.queries
        norms = (layer.q_norm, layer.k_norm)
        kv = self.kv[index]
        kernels.rope_and_store(qkv, positions, slots, self.rope, norms, q, kv.keys, self.eps, kv.scales)
        return q

    def attend(self, q: Tensor, index: int) -> Tensor:
        if self.recording:
            self.recording.leave_out(partial(self.attention.run, self.kv[index]))
        else:
            self.attention.run(self.kv[index])
        return self.attention.outputs[: self.num_tokens].flatten(1)

    def route(self, x: Tensor, router: routing.Router) -> routing.Routes:
        # Padding comes last and a step has no more samples than tokens, so a sampled row's slot is never -1.
        return routing.route(x, router, self.inputs.device["slots"])

    def mix(self, x: Tensor, routes: routing.Routes, held: Experts, shared: Tensor | None) -> Tensor:
        if isinstance(held, QuantizedExperts):
            return held.mix(x, routes, shared)
        return experts.mix(x, routes, held, shared)

    def sampled_rows(self, x: Tensor) -> Tensor:
        return x if self.num_samples is None else x.index_select(0, self.inputs.device["sampled"][: self.num_samples])
