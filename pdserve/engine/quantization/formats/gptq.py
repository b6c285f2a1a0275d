"""AutoGPTQ's and GPTQModel's layout: codes as [in, out], packed along the inputs, and a list of each input's group."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pdserve.common.errors import UserError
from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats.stored_layer import StoredLayer, from_unsigned, num_words, unpack
from pdserve.engine.quantization.matrix import Quantized

_LAYOUTS = ("gptq", "gptq_v2")
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "bits": (4, 8),
    "checkpoint_format": _LAYOUTS,
    "format": _LAYOUTS,
    "is_marlin_format": (False,),
    "pack_dtype": ("int32",),
    "adapter": (),
    "rotation": (),
}


@dataclass(frozen=True)
class Gptq:
    methods: ClassVar[tuple[str, ...]] = ("gptq",)
    marker_tensors: ClassVar[tuple[str, ...]] = ("qweight",)

    bits: int
    group: int | None  # the group size, or None for whole rows
    zero_offset: int  # Version 1 of the layout stores each zero point minus one.
    symmetric: bool

    @classmethod
    def parse(cls, options: Options) -> "Gptq":
        options.require(_SUPPORTED_VALUES)
        layout = options.read("checkpoint_format", str, options.read("format", str, "gptq"))
        # `dynamic` overrides the settings of some layers. We check the overrides here, and read them off the tensors.
        rules = options.read("dynamic", dict[str, Any], {})
        overrides = [options.within("dynamic").within(name) for name, rule in rules.items() if isinstance(rule, dict)]
        for override in overrides:
            override.require(_SUPPORTED_VALUES)
        symmetric = options.read("sym", bool, False) and all(override.read("sym", bool, True) for override in overrides)
        return cls(
            bits=options.count("bits"),
            group=read_group_size(options, default=128),
            zero_offset=1 if layout == "gptq" else 0,
            symmetric=symmetric,
        )

    @property
    def scheme(self) -> str:
        return f"wint{self.bits}"

    @property
    def aliases(self) -> tuple[str, ...]:
        return "gptq_marlin", "moe_wna16", self.scheme

    def read(self, layer: StoredLayer) -> Quantized:
        # The tensors' lengths give this layer's bits and groups. An impossible shape is refused when it is read.
        stored_words = _length(layer, "qweight")
        num_groups = _length(layer, "scales")
        bits = next((bits for bits in (4, 8) if stored_words == num_words(layer.inputs, bits)), self.bits)

        packed_codes = layer.array("qweight", "I32", (num_words(layer.inputs, bits), layer.outputs))
        codes = unpack(packed_codes.T, bits, layer.inputs)
        if "g_idx" in layer:
            groups = layer.listed_groups("g_idx", num_groups)
        else:
            groups = layer.contiguous_groups(self.group or layer.inputs)
            num_groups = int(groups[-1]) + 1

        packed_zeros = layer.array("qzeros", "I32", (num_groups, num_words(layer.outputs, bits)))
        zeros = unpack(packed_zeros, bits, layer.outputs).T
        zeros = (zeros + np.uint8(self.zero_offset)) & np.uint8((1 << bits) - 1)
        middle_code = 1 << (bits - 1)
        if self.symmetric and (zeros != middle_code).any():
            raise UserError(
                f"the checkpoint's {layer.name}.qzeros are not those of symmetric GPTQ in version "
                f"{2 - self.zero_offset}; config.json's sym or checkpoint_format does not describe it"
            )
        scales = layer.scales("scales", (num_groups, layer.outputs)).T
        return layer.shard(from_unsigned(bits, codes, scales, None if self.symmetric else zeros), groups)


def read_group_size(options: Options, default: int) -> int | None:
    """Returns None for whole rows, which a config spells as -1."""
    size = options.index("group_size", default, minimum=-1)
    if size == 0:
        options.refuse("group_size")
    return size if size > 0 else None


def _length(layer: StoredLayer, suffix: str) -> int:
    """The length of a tensor's first axis, or 1 for a scalar."""
    shape = layer.shape(suffix)
    return shape[0] if shape else 1
