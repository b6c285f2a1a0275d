"""W8A16: INT8 weights with a scale for each row."""

from pdengine.model.decoder import Tensor
from pdengine.quant.matrix import Codes, Quantized
from pdengine.quant.rounding import round_symmetric


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    return Quantized("int8", *round_symmetric(weight, "int8", weight.shape[1], tensors))
