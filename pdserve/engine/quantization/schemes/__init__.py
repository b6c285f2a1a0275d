"""The schemes of --quantization. Each rounds a row by that row alone, so ranks can quantize their own."""

from collections.abc import Callable

from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Codes, Quantized
from pdserve.engine.quantization.schemes import block_wise_fp8, fp8, nvfp4, w8a8, wint4, wint8

Scheme = Callable[[Tensor, Codes], Quantized]  # of an FP32 [out, in] matrix

SCHEMES: dict[str, Scheme] = {
    "wint8": wint8.quantize,
    "wint4": wint4.quantize,
    "fp8": fp8.quantize,
    "block_wise_fp8": block_wise_fp8.quantize,
    "w8a8": w8a8.quantize,
    "nvfp4": nvfp4.quantize,
}
# FastDeploy's and vLLM's other names for the same arithmetic.
ALIASES = {"wfp8afp8": "fp8", "ptpc_fp8": "fp8"}
