"""The one description of a quantized matrix, whichever scheme or format made it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.layers.ops import Tensor

Kind = Literal["int8", "int4", "fp8", "fp4"]
Activations = Literal["int8", "fp8"]

# The largest value that a code of each 8-bit type can have.
LARGEST: dict[Activations, float] = {"int8": 127.0, "fp8": 448.0}
# The INT4 code that means 0 in a matrix without zero points.
INT4_MIDDLE = 8
FP4_GROUP = 16


def _minifloat_values(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """Returns the value of each bit pattern of a float type that has a sign and no infinity."""
    patterns = np.arange(1 << (exponent_bits + mantissa_bits))
    exponent, mantissa = np.divmod(patterns, 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    is_normal = exponent > 0
    significand = is_normal + mantissa / (1 << mantissa_bits)
    magnitudes = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E2M1 = _minifloat_values(exponent_bits=2, mantissa_bits=1)
E4M3 = _minifloat_values(exponent_bits=4, mantissa_bits=3)
E4M3[[0x7F, 0xFF]] = np.nan


class Codes(Protocol):
    """The tensor operations that quantizing needs, beyond the methods that Paddle's and PyTorch's tensors share."""

    def place(self, array: NDArray[Any]) -> Tensor:
        """Returns a contiguous copy on the backend's device, with the same type."""

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """Casts to a type that both libraries name alike, or to "fp8", which gives the nearest E4M3's bits as uint8."""

    def concat(self, tensors: list[Tensor]) -> Tensor:
        """Concatenates along the first axis."""


@dataclass(frozen=True, slots=True)
class Quantized:
    """An [out, in] matrix whose weights are (code - zero) * scale * factor. A code takes a byte until it is packed.

    | kind | codes            | zeros                       | scales           | factors |
    | int8 | int8             | int8, or None for 0         | FP32             |         |
    | int4 | uint8, below 16  | uint8, or None for 8        | FP32             |         |
    | fp8  | uint8, E4M3 bits |                             | FP32             |         |
    | fp4  | uint8, E2M1 bits |                             | uint8, E4M3 bits | FP32    |

    Every row has its own scales, even where a checkpoint has one for a block or a tensor. So rows can be sliced,
    permuted and joined freely.
    """

    kind: Kind
    codes: Tensor  # [out, column]
    scales: Tensor  # [out, group], where the groups are equal runs of columns
    zeros: Tensor | None = None  # [out, group]
    factors: Tensor | None = None  # [out]
    # If set, the input is quantized to this type too, with the scale max|x| / LARGEST for each token and group.
    activations: Activations | None = None
    # If set, column c multiplies the input order[c]. Columns of zero weight may pad a group, and repeat an input.
    order: NDArray[np.int32] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def group(self) -> int:
        """The number of columns that share a scale."""
        return int(self.codes.shape[1] // self.scales.shape[1])

    def describe(self) -> str:
        """Says how the matrix is quantized. Matrices with the same description and order can be joined."""
        description: str = self.kind
        if self.scales.shape[1] > 1:
            description += f" in groups of {self.group}"
        if self.zeros is not None:
            description += " with zero points"
        if self.activations:
            description += f" for {self.activations} inputs"
        return description

    def __getitem__(self, rows: slice | list[int]) -> "Quantized":
        return self.apply(lambda tensor: tensor[rows])

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Returns a matrix in which `change` was applied to each tensor that is indexed by row."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in _row_tensors(self).items()}
        return replace(self, **changed)

    def columns(self, part: slice) -> "Quantized":
        """Returns one of several equal runs of columns.

        If the run cuts through a group, every group is divided into smaller ones, which repeat its scale.
        """
        assert self.order is None
        start, stop, _ = part.indices(self.shape[1])
        if stop - start == self.shape[1]:
            return self
        new_group_size = math.gcd(self.group, stop - start)
        old_groups = [column // self.group for column in range(start, stop, new_group_size)]
        zeros = None if self.zeros is None else self.zeros[:, old_groups]
        return replace(self, codes=self.codes[:, start:stop], scales=self.scales[:, old_groups], zeros=zeros)

    def weights(self, inputs: int) -> NDArray[np.float32]:
        """Dequantizes a matrix whose tensors are NumPy arrays. Returns [out, in]."""
        float_values = {"fp8": E4M3, "fp4": E2M1}.get(self.kind)
        values = self.codes.astype(np.float32) if float_values is None else float_values[self.codes]
        zeros = default_zero_point(self.kind) if self.zeros is None else self.zeros[..., None]
        scales = self.scales if self.factors is None else E4M3[self.scales] * self.factors[:, None]
        grouped = (values.reshape(*scales.shape, -1) - zeros) * scales[..., None]
        if self.order is None:
            return np.asarray(grouped.reshape(self.shape), np.float32)
        weights = np.zeros((self.shape[0], inputs), np.float32)
        # The columns are added rather than assigned, because padding repeats an input.
        np.add.at(weights.T, self.order, grouped.reshape(self.shape).T)
        return weights


def default_zero_point(kind: Kind) -> int:
    """The code that means 0 in a matrix without zero points."""
    return INT4_MIDDLE if kind == "int4" else 0


def joinable(matrices: Sequence[Quantized]) -> bool:
    descriptions = {matrix.describe() for matrix in matrices}
    orders = {None if matrix.order is None else matrix.order.tobytes() for matrix in matrices}
    return len(descriptions) == 1 and len(orders) == 1


def join(matrices: Sequence[Quantized], concat: Callable[[list[Tensor]], Tensor]) -> Quantized:
    """Returns one matrix with the rows of all, in contiguous tensors."""
    assert joinable(matrices)
    parts = [_row_tensors(matrix) for matrix in matrices]
    joined: dict[str, Any] = {name: concat([part[name] for part in parts]) for name in parts[0]}
    return replace(matrices[0], **joined)


def _row_tensors(matrix: Quantized) -> dict[str, Tensor]:
    tensors = {"codes": matrix.codes, "scales": matrix.scales, "zeros": matrix.zeros, "factors": matrix.factors}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
