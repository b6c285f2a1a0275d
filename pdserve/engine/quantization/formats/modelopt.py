"""NVIDIA ModelOpt's checkpoints, in NVFP4, FP8 or both. With NVFP4, inputs stay in 16 bits, and need no scales."""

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
    mixed: bool = False  # Whether some layers are in FP8, and the others in NVFP4.

    @classmethod
    def parse(cls, options: Options) -> "ModelOpt":
        # hf_quant_config.json nests the options under this key.
        if options.optional("quantization", dict[str, Any]):
            options = options.within("quantization")
        if options.read("quant_algo", str).upper() != "MIXED_PRECISION":
            return cls(_parse_scheme(options))
        layers = options.within("quantized_layers")
        schemes = {_parse_scheme(layers.within(name)) for name in options.read("quantized_layers", dict[str, Any])}
        return cls("nvfp4" if "nvfp4" in schemes else "fp8", mixed=len(schemes) > 1)

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.scheme,)

    def read(self, layer: StoredLayer) -> Quantized:
        layer.skip("input_scale")
        if self.scheme == "fp8" or (self.mixed and "weight_scale_2" not in layer):
            return read_fp8(layer, "weight_scale")
        return layer.nvfp4("weight", factor=layer.scales("weight_scale_2").item())


def _parse_scheme(options: Options) -> str:
    scheme = _SCHEME_BY_ALGORITHM.get(options.read("quant_algo", str).upper())
    if scheme is None:
        options.refuse("quant_algo")
    options.require({"pre_quant_scale": (False,)})
    if scheme == "nvfp4":
        options.require({"group_size": (FP4_GROUP,)})
    return scheme
