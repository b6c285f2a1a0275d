"""Quantized matrices in Paddle: the plain form, which kernels are held to.

The codes stay small in memory, and a product widens a few rows at a time to FP32. That saves memory and costs time.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import E2M1, E4M3, INT4_MIDDLE, Quantized
from pdserve.engine.quantization.rounding import in_groups, round_symmetric

_WIDE_VALUES = 1 << 21  # that exist at a time


class PaddleCodes:
    concat = staticmethod(paddle.concat)

    def place(self, array: NDArray[Any]) -> Tensor:
        return paddle.to_tensor(np.ascontiguousarray(array))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype("float8_e4m3fn").view("uint8") if dtype == "fp8" else tensor.astype(dtype)


@dataclass(frozen=True, slots=True)
class Packed:
    """Runs of a matrix's rows. Codes of 4 bits share a byte: the row's first half has the low bits."""

    pieces: list[Quantized]
    columns: int
    order: Tensor | None

    @classmethod
    def of(cls, matrix: Quantized) -> "Packed":
        (outputs, columns) = matrix.shape
        order = matrix.order
        if matrix.kind in ("int4", "fp4"):
            low, high = np.split(np.pad(matrix.codes.numpy(), ((0, 0), (0, columns % 2))), 2, 1)
            matrix = replace(matrix, codes=paddle.to_tensor(low | high << 4))
        rows = max(1, _WIDE_VALUES // columns)
        pieces = [
            matrix[first : first + rows].apply(lambda t: t.contiguous().clone()) for first in range(0, outputs, rows)
        ]
        return cls(pieces, columns, None if order is None else paddle.to_tensor(order))


def product(x: Tensor, matrix: Tensor | Packed) -> Tensor:
    """[token, in] times [out, in]."""
    if not isinstance(matrix, Packed):
        return paddle.matmul(x, matrix, transpose_y=True)
    wide = x.astype("float32")
    first = matrix.pieces[0]
    group = matrix.columns // first.scales.shape[1]
    if matrix.order is not None:
        wide = paddle.index_select(wide, matrix.order, 1)
    if first.activations:
        codes, scales = round_symmetric(wide, first.activations, group, PaddleCodes())
        wide = _weights(Quantized(first.activations, codes, scales), matrix.columns)
    products = [paddle.matmul(wide, _weights(piece, matrix.columns), transpose_y=True) for piece in matrix.pieces]
    return paddle.concat(products, axis=1).astype(x.dtype)


def _weights(piece: Quantized, columns: int) -> Tensor:
    codes = piece.codes
    scales = piece.scales
    if piece.kind in ("int4", "fp4"):
        codes = paddle.concat([codes & _byte(15), codes >> _byte(4)], axis=1)[:, :columns]
    if piece.kind == "fp4":
        scales = _look_up(E4M3, scales) * piece.factors.unsqueeze(-1)  # type: ignore[union-attr]
    values = (
        codes.astype("float32")
        if piece.kind.startswith("int")
        else _look_up(E4M3 if piece.kind == "fp8" else E2M1, codes)
    )
    values = in_groups(values, columns // scales.shape[1])
    if piece.zeros is not None:
        values = values - piece.zeros.astype("float32").unsqueeze(-1)
    elif piece.kind == "int4":
        values = values - INT4_MIDDLE
    return (values * scales.unsqueeze(-1)).reshape([-1, columns])


def _look_up(table: NDArray[np.float32], codes: Tensor) -> Tensor:
    return paddle.gather(from_host(table), codes.astype("int32").flatten()).reshape(codes.shape)


def _byte(value: int) -> Tensor:
    return from_host(value, "uint8")
