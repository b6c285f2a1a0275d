"""Quantized matrices in Paddle. This is the plain form, against which the cuda backend's kernels are tested.

The codes stay small in memory, and a multiplication dequantizes a few rows at a time. That saves memory and costs time.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import E2M1, E4M3, INT4_MIDDLE, Quantized
from pdserve.engine.quantization.mxfp4 import EXPONENT_BIAS, GROUP_SIZE, Mxfp4
from pdserve.engine.quantization.rounding import in_groups, round_symmetric

_MAX_DEQUANTIZED_VALUES = 1 << 21  # The number of weights that are dequantized to FP32 at a time.
_FOUR_BIT_KINDS = ("int4", "fp4")
# The two MXFP4 values in each byte, and the scale for each exponent.
_E2M1_PAIRS = np.stack([np.tile(E2M1, 16), np.repeat(E2M1, 16)], axis=1)
_POWERS_OF_TWO = np.ldexp(np.float32(1), np.arange(255) - EXPONENT_BIAS)


class PaddleCodes:
    concat = staticmethod(paddle.concat)

    def place(self, array: NDArray[Any]) -> Tensor:
        return paddle.to_tensor(np.ascontiguousarray(array))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype("float8_e4m3fn").view("uint8") if dtype == "fp8" else tensor.astype(dtype)


@dataclass(frozen=True, slots=True)
class Packed:
    """A matrix cut into runs of rows. Two 4-bit codes share a byte, and a row's first half has the low bits."""

    pieces: list[Quantized]
    columns: int
    order: Tensor | None

    @classmethod
    def of(cls, matrix: Quantized) -> "Packed":
        num_rows, columns = matrix.shape
        if matrix.kind in _FOUR_BIT_KINDS:
            even_width_codes = np.pad(matrix.codes.numpy(), ((0, 0), (0, columns % 2)))
            low, high = np.split(even_width_codes, 2, axis=1)
            matrix = replace(matrix, codes=paddle.to_tensor(low | (high << 4)))
        piece_rows = max(1, _MAX_DEQUANTIZED_VALUES // columns)
        pieces = [matrix[first : first + piece_rows].apply(_copy) for first in range(0, num_rows, piece_rows)]
        order = None if matrix.order is None else paddle.to_tensor(matrix.order)
        return cls(pieces=pieces, columns=columns, order=order)


Matrix = Tensor | Packed | Mxfp4


def gemm(x: Tensor, matrix: Matrix) -> Tensor:
    """Multiplies [token, in] with the transpose of [out, in]."""
    if isinstance(matrix, Mxfp4):
        return _mxfp4_gemm(x, matrix)
    if not isinstance(matrix, Packed):
        return paddle.matmul(x, matrix, transpose_y=True)
    inputs = x.astype("float32")
    if matrix.order is not None:
        inputs = paddle.index_select(inputs, matrix.order, 1)
    first_piece = matrix.pieces[0]
    if first_piece.activations:
        group_size = matrix.columns // first_piece.scales.shape[1]
        codes, scales = round_symmetric(inputs, first_piece.activations, group_size, PaddleCodes())
        inputs = _dequantize(Quantized(first_piece.activations, codes, scales), matrix.columns)
    outputs = [paddle.matmul(inputs, _dequantize(piece, matrix.columns), transpose_y=True) for piece in matrix.pieces]
    return paddle.concat(outputs, axis=1).astype(x.dtype)


def _mxfp4_gemm(x: Tensor, matrix: Mxfp4) -> Tensor:
    inputs = x.astype("float32")
    columns = x.shape[1]
    piece_rows = max(1, _MAX_DEQUANTIZED_VALUES // columns)
    outputs = []
    for first in range(0, matrix.codes.shape[0], piece_rows):
        rows = slice(first, first + piece_rows)
        values = in_groups(_look_up(_E2M1_PAIRS, matrix.codes[rows]), GROUP_SIZE)
        weights = values * _look_up(_POWERS_OF_TWO, matrix.exponents[rows]).unsqueeze(-1)
        outputs.append(paddle.matmul(inputs, weights.reshape([-1, columns]), transpose_y=True))
    return paddle.concat(outputs, axis=1).astype(x.dtype)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.contiguous().clone()


def _dequantize(piece: Quantized, columns: int) -> Tensor:
    codes = piece.codes
    if piece.kind in _FOUR_BIT_KINDS:
        low = codes & from_host(15, "uint8")
        high = codes >> from_host(4, "uint8")
        codes = paddle.concat([low, high], axis=1)[:, :columns]

    scales = piece.scales
    if piece.kind == "fp4":
        assert piece.factors is not None
        scales = _look_up(E4M3, scales) * piece.factors.unsqueeze(-1)
        values = _look_up(E2M1, codes)
    elif piece.kind == "fp8":
        values = _look_up(E4M3, codes)
    else:
        values = codes.astype("float32")

    values = in_groups(values, columns // scales.shape[1])
    if piece.zeros is not None:
        values = values - piece.zeros.astype("float32").unsqueeze(-1)
    elif piece.kind == "int4":
        values = values - INT4_MIDDLE
    return (values * scales.unsqueeze(-1)).reshape([-1, columns])


def _look_up(table: NDArray[np.float32], codes: Tensor) -> Tensor:
    return paddle.gather(from_host(table), codes.astype("int32").flatten()).reshape([codes.shape[0], -1])
