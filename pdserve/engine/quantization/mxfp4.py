"""MXFP4, in which GPT-OSS stores its experts: E2M1 weights, with a power of two as the scale of each 32 inputs."""

from dataclasses import dataclass

from pdserve.common.errors import UserError
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import Codes
from pdserve.engine.quantization.rounding import in_groups, round_to_e2m1

MXFP4 = "mxfp4"
GROUP_SIZE = 32
EXPONENT_BIAS = 127
_LARGEST_E2M1_EXPONENT = 2


@dataclass(frozen=True, slots=True)
class Mxfp4:
    """An [out, in] matrix. Unlike those of a `Quantized`, its codes stay packed from the file to the backend."""

    codes: Tensor  # uint8 [out, in / 2]. An even input has a byte's low bits, and the next input its high bits.
    exponents: Tensor  # uint8 [out, in / 32]. A group's scale is 2 ** (exponent - 127).

    def columns(self, part: slice) -> "Mxfp4":
        """Returns a view of whole groups."""
        return Mxfp4(
            codes=self.codes[:, part.start // 2 : part.stop // 2],
            exponents=self.exponents[:, part.start // GROUP_SIZE : part.stop // GROUP_SIZE],
        )


def require_whole_groups(num_inputs: int) -> None:
    if num_inputs % GROUP_SIZE:
        raise UserError(f"MXFP4 needs widths that are multiples of {GROUP_SIZE}, and config.json gives {num_inputs}")


def quantize(weight: Tensor, tensors: Codes) -> Mxfp4:
    """Rounds an FP32 matrix. A group's scale brings its largest magnitude into E2M1's highest power of two."""
    groups = in_groups(weight, GROUP_SIZE)
    largest = groups.abs().amax(-1).clip(min=2.0**-100)
    powers = largest.log2().floor() - _LARGEST_E2M1_EXPONENT
    codes = round_to_e2m1(groups / (2.0**powers).unsqueeze(-1), tensors).reshape([weight.shape[0], -1, 2])
    return Mxfp4(
        codes=tensors.cast(codes[:, :, 0] + codes[:, :, 1] * 16, "uint8"),
        exponents=tensors.cast(powers + EXPONENT_BIAS, "uint8"),
    )
