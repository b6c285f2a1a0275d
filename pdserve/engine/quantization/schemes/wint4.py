"""W4A16: INT4 weights with a scale and a zero point for each 128 inputs."""

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Codes, Quantized
from pdserve.engine.quantization.rounding import divisor, in_groups, over, usual_group

_TOP = 15.0


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    groups = in_groups(weight, usual_group(weight.shape[1]))
    low = groups.amin(-1).clip(max=0.0)
    high = groups.amax(-1).clip(min=0.0)
    scales = over(high - low, _TOP, tensors)
    steps = divisor(scales, tensors)
    zeros = (-low.unsqueeze(-1) / steps).round().clip(0.0, _TOP)
    codes = ((groups / steps).round() + zeros).clip(0.0, _TOP).reshape(weight.shape)
    return Quantized("int4", tensors.cast(codes, "uint8"), scales, tensors.cast(zeros.squeeze(-1), "uint8"))
