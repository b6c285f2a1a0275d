"""W4A16 in NVFP4: E2M1 weights with an E4M3 scale for each 16 inputs, and an FP32 factor for each row."""

import math
from itertools import pairwise

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import E2M1, E4M3, FP4_GROUP, Codes, Quantized
from pdserve.engine.quantization.rounding import divisor, in_groups, over, round_symmetric

_SIZES: list[float] = E2M1[:8].tolist()  # The other eight are their negatives.


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    groups = in_groups(weight, math.gcd(weight.shape[1], FP4_GROUP))
    sizes = groups.abs()
    scales, factors = round_symmetric(over(sizes.amax(-1), _SIZES[-1], tensors), "fp8", groups.shape[1], tensors)
    sizes = sizes / divisor(tensors.place(E4M3)[tensors.cast(scales, "int64")] * factors, tensors)
    codes = tensors.cast(groups < 0, "float32") * len(_SIZES)
    for below, above in pairwise(_SIZES):
        codes += tensors.cast(sizes > (below + above) / 2, "float32")
    return Quantized("fp4", tensors.cast(codes.reshape(weight.shape), "uint8"), scales, factors=factors.squeeze(-1))
