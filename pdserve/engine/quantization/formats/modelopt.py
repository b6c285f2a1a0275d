"""NVIDIA ModelOpt's checkpoints, in NVFP4 or FP8. With NVFP4, inputs stay in 16 bits, so their scales are not used."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats.fp8 import read_fp8
from pdserve.engine.quantization.formats.stored_layer import StoredLayer
from pdserve.engine.quantization.matrix import FP4_GROUP, Quantized

_SCHEME_BY_ALGORITHM = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8"}


@dataclass(frozen=True)
class ModelOpt:
    methods: ClassVar[tuple[str, ...]] = ("modelopt", "modelopt_fp4", "modelopt_fp8")
    marker_tensors: ClassVar[tuple[str, ...]] = ("weight_scale",)

    scheme: str

    @classmethod
    def parse(cls, options: Options) -> "ModelOpt":
        # hf_quant_config.json nests the options under this key.
        if options.optional("quantization", dict[str, Any]):
            options = options.within("quantization")
        scheme = _SCHEME_BY_ALGORITHM.get(options.read("quant_algo", str).upper())
        if scheme is None:
            options.refuse("quant_algo")
        options.require({"pre_quant_scale": (False,)})
        if scheme == "nvfp4":
            options.require({"group_size": (FP4_GROUP,)})
        return cls(scheme)

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.scheme,)

    def read(self, layer: StoredLayer) -> Quantized:
        layer.skip("input_scale")
        if self.scheme == "fp8":
            return read_fp8(layer, "weight_scale")
        return layer.nvfp4("weight", factor=layer.scales("weight_scale_2").item())
