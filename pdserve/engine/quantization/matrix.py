"""One description of a quantized matrix, whatever made it. A backend packs it into the form that its kernels take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.models.decoder import Tensor

Kind = Literal["int8", "int4", "fp8", "fp4"]
Activations = Literal["int8", "fp8"]

LARGEST: dict[Activations, float] = {"int8": 127.0, "fp8": 448.0}
INT4_MIDDLE = 8
FP4_GROUP = 16


def _small_floats(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each pattern of bits, in a type with a sign and no infinity."""
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1 = _small_floats(2, 1)
E4M3 = _small_floats(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan


class Codes(Protocol):
    """What a backend adds to the methods that Paddle's and PyTorch's tensors share, so that they can be quantized."""

    def place(self, array: NDArray[Any]) -> Tensor:
        """A contiguous copy on the backend's device, of the same type."""

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """To a type as both libraries name it, or to "fp8": the bits of the nearest E4M3, as uint8."""

    def concat(self, tensors: list[Tensor]) -> Tensor:
        """Along the first axis."""


@dataclass(frozen=True, slots=True)
class Quantized:
    """An [out, in] matrix with the weights (code - zero) * scale * factor. A code takes a byte until it is packed.

    | kind | codes            | zeros                       | scales           | factors |
    | int8 | int8             | int8, or None for 0         | FP32             |         |
    | int4 | uint8, below 16  | uint8, or None for 8        | FP32             |         |
    | fp8  | uint8, E4M3 bits |                             | FP32             |         |
    | fp4  | uint8, E2M1 bits |                             | uint8, E4M3 bits | FP32    |

    Every row has scales of its own, even where a checkpoint has one for a block or a tensor, so rows move freely.
    """

    kind: Kind
    codes: Tensor  # [out, column]
    scales: Tensor  # [out, group], for equal runs of columns
    zeros: Tensor | None = None  # [out, group]
    factors: Tensor | None = None  # [out]
    # If set, the input is rounded to this type too, with the scale max|x| / LARGEST for each token and group.
    activations: Activations | None = None
    # If set, column c multiplies the input order[c]. Columns of zero weight may pad a group, and repeat an input.
    order: NDArray[np.int32] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def group(self) -> int:
        """The columns that share a scale."""
        return int(self.codes.shape[1] // self.scales.shape[1])

    @property
    def form(self) -> str:
        """Matrices of one form can be joined, given the same order."""
        groups = f" in groups of {self.group}" * (self.scales.shape[1] > 1)
        zeros = " with zero points" * (self.zeros is not None)
        activations = self.activations
        return f"{self.kind}{groups}{zeros}" + f" for {activations} inputs" * bool(activations)

    def __getitem__(self, rows: slice | list[int]) -> "Quantized":
        return self.apply(lambda tensor: tensor[rows])

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Changes each tensor that has the matrix's rows."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self._by_rows().items()}
        return replace(self, **changed)

    def columns(self, part: slice) -> "Quantized":
        """One of several equal runs of columns. If it cuts through groups, all are divided and repeat their scale."""
        assert self.order is None
        start, stop, _ = part.indices(self.shape[1])
        if stop - start == self.shape[1]:
            return self
        kept = [column // self.group for column in range(start, stop, math.gcd(self.group, stop - start))]
        zeros = None if self.zeros is None else self.zeros[:, kept]
        return replace(self, codes=self.codes[:, start:stop], scales=self.scales[:, kept], zeros=zeros)

    def weights(self, inputs: int) -> NDArray[np.float32]:
        """What a description in NumPy arrays stands for: [out, in]."""
        values = {"fp8": E4M3, "fp4": E2M1}[self.kind][self.codes] if "fp" in self.kind else self.codes
        zeros = INT4_MIDDLE * (self.kind == "int4") if self.zeros is None else self.zeros[..., None]
        scales = self.scales if self.factors is None else E4M3[self.scales] * self.factors[:, None]
        groups = (values.astype(np.float32).reshape(*scales.shape, -1) - zeros) * scales[..., None]
        weights = np.zeros((self.shape[0], inputs), np.float32)
        np.add.at(weights.T, np.arange(inputs) if self.order is None else self.order, groups.reshape(self.shape).T)
        return weights

    def _by_rows(self) -> dict[str, Tensor]:
        tensors = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros, "factors": self.factors}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def joinable(matrices: Sequence[Quantized]) -> bool:
    orders = {None if matrix.order is None else matrix.order.tobytes() for matrix in matrices}
    return len({matrix.form for matrix in matrices}) == len(orders) == 1


def join(matrices: Sequence[Quantized], concat: Callable[[list[Tensor]], Tensor]) -> Quantized:
    """One matrix with the rows of all, in contiguous tensors."""
    assert joinable(matrices)
    parts = [matrix._by_rows() for matrix in matrices]
    joined: dict[str, Any] = {name: concat([part[name] for part in parts]) for name in parts[0]}
    return replace(matrices[0], **joined)
