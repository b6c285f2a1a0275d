"""W8A16: INT8 weights with a scale for each row."""

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Codes, Quantized
from pdserve.engine.quantization.rounding import round_symmetric


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    return Quantized("int8", *round_symmetric(weight, "int8", weight.shape[1], tensors))
