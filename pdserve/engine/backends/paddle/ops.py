"""The layers' operations in Paddle, and the forms of the weights that they take."""

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.mixer_kernels import MixerKernel, MixerKernels
from pdserve.engine.backends.paddle import experts
from pdserve.engine.backends.paddle.activation import activate
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.quantized import Packed, PaddleCodes, gemm
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import Collectives, Linear, Modalities, Router, Tensor
from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.step import Step


class PaddleWeightFactory(PaddleCodes):
    framework = "paddle"
    make_experts = staticmethod(experts.make_experts)
    make_quantized_experts = staticmethod(experts.make_quantized_experts)
    make_mxfp4_experts = staticmethod(experts.make_mxfp4_experts)

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def adopt(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        tensor = tensor.contiguous().to(paddle.get_device())
        dtype = "float32" if wide else self._dtype
        return tensor.clone() if tensor.dtype == getattr(paddle, dtype) else tensor.astype(dtype)

    def bfloat16(self, bits: NDArray[np.uint16]) -> Tensor:
        return paddle.to_tensor(bits)  # Paddle has no uint16, and takes such an array to hold bfloat16.

    def normal(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> Tensor:
        values = np.random.default_rng(seed).standard_normal(shape, np.float32) * std + mean
        return paddle.to_tensor(values)

    def make_linear(self, weights: list[Tensor], biases: list[Tensor]) -> Linear:
        weight = weights[0] if len(weights) == 1 else paddle.concat(weights)
        bias = paddle.concat(biases) if biases else None
        return weight, bias

    def make_norm(self, weight: Tensor) -> Tensor:
        return weight.astype(self._dtype)

    def make_quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> Linear:
        return Packed.of(matrix), bias

    def make_router(self, weight: Tensor, bias: Tensor | None, config: MoEConfig, local_experts: range) -> Router:
        return experts.Router(weight=weight, bias=bias, config=config, local_experts=local_experts)


def apply_linear(x: Tensor, linear: Linear, *, gated: bool = False, activation: Activation = SILU) -> Tensor:
    weight, bias = linear
    out = gemm(x, weight)
    if bias is not None:
        out.add_(bias)
    return activate(out, activation) if gated else out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    is_fp32 = x.dtype == paddle.float32
    x_fp32 = x if is_fp32 else x.astype("float32")
    sum_of_squares = (x_fp32 * x_fp32).sum(-1, keepdim=True)
    normed = x_fp32 * sum_of_squares.scale_(scale=1 / x.shape[-1], bias=eps).rsqrt_()
    if not is_fp32:
        normed = normed.astype(x.dtype)
    return normed.multiply_(weight)


def take_rows(matrix: Tensor, rows: list[int]) -> Tensor:
    return paddle.gather(matrix, from_host(rows, "int64"))


class PaddleOps:
    linear = staticmethod(apply_linear)
    scale_by_gate = staticmethod(experts.scale_by_gate)
    route = staticmethod(experts.route)
    run_experts = staticmethod(experts.run_experts)

    def __init__(
        self,
        step: Step,
        *,
        kernels: MixerKernels[MixerKernel],
        collectives: Collectives | None,
        norm_eps: float,
        kept_rows: list[int] | None,
    ) -> None:
        """The kernels must have planned the step. `kept_rows` are those of `sampled_rows`, or None for every row."""
        self.collectives = collectives
        self.modalities: Modalities = {}
        self._kernels = kernels.by_layer
        self._norm_eps = norm_eps
        self._tokens = [token for item in step for token in item.tokens]
        self._kept_rows = None if kept_rows is None or len(kept_rows) == len(self._tokens) else kept_rows

    def embed(self, table: Tensor) -> Tensor:
        return take_rows(table, self._tokens)

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        if residual is not None:
            x.add_(residual)
        return rms_norm(x, weight, self._norm_eps), x

    def linear_onto(self, x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
        return apply_linear(x, linear), residual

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
        x, residual = self.add_norm(x, residual, weight)
        return apply_linear(x, linear, gated=gated, activation=activation), residual

    def store(self, layer: int, projected: Tensor) -> Tensor:
        return self._kernels[layer].store(layer, projected)

    def run_mixer(self, layer: int, queries: Tensor) -> Tensor:
        return self._kernels[layer].run(layer, queries)

    def sampled_rows(self, x: Tensor) -> Tensor:
        return x if self._kept_rows is None else take_rows(x, self._kept_rows)
