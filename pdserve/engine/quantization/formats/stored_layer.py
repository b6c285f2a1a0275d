"""A linear layer as a quantized checkpoint stores it, and the steps that formats share in reading one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.common.errors import UserError
from pdserve.engine.models.checkpoint import Checkpoint
from pdserve.engine.quantization.matrix import FP4_GROUP, Quantized, default_zero_point

Array = NDArray[Any]

# Uneven groups are padded to a multiple of this. Smaller groups would spend more on scales than they save in padding.
_PADDED_GROUP_SIZE = 32


@dataclass(frozen=True)
class StoredLayer:
    """Reads a layer's tensors whole, as NumPy arrays. A tensor's `suffix` is what follows the layer's name."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    columns: slice  # the inputs that this rank multiplies

    def __contains__(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.checkpoint

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.shape(f"{self.name}.{suffix}")

    def skip(self, *suffixes: str) -> None:
        self.checkpoint.skip(f"{self.name}.{suffix}" for suffix in suffixes)

    def array(self, suffix: str, dtype: str, shape: tuple[int, ...]) -> Array:
        """Reads a tensor without converting it. `dtype` is safetensors' name for its type. E4M3 is read as its bits."""
        return self.checkpoint.array(f"{self.name}.{suffix}", dtype, shape)

    def scales(self, suffix: str, shape: tuple[int, ...] = ()) -> NDArray[np.float32]:
        """Reads a tensor as FP32. Axes of length 1 are ignored, because only some libraries write them."""
        stored_shape = self.shape(suffix)
        matches = [size for size in stored_shape if size != 1] == [size for size in shape if size != 1]
        scales = self.checkpoint.floats(f"{self.name}.{suffix}", stored_shape if matches else shape)
        if not np.isfinite(scales).all():
            raise UserError(f"the checkpoint's {self.name}.{suffix} has values that are not finite")
        return scales.reshape(shape)

    def block_scales(self, suffix: str, block_rows: int, block_columns: int) -> NDArray[np.float32]:
        """Reads one scale for each block of the matrix, and returns [out, group]. The last blocks may be short."""
        shape = (ceil_div(self.outputs, block_rows), ceil_div(self.inputs, block_columns))
        block_of_row = np.arange(self.outputs) // block_rows
        return self.scales(suffix, shape)[block_of_row]

    def row_scales(self, suffix: str) -> NDArray[np.float32]:
        """Reads one scale for the whole tensor or one for each row, and returns [out, 1]."""
        is_per_tensor = math.prod(self.shape(suffix)) == 1
        return self.block_scales(suffix, block_rows=self.outputs if is_per_tensor else 1, block_columns=self.inputs)

    def contiguous_groups(self, group_size: int) -> NDArray[np.intp]:
        """Returns each input's group, where a group is `group_size` neighbouring inputs."""
        return np.arange(self.inputs) // group_size

    def listed_groups(self, suffix: str, num_groups: int) -> NDArray[np.intp]:
        """Returns each input's group, where the checkpoint lists them (g_idx)."""
        groups = self.array(suffix, "I32", (self.inputs,)).astype(np.intp)
        if groups.min() < 0 or groups.max() >= num_groups:
            raise UserError(
                f"the checkpoint's {self.name}.{suffix} names groups beyond the {num_groups} that have scales"
            )
        return groups

    def nvfp4(self, suffix: str, factor: float) -> Quantized:
        packed = self.array(suffix, "U8", (self.outputs, self.inputs // 2))
        matrix = Quantized(
            kind="fp4",
            codes=unpack(packed, bits=4, count=self.inputs),
            scales=self.array("weight_scale", "F8_E4M3", (self.outputs, ceil_div(self.inputs, FP4_GROUP))),
            factors=np.full(self.outputs, factor, np.float32),
        )
        return self.shard(matrix, self.contiguous_groups(FP4_GROUP))

    def shard(self, matrix: Quantized, groups: NDArray[np.intp]) -> Quantized:
        """Returns this rank's columns, in groups of equal size. Input i of `matrix` belongs to group `groups[i]`."""
        codes = matrix.codes[:, self.columns]
        groups = groups[self.columns]
        order = None
        group_sizes = np.bincount(groups)
        new_group_size = math.gcd(*group_sizes.tolist())
        # In GPTQ's activation order, a group has inputs that are alike, wherever they are. Sort them by group.
        if (np.diff(groups) < 0).any():
            order = np.argsort(groups, kind="stable").astype(np.int32)
            codes = np.take(codes, order, axis=1)
            groups = groups[order]
            # A rank then has an uneven share of each group, which is padded with columns of zero weight.
            is_one_of_several_ranks = len(order) < self.inputs
            if new_group_size < _PADDED_GROUP_SIZE and is_one_of_several_ranks:
                new_group_size = _PADDED_GROUP_SIZE
                positions = np.repeat(np.cumsum(group_sizes), -group_sizes % _PADDED_GROUP_SIZE)
                padded_groups = groups[positions - 1]
                zero_codes = default_zero_point(matrix.kind) if matrix.zeros is None else matrix.zeros[:, padded_groups]
                codes = np.insert(codes, positions, zero_codes, axis=1)
                order = np.insert(order, positions, 0)
                groups = np.insert(groups, positions, padded_groups)
        old_groups = groups[::new_group_size]
        zeros = None if matrix.zeros is None else matrix.zeros[:, old_groups]
        return replace(matrix, codes=codes, scales=matrix.scales[:, old_groups], zeros=zeros, order=order)


def num_words(count: int, bits: int) -> int:
    """The number of 32-bit words that hold `count` codes of so many bits."""
    return ceil_div(count * bits, 32)


def unpack(words: Array, bits: int, count: int) -> NDArray[np.uint8]:
    """Returns the first `count` codes of 4 or 8 bits along the last axis, starting at each word's lowest bits."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = codes.astype("<u2")
        codes = ((pairs | (pairs << 4)) & 0x0F0F).view(np.uint8)
    return codes[..., :count]


def from_unsigned(bits: int, codes: Array, scales: Array, zeros: Array | None) -> Quantized:
    """Makes a matrix from unsigned codes and zero points. Without zero points, the middle code means 0."""
    if bits == 4:
        return Quantized("int4", codes, scales, zeros)
    signed_zeros = None if zeros is None else _to_int8(zeros)
    return Quantized("int8", _to_int8(codes), scales, signed_zeros)


def _to_int8(unsigned: Array) -> Array:
    """Subtracts 128 from each uint8."""
    return (unsigned ^ 0x80).view(np.int8)
