"""W8A8 in INT8, with a scale for each 128 inputs of a row or a token.

A few of a token's values are far larger than the rest. Under one scale they would leave the others hardly a code, and
the usual cure, which moves their size into the weights, needs calibration.
"""

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Codes, Quantized
from pdserve.engine.quantization.rounding import round_symmetric, usual_group


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    group = usual_group(weight.shape[1])
    return Quantized("int8", *round_symmetric(weight, "int8", group, tensors), activations="int8")
