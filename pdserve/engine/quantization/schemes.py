"""The schemes of --quantization, which quantize float weights as they load.

A scheme must quantize each row from that row alone, so that a rank can quantize just its own rows.
"""

import math
from collections.abc import Callable

from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import E4M3, FP4_GROUP, Codes, Quantized
from pdserve.engine.quantization.rounding import (
    E2M1_MAGNITUDES,
    divide_exactly,
    in_groups,
    round_symmetric,
    round_to_e2m1,
    safe_divisor,
)

# A scheme takes an FP32 matrix, [out, in].
Scheme = Callable[[Tensor, Codes], Quantized]

_MAX_GROUP_SIZE = 128
_MAX_INT4_CODE = 15.0


def wint8(weight: Tensor, tensors: Codes) -> Quantized:
    """W8A16: INT8 weights with a scale for each row."""
    codes, scales = round_symmetric(weight, "int8", weight.shape[1], tensors)
    return Quantized("int8", codes, scales)


def wint4(weight: Tensor, tensors: Codes) -> Quantized:
    """W4A16: INT4 weights with a scale and a zero point for each 128 inputs."""
    groups = in_groups(weight, _group_size(weight))
    minimum = groups.amin(-1).clip(max=0.0)
    maximum = groups.amax(-1).clip(min=0.0)
    scales = divide_exactly(maximum - minimum, _MAX_INT4_CODE, tensors)
    divisor = safe_divisor(scales, tensors)
    zeros = (-minimum.unsqueeze(-1) / divisor).round().clip(0.0, _MAX_INT4_CODE)
    codes = ((groups / divisor).round() + zeros).clip(0.0, _MAX_INT4_CODE)
    return Quantized(
        kind="int4",
        codes=tensors.cast(codes.reshape(weight.shape), "uint8"),
        scales=scales,
        zeros=tensors.cast(zeros.squeeze(-1), "uint8"),
    )


def fp8(weight: Tensor, tensors: Codes) -> Quantized:
    """W8A8 in E4M3, with a scale for each row of the weights and for each token."""
    codes, scales = round_symmetric(weight, "fp8", weight.shape[1], tensors)
    return Quantized("fp8", codes, scales, activations="fp8")


def block_wise_fp8(weight: Tensor, tensors: Codes) -> Quantized:
    """W8A8 in E4M3, with a scale for each 128 inputs of a row or a token.

    In FastDeploy, 128 rows share their scales. Here every row stores its own anyway, so sharing would save nothing.
    """
    codes, scales = round_symmetric(weight, "fp8", _group_size(weight), tensors)
    return Quantized("fp8", codes, scales, activations="fp8")


def w8a8(weight: Tensor, tensors: Codes) -> Quantized:
    """W8A8 in INT8, with a scale for each 128 inputs of a row or a token.

    A token has a few outliers that are far larger than its other values. With one scale for the token, the others
    would get hardly any codes. The usual cure moves the outliers' size into the weights, but that needs calibration.
    """
    codes, scales = round_symmetric(weight, "int8", _group_size(weight), tensors)
    return Quantized("int8", codes, scales, activations="int8")


def nvfp4(weight: Tensor, tensors: Codes) -> Quantized:
    """W4A16 in NVFP4: E2M1 weights with an E4M3 scale for each 16 inputs, and an FP32 factor for each row."""
    groups = in_groups(weight, math.gcd(weight.shape[1], FP4_GROUP))
    num_groups = groups.shape[1]
    # The groups' scales are themselves quantized, to E4M3 with one FP32 factor for the row.
    ideal_scales = divide_exactly(groups.abs().amax(-1), E2M1_MAGNITUDES[-1], tensors)
    scale_codes, factors = round_symmetric(ideal_scales, "fp8", num_groups, tensors)
    actual_scales = tensors.place(E4M3)[tensors.cast(scale_codes, "int64")] * factors
    codes = round_to_e2m1(groups / safe_divisor(actual_scales, tensors), tensors)
    return Quantized(
        kind="fp4",
        codes=tensors.cast(codes.reshape(weight.shape), "uint8"),
        scales=scale_codes,
        factors=factors.squeeze(-1),
    )


def _group_size(weight: Tensor) -> int:
    """Returns 128, or else its largest divisor that also divides the row's length, such as 64 for 576."""
    return math.gcd(weight.shape[1], _MAX_GROUP_SIZE)


SCHEMES: dict[str, Scheme] = {
    "wint8": wint8,
    "wint4": wint4,
    "fp8": fp8,
    "block_wise_fp8": block_wise_fp8,
    "w8a8": w8a8,
    "nvfp4": nvfp4,
}
# FastDeploy's and vLLM's other names for the same arithmetic.
ALIASES = {"wfp8afp8": "fp8", "ptpc_fp8": "fp8"}
