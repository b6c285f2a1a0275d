"""W8A8 in INT8, with a scale for each row of the weights and for each token."""

from pdengine.model.decoder import Tensor
from pdengine.quant.matrix import Codes, Quantized
from pdengine.quant.rounding import round_symmetric


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    return Quantized("int8", *round_symmetric(weight, "int8", weight.shape[1], tensors), activations="int8")
