"""A linear layer as a quantized checkpoint stores it, and the steps that formats share in reading one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.common.errors import UserError
from pdserve.engine.models.checkpoint import Checkpoint
from pdserve.engine.quantization.matrix import FP4_GROUP, INT4_MIDDLE, Quantized

Array = NDArray[Any]

_PADDED_GROUP = 32  # Fewer columns would spend more on scales than they save in padding.


@dataclass(frozen=True)
class Stored:
    """Tensors are named by what follows the layer's name, and come whole, as NumPy arrays."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    columns: slice  # the inputs that this rank multiplies

    def __contains__(self, kind: str) -> bool:
        return f"{self.name}.{kind}" in self.checkpoint

    def shape(self, kind: str) -> tuple[int, ...]:
        return self.checkpoint.shape(f"{self.name}.{kind}")

    def codes(self, kind: str, dtype: str, *shape: int) -> Array:
        """`dtype` is as safetensors names it. E4M3 comes as its bits."""
        return self.checkpoint.array(f"{self.name}.{kind}", dtype, shape)

    def scales(self, kind: str, *shape: int) -> NDArray[np.float32]:
        """Writers differ in whether they keep axes of length 1, so those count for nothing."""
        found = self.shape(kind)
        alike = [size for size in found if size != 1] == [size for size in shape if size != 1]
        scales = self.checkpoint.floats(f"{self.name}.{kind}", found if alike else shape)
        if not np.isfinite(scales).all():
            raise UserError(f"the checkpoint's {self.name}.{kind} has values that are not finite")
        return scales.reshape(shape)

    def block_scales(self, kind: str, rows: int, columns: int) -> NDArray[np.float32]:
        """-> [out, group], from one for each block of `rows` by `columns`. The last blocks may be short."""
        return self.scales(kind, ceil_div(self.outputs, rows), ceil_div(self.inputs, columns))[
            np.arange(self.outputs) // rows
        ]

    def row_scales(self, kind: str) -> NDArray[np.float32]:
        """-> [out, 1], from one for the tensor or one for each row."""
        return self.block_scales(kind, self.outputs if math.prod(self.shape(kind)) == 1 else 1, self.inputs)

    def skip(self, *kinds: str) -> None:
        self.checkpoint.skip(f"{self.name}.{kind}" for kind in kinds)

    def runs(self, group: int) -> NDArray[np.intp]:
        """The group of each input, if each `group` neighbours make one."""
        return np.arange(self.inputs) // group

    def listed_groups(self, kind: str, count: int) -> NDArray[np.intp]:
        """The group of each input, where the checkpoint lists them."""
        groups = self.codes(kind, "I32", self.inputs).astype(np.intp)
        if groups.min() < 0 or groups.max() >= count:
            raise UserError(f"the checkpoint's {self.name}.{kind} names groups beyond the {count} that have scales")
        return groups

    def nvfp4(self, kind: str, factor: float) -> Quantized:
        codes = unpack(self.codes(kind, "U8", self.outputs, self.inputs // 2), 4, self.inputs)
        scales = self.codes("weight_scale", "F8_E4M3", self.outputs, ceil_div(self.inputs, FP4_GROUP))
        factors = np.full(self.outputs, factor, np.float32)
        return self.cut(Quantized("fp4", codes, scales, factors=factors), self.runs(FP4_GROUP))

    def cut(self, matrix: Quantized, groups: NDArray[np.intp]) -> Quantized:
        """This rank's columns, in equal runs. Input i of `matrix` has the scale and the zero point `groups[i]`."""
        codes = matrix.codes[:, self.columns]
        groups = groups[self.columns]
        order = None
        counts = np.bincount(groups)
        size = math.gcd(*counts.tolist())
        if (np.diff(groups) < 0).any():  # GPTQ's groups may be of inputs that are alike, wherever those are.
            order = np.argsort(groups, kind="stable").astype(np.int32)
            codes = np.take(codes, order, 1)
            groups = groups[order]
            if size < _PADDED_GROUP and len(order) < self.inputs:  # A rank has an uneven share of each.
                size = _PADDED_GROUP
                ends = np.repeat(np.cumsum(counts), -counts % _PADDED_GROUP)
                usual = INT4_MIDDLE * (matrix.kind == "int4")
                nothing = usual if matrix.zeros is None else matrix.zeros[:, groups[ends - 1]]
                codes = np.insert(codes, ends, nothing, 1)
                order = np.insert(order, ends, 0)
                groups = np.insert(groups, ends, groups[ends - 1])
        zeros = None if matrix.zeros is None else matrix.zeros[:, groups[::size]]
        return replace(matrix, codes=codes, scales=matrix.scales[:, groups[::size]], zeros=zeros, order=order)


def unpack(words: Array, bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` fields of 4 or 8 bits along the last axis, from the lowest bits of each word up."""
    fields = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = fields.astype("<u2")
        fields = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return fields[..., :count]


def unsigned(bits: int, codes: Array, scales: Array, zeros: Array | None) -> Quantized:
    """From codes and zero points that count from 0. Without zero points, the middle code means 0."""
    middle = 1 << bits - 1
    if bits == 4:
        return Quantized("int4", codes, scales, zeros)
    return Quantized(
        "int8", (codes ^ middle).view(np.int8), scales, None if zeros is None else (zeros ^ middle).view(np.int8)
    )
