"""NVIDIA ModelOpt's checkpoints, in NVFP4 or FP8. NVFP4's inputs stay in 16 bits, so their scales go unused."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats.fp8 import read_fp8
from pdserve.engine.quantization.matrix import FP4_GROUP, Quantized
from pdserve.engine.quantization.stored import Stored

_SCHEMES = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8"}


@dataclass(frozen=True)
class ModelOpt:
    methods: ClassVar[tuple[str, ...]] = ("modelopt", "modelopt_fp4", "modelopt_fp8")
    marks: ClassVar[tuple[str, ...]] = ("weight_scale",)

    scheme: str

    @classmethod
    def parse(cls, options: Options) -> "ModelOpt":
        if options.optional("quantization", dict[str, Any]):  # as hf_quant_config.json has it
            options = options.within("quantization")
        if not (scheme := _SCHEMES.get(options.read("quant_algo", str).upper())):
            options.refuse("quant_algo")
        options.require({"pre_quant_scale": (False,)} | ({"group_size": (FP4_GROUP,)} if scheme == "nvfp4" else {}))
        return cls(scheme)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.scheme,)

    def read(self, layer: Stored) -> Quantized:
        layer.skip("input_scale")
        if self.scheme == "fp8":
            return read_fp8(layer, "weight_scale")
        return layer.nvfp4("weight", layer.scales("weight_scale_2").item())
