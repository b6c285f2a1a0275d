"""Rounding steps that the schemes share.

They use only methods that Paddle's and PyTorch's tensors both have, so they run on either backend's device.
"""

from itertools import pairwise

import numpy as np

from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import E2M1, LARGEST, Activations, Codes

# The other eight E2M1 values are the negatives of these.
E2M1_MAGNITUDES: list[float] = E2M1[:8].tolist()


def in_groups(matrix: Tensor, group_size: int) -> Tensor:
    """Reshapes [row, column] to [row, group, column in the group]."""
    return matrix.reshape([matrix.shape[0], -1, group_size])


def divide_exactly(values: Tensor, divisor: float, tensors: Codes) -> Tensor:
    """Divides by a tensor. On a GPU, PyTorch multiplies by a plain number's inverse, which rounds ties differently."""
    return values / tensors.place(np.array([divisor], np.float32))


def safe_divisor(scales: Tensor, tensors: Codes) -> Tensor:
    """Returns the scales as [row, group, 1], with 1 in place of 0. Any scale is right for a group of zeros."""
    return (scales + tensors.cast(scales == 0, "float32")).unsqueeze(-1)


def round_symmetric(matrix: Tensor, kind: Activations, group_size: int, tensors: Codes) -> tuple[Tensor, Tensor]:
    """Quantizes FP32 to codes and scales, so that the largest magnitude in each group gets the largest code."""
    groups = in_groups(matrix, group_size)
    max_code = LARGEST[kind]
    scales = divide_exactly(groups.abs().amax(-1), max_code, tensors)
    scaled = (groups / safe_divisor(scales, tensors)).clip(-max_code, max_code).reshape(matrix.shape)
    if kind == "int8":
        scaled = scaled.round()
    return tensors.cast(scaled, kind), scales


def round_to_e2m1(values: Tensor, tensors: Codes) -> Tensor:
    """Returns the code of the nearest E2M1 to each value, as FP32."""
    magnitudes = values.abs()
    # A code is its sign bit plus the number of midpoints between E2M1 values that its magnitude exceeds.
    codes = tensors.cast(values < 0, "float32") * len(E2M1_MAGNITUDES)
    for below, above in pairwise(E2M1_MAGNITUDES):
        codes += tensors.cast(magnitudes > (below + above) / 2, "float32")
    return codes
