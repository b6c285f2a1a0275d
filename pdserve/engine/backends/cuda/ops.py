"""The layers' operations on an NVIDIA GPU, and the forms of the weights that they take."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pdserve.engine.backends.cuda import experts, kernels, routing
from pdserve.engine.backends.cuda.activation import scale_by_gate
from pdserve.engine.backends.cuda.graphs import PiecewiseGraph
from pdserve.engine.backends.cuda.inputs import Inputs
from pdserve.engine.backends.cuda.linear import apply_linear, linear_onto, make_linear, norm_linear
from pdserve.engine.backends.cuda.mixer_kernel import CudaMixerKernel
from pdserve.engine.backends.cuda.quantized.experts import make_quantized_experts
from pdserve.engine.backends.cuda.quantized.linear import make_quantized_linear
from pdserve.engine.backends.cuda.quantized.mxfp4 import make_mxfp4_experts
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import PLAIN_EXPERTS, Collectives, ExpertEpilogue, Experts, Linear, Modalities, Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.quantization.mxfp4 import Mxfp4


class CudaWeightFactory:
    framework = "pt"
    make_linear = staticmethod(make_linear)
    make_experts = staticmethod(experts.make_experts)
    concat = staticmethod(torch.cat)

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._scratch = torch.empty(0, dtype=dtype, device="cuda")  # All quantized layers share this.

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

    def make_norm(self, weight: Tensor) -> Tensor:
        # FP16 has three more bits than BF16, and takes no longer to read. Every kernel widens a norm's weight to FP32.
        return weight.to(torch.float16)

    def make_quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> Linear:
        return make_quantized_linear(matrix, bias, self._scratch)

    def make_quantized_experts(
        self, gate_ups: list[Quantized], downs: list[Quantized], epilogue: ExpertEpilogue = PLAIN_EXPERTS
    ) -> Experts:
        return make_quantized_experts(gate_ups, downs, self._dtype, epilogue)

    def make_mxfp4_experts(self, gate_ups: list[Mxfp4], downs: list[Mxfp4], epilogue: ExpertEpilogue) -> Experts:
        return make_mxfp4_experts(gate_ups, downs, epilogue, self._dtype)

    def make_router(
        self, weight: Tensor, bias: Tensor | None, config: MoEConfig, local_experts: range
    ) -> routing.Router:
        return routing.make_router(weight, bias, config, local_experts, self._dtype)


@dataclass(slots=True, kw_only=True)
class CudaOps:
    inputs: Inputs
    mixer_kernels: list[CudaMixerKernel]  # By layer.
    collectives: Collectives | None
    previous_samples: Tensor
    norm_eps: float
    num_tokens: int
    num_kept_rows: int | None  # How many of the staged `sampled_rows` are kept. None keeps every row.
    piecewise_graph: PiecewiseGraph | None  # A graph that is being captured, and that leaves the mixers out.
    modalities: Modalities = field(default_factory=dict)

    linear = staticmethod(apply_linear)
    linear_onto = staticmethod(linear_onto)
    scale_by_gate = staticmethod(scale_by_gate)

    def embed(self, table: Tensor) -> Tensor:
        tokens = self.inputs.tokens.device[: self.num_tokens]
        return kernels.embed(table, tokens, self.inputs.feeds.device, self.previous_samples)

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.add_norm(x, residual, weight, self.norm_eps)

    def norm_linear(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        linear: Linear,
        *,
        gated: bool = False,
        activation: Activation = SILU,
    ) -> tuple[Tensor, Tensor]:
        return norm_linear(x, residual, weight, self.norm_eps, linear, gated=gated, activation=activation)

    def store(self, layer: int, projected: Tensor) -> Tensor:
        return self.mixer_kernels[layer].store(layer, projected)

    def run_mixer(self, layer: int, queries: Tensor) -> Tensor:
        run = partial(self.mixer_kernels[layer].run, layer, queries)
        outputs = self.piecewise_graph.leave_out(run) if self.piecewise_graph else run()
        return outputs[: self.num_tokens]

    def route(self, x: Tensor, router: routing.Router) -> routing.Routes:
        # The slots tell the router which rows are padding. They serve for the last layer's sampled rows too: padding
        # comes last and a step has no more samples than tokens, so the slot in a sampled row's place is never -1.
        return routing.route(x, router, self.inputs.slots.device)

    def run_experts(self, x: Tensor, routes: routing.Routes, layer_experts: Experts, shared: Tensor | None) -> Tensor:
        if isinstance(layer_experts, experts.Experts):
            return experts.mix(x, routes, layer_experts, shared)
        return layer_experts.mix(x, routes, shared)

    def sampled_rows(self, x: Tensor) -> Tensor:
        if self.num_kept_rows is None:
            return x
        return x.index_select(0, self.inputs.sampled_rows.device[: self.num_kept_rows])
