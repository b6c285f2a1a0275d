"""W8A8 in E4M3, with a scale for each row of the weights and for each token."""

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Codes, Quantized
from pdserve.engine.quantization.rounding import round_symmetric


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    return Quantized("fp8", *round_symmetric(weight, "fp8", weight.shape[1], tensors), activations="fp8")
