"""E4M3 checkpoints, with scales for blocks (DeepSeek's, Qwen's and transformers' form), rows or whole tensors."""

from dataclasses import dataclass
from typing import ClassVar

from pdserve.engine.models.options import Count, Options
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.quantization.stored import Stored


@dataclass(frozen=True)
class Fp8:
    methods: ClassVar[tuple[str, ...]] = ("fp8", "fbgemm_fp8")
    marks: ClassVar[tuple[str, ...]] = ("weight_scale", "weight_scale_inv")

    block: tuple[int, int] | None

    @classmethod
    def parse(cls, options: Options) -> "Fp8":
        options.require({"fmt": ("e4m3",), "activation_scheme": ("dynamic", "static"), "scale_fmt": ("float", "ue8m0")})
        return cls(options.optional("weight_block_size", tuple[Count, Count]))

    @property
    def scheme(self) -> str:
        return "block_wise_fp8" if self.block else "fp8"

    @property
    def names(self) -> tuple[str, ...]:
        return (self.scheme,) if self.block else ("tensor_wise_fp8",)

    def read(self, layer: Stored) -> Quantized:
        kind = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"  # Both multiply the codes.
        layer.skip("input_scale", "activation_scale", "input_scale_ub")
        return read_fp8(layer, kind, self.block)


def read_fp8(layer: Stored, kind: str, block: tuple[int, int] | None = None) -> Quantized:
    codes = layer.codes("weight", "F8_E4M3", layer.outputs, layer.inputs)
    scales = layer.block_scales(kind, *block) if block else layer.row_scales(kind)
    return layer.cut(
        Quantized("fp8", codes, scales, activations="fp8"), layer.runs(block[1] if block else layer.inputs)
    )
