"""W8A8 in E4M3, with a scale for each row of the weights and for each token."""

from pdengine.model.decoder import Tensor
from pdengine.quant.matrix import Codes, Quantized
from pdengine.quant.rounding import round_symmetric


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    return Quantized("fp8", *round_symmetric(weight, "fp8", weight.shape[1], tensors), activations="fp8")
