"""Rounding that schemes share. It keeps to what Paddle's and PyTorch's tensors both do, so it runs on the device."""

import math

import numpy as np

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import LARGEST, Activations, Codes

GROUP = 128


def usual_group(inputs: int) -> int:
    """128, or the largest part of it that divides the width, such as 64 of 576."""
    return math.gcd(inputs, GROUP)


def in_groups(matrix: Tensor, group: int) -> Tensor:
    """[row, column] -> [row, group, column of the group]"""
    return matrix.reshape([matrix.shape[0], -1, group])


def over(values: Tensor, number: float, tensors: Codes) -> Tensor:
    """On a GPU, PyTorch would multiply by a plain number's inverse, and ties would then get other codes."""
    return values / tensors.place(np.array([number], np.float32))


def divisor(scales: Tensor, tensors: Codes) -> Tensor:
    """Any scale suits a group of zeros, but 0 cannot be divided by."""
    return (scales + tensors.cast(scales == 0, "float32")).unsqueeze(-1)


def round_symmetric(matrix: Tensor, kind: Activations, group: int, tensors: Codes) -> tuple[Tensor, Tensor]:
    """FP32 -> codes and scales, such that the largest value of each group takes the largest code."""
    groups = in_groups(matrix, group)
    largest = LARGEST[kind]
    scales = over(groups.abs().amax(-1), largest, tensors)
    scaled = (groups / divisor(scales, tensors)).clip(-largest, largest).reshape(matrix.shape)
    return tensors.cast(scaled.round() if kind == "int8" else scaled, kind), scales
