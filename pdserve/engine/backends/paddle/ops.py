"""The decoder's operations in Paddle."""

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle import experts
from pdserve.engine.backends.paddle.attention import PagedAttention
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.pool import Rows
from pdserve.engine.backends.paddle.quantized import Packed, PaddleCodes, product
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Layer, Linear, Tensor
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.step import Step, sampled_rows


class PaddleTensors(PaddleCodes):
    framework = "paddle"
    make_router = experts.Router
    make_experts = staticmethod(experts.make_experts)
    make_quantized_experts = staticmethod(experts.make_quantized_experts)

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def adopt(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        tensor = tensor.contiguous().to(paddle.get_device())
        dtype = "float32" if wide else self._dtype
        return tensor.clone() if tensor.dtype == getattr(paddle, dtype) else tensor.astype(dtype)

    def bfloat16(self, bits: NDArray[np.uint16]) -> Tensor:
        return paddle.to_tensor(bits)  # Paddle has no uint16, and takes one to mean this.

    def normal(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> Tensor:
        values = np.random.default_rng(seed).standard_normal(shape, np.float32) * std + mean
        return paddle.to_tensor(values)

    def make_linear(self, weights: list[Tensor], biases: list[Tensor]) -> Linear:
        return weights[0] if len(weights) == 1 else paddle.concat(weights), paddle.concat(biases) if biases else None

    def make_quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> Linear:
        return Packed.of(matrix), bias


def apply_linear(x: Tensor, linear: Linear, *, gated: bool = False) -> Tensor:
    weight, bias = linear
    out = product(x, weight)
    if bias is not None:
        out.add_(bias)
    return paddle.nn.functional.swiglu(out) if gated else out


class PaddleOps:
    linear = staticmethod(apply_linear)
    route = staticmethod(experts.route)
    mix = staticmethod(experts.mix)

    def __init__(self, step: Step, config: ModelSpec, rope: NDArray[np.float32], rows: Rows, block_size: int) -> None:
        self._config = config
        self._attention = PagedAttention(step, rows, config, block_size)
        self._tokens = from_host([token for item in step for token in item.tokens], "int64")
        sampled = sampled_rows(step)
        self._sampled = from_host(sampled, "int64") if 0 < len(sampled) < len(self._tokens) else None
        cos, sin = np.concatenate([rope[item.start : item.end] for item in step]).transpose(1, 0, 2)
        # A copy for each head of q and k: on a CPU, a product that broadcasts takes many times as long.
        self._cos, self._sin = (
            from_host(np.hstack(halves)[:, None].repeat(config.num_heads + config.num_kv_heads, 1)).astype(rows.dtype)
            for halves in ([cos, cos], [-sin, sin])
        )

    def embed(self, table: Tensor) -> Tensor:
        return paddle.gather(table, self._tokens)

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        if residual is not None:
            x.add_(residual)
        return self._norm(x, weight), x

    def linear_onto(self, x: Tensor, linear: Linear, residual: Tensor) -> tuple[Tensor, Tensor | None]:
        return apply_linear(x, linear), residual

    def norm_linear(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, linear: Linear, *, gated: bool = False
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.add_norm(x, residual, weight)
        return apply_linear(x, linear, gated=gated), residual

    def rope_and_store(self, qkv: Tensor, layer: Layer, index: int) -> Tensor:
        config = self._config
        heads = qkv.reshape([qkv.shape[0], -1, config.head_dim])
        qk_heads = [config.num_heads, config.num_kv_heads]
        qk, v = paddle.split(heads, [sum(qk_heads), config.num_kv_heads], axis=1)
        if config.qk_norm:
            q, k = paddle.split(qk, qk_heads, axis=1)
            qk = paddle.concat([self._norm(q, layer.q_norm), self._norm(k, layer.k_norm)], axis=1)
        q, k = paddle.split(self._rotate(qk), qk_heads, axis=1)
        self._attention.store(paddle.concat([k, v], axis=1), index)
        return q

    def attend(self, q: Tensor, index: int) -> Tensor:
        return self._attention.attend(q, index)

    def sampled_rows(self, x: Tensor) -> Tensor:
        return x if self._sampled is None else paddle.gather(x, self._sampled)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = x if x.dtype == paddle.float32 else x.astype("float32")
        mean_square = (wide * wide).sum(-1, keepdim=True).scale_(1 / x.shape[-1], self._config.norm_eps)
        normed = wide * mean_square.rsqrt_()
        return (normed if wide is x else normed.astype(x.dtype)).multiply_(weight)

    def _rotate(self, x: Tensor) -> Tensor:
        return (x * self._cos).add_(paddle.roll(x, self._config.head_dim // 2, -1).multiply_(self._sin))
