"""E4M3 checkpoints, with a scale for each block (as DeepSeek, Qwen and transformers write), row or tensor."""

from dataclasses import dataclass
from typing import ClassVar

from pdserve.engine.models.options import Count, Options
from pdserve.engine.quantization.formats.stored_layer import StoredLayer
from pdserve.engine.quantization.matrix import Quantized


@dataclass(frozen=True)
class Fp8:
    methods: ClassVar[tuple[str, ...]] = ("fp8", "fbgemm_fp8")
    marker_tensors: ClassVar[tuple[str, ...]] = ("weight_scale", "weight_scale_inv")

    block: tuple[int, int] | None  # the rows and columns that share a scale

    @classmethod
    def parse(cls, options: Options) -> "Fp8":
        options.require({"fmt": ("e4m3",), "activation_scheme": ("dynamic", "static"), "scale_fmt": ("float", "ue8m0")})
        return cls(block=options.optional("weight_block_size", tuple[Count, Count]))

    @property
    def scheme(self) -> str:
        return "block_wise_fp8" if self.block else "fp8"

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.scheme,) if self.block else ("tensor_wise_fp8",)

    def read(self, layer: StoredLayer) -> Quantized:
        # Despite its name, weight_scale_inv multiplies the codes just as weight_scale does.
        scale_suffix = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"
        layer.skip("input_scale", "activation_scale", "input_scale_ub")
        return read_fp8(layer, scale_suffix, self.block)


def read_fp8(layer: StoredLayer, scale_suffix: str, block: tuple[int, int] | None = None) -> Quantized:
    codes = layer.array("weight", "F8_E4M3", (layer.outputs, layer.inputs))
    if block:
        block_rows, group_size = block
        scales = layer.block_scales(scale_suffix, block_rows=block_rows, block_columns=group_size)
    else:
        group_size = layer.inputs
        scales = layer.row_scales(scale_suffix)
    return layer.shard(Quantized("fp8", codes, scales, activations="fp8"), layer.contiguous_groups(group_size))
