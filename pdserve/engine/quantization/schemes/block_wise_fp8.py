"""W8A8 in E4M3, with a scale for each 128 inputs of a row or a token.

FastDeploy has 128 rows share their scales. Here each row keeps its own in any case, so sharing would save nothing.
"""

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Codes, Quantized
from pdserve.engine.quantization.rounding import round_symmetric, usual_group


def quantize(weight: Tensor, tensors: Codes) -> Quantized:
    return Quantized("fp8", *round_symmetric(weight, "fp8", usual_group(weight.shape[1]), tensors), activations="fp8")
