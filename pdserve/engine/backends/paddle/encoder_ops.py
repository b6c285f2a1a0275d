"""The vision transformer's operations in Paddle."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.ops import apply_linear, rms_norm
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.encoder import EncoderActivation
from pdserve.engine.models.patch_grid import WindowRun
from pdserve.engine.models.pixel_scaling import PixelScaling

# Attention takes so few heads and queries at a time that it has at most this many scores, which bounds its memory.
_MAX_SCORES = 1 << 22


class _Rotation(NamedTuple):
    """Both are [patch, 1, dim]."""

    cos: Tensor
    signed_sin: Tensor


class PaddleEncoderOps:
    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def upload(self, array: NDArray[Any]) -> Tensor:
        return from_host(array)

    def empty(self, num_rows: int, width: int) -> Tensor:
        return paddle.empty([num_rows, width], self._dtype)

    def take_rows(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return paddle.gather(matrix, rows)

    def put_rows(self, matrix: Tensor, rows: Tensor, values: Tensor) -> None:
        paddle.scatter_(matrix, rows, values)

    def cut_patches(self, frames: NDArray[np.uint8], scaling: PixelScaling, *, size: int, depth: int) -> Tensor:
        _, height, width, channels = frames.shape
        values = frames.astype(np.float32) * np.array(scaling.factors, np.float32) + np.array(
            scaling.offsets, np.float32
        )
        values = np.broadcast_to(values, (depth, height, width, channels))
        patches = values.reshape(depth, height // size, size, width // size, size, channels).transpose(1, 3, 5, 0, 2, 4)
        return self._from_floats(patches.reshape(-1, channels * depth * size * size))

    def mix_rows(self, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        terms = paddle.gather(table, rows.flatten()).reshape([*rows.shape, -1])
        return paddle.matmul(weights.unsqueeze(1), terms).squeeze(1).astype(self._dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        if residual is not None:
            x.add_(residual)
        if bias is None:
            return rms_norm(x, weight, eps), x
        return paddle.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps), x

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: EncoderActivation | None) -> Tensor:
        out = apply_linear(x, (weight, bias), gated=activation == "swiglu")
        if activation == "quick_gelu":
            return out * paddle.nn.functional.sigmoid(out * 1.702)
        if activation in ("gelu", "gelu_tanh"):
            return paddle.nn.functional.gelu(out, approximate=activation == "gelu_tanh")
        return out

    def make_rotation(self, table: NDArray[np.float32], positions: NDArray[np.int64]) -> _Rotation:
        cos = table[positions, 0].reshape(len(positions), 1, -1)
        sin = table[positions, 1].reshape(len(positions), 1, -1)
        return _Rotation(self._from_floats(np.dstack([cos, cos])), self._from_floats(np.dstack([-sin, sin])))

    def attend(self, qkv: Tensor, rotation: _Rotation | None, windows: list[WindowRun]) -> Tensor:
        _, _, num_heads, head_dim = qkv.shape
        q, k, v = paddle.unbind(qkv, axis=1)
        if rotation:
            q = _rotate(q, rotation)
            k = _rotate(k, rotation)
        q = q * head_dim**-0.5
        outputs = []
        start = 0
        for num_windows, length in windows:
            end = start + num_windows * length
            shape = [num_windows, length, num_heads, head_dim]
            by_head = (part[start:end].reshape(shape).transpose([0, 2, 1, 3]).contiguous() for part in (q, k, v))
            outputs.append(_attend_within_windows(*by_head).transpose([0, 2, 1, 3]).reshape([end - start, -1]))
            start = end
        return paddle.concat(outputs)

    def _from_floats(self, array: NDArray[np.float32]) -> Tensor:
        return from_host(np.ascontiguousarray(array)).astype(self._dtype)


def _rotate(x: Tensor, rotation: _Rotation) -> Tensor:
    swapped_halves = paddle.roll(x, x.shape[-1] // 2, -1)
    return x * rotation.cos + swapped_halves * rotation.signed_sin


def _attend_within_windows(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are [window, head, patch, dim].

    A large item takes few heads at a time rather than few queries, since each tile of queries reads all of its keys.
    """
    shape = q.shape
    length = shape[2]
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))
    num_heads = max(1, _MAX_SCORES // length**2)
    num_queries = max(1, _MAX_SCORES // length)
    outputs = []
    for first_head in range(0, q.shape[0], num_heads):
        heads = slice(first_head, first_head + num_heads)
        keys = k[heads]
        values = v[heads]
        for first in range(0, length, num_queries):
            scores = paddle.matmul(q[heads, first : first + num_queries], keys, transpose_y=True)
            outputs.append(paddle.matmul(paddle.nn.functional.softmax(scores), values).flatten(0, 1))
    return paddle.concat(outputs).reshape(shape)
