"""Rounding steps that the schemes share.

They use only methods that Paddle's and PyTorch's tensors both have, so they run on either backend's device.
"""

import numpy as np

from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import LARGEST, Activations, Codes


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
