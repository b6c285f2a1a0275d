"""AutoGPTQ's and GPTQModel's layout: [in, out] codes, packed along the inputs, with each input's group listed."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pdserve.common.errors import UserError
from pdserve.engine.models.options import Options
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.quantization.stored import Stored, unpack, unsigned

_LAYOUTS = ("gptq", "gptq_v2")
_MUST_BE: dict[str, tuple[Any, ...]] = {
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
    marks: ClassVar[tuple[str, ...]] = ("qweight",)

    bits: int
    group: int | None
    zero_offset: int  # The first version stores each zero point less one.
    symmetric: bool

    @classmethod
    def parse(cls, options: Options) -> "Gptq":
        options.require(_MUST_BE)
        layout = options.read("checkpoint_format", str, options.read("format", str, "gptq"))
        # `dynamic` gives some layers other settings, which their tensors show.
        rules = options.read("dynamic", dict[str, Any], {})
        others = [options.within("dynamic").within(name) for name, rule in rules.items() if isinstance(rule, dict)]
        for other in others:
            other.require(_MUST_BE)
        symmetric = options.read("sym", bool, False) and all(other.read("sym", bool, True) for other in others)
        return cls(options.count("bits"), read_group_size(options, 128), int(layout == "gptq"), symmetric)

    @property
    def scheme(self) -> str:
        return f"wint{self.bits}"

    @property
    def names(self) -> tuple[str, ...]:
        return "gptq_marlin", "moe_wna16", self.scheme

    def read(self, layer: Stored) -> Quantized:
        outputs = layer.outputs
        inputs = layer.inputs
        # Their first lengths give the bits and the groups. A shape that cannot be is refused as it is read.
        words, count = ((*layer.shape(kind), 1)[0] for kind in ("qweight", "scales"))
        bits = next((bits for bits in (4, 8) if words == -(-inputs * bits // 32)), self.bits)
        codes = unpack(layer.codes("qweight", "I32", -(-inputs * bits // 32), outputs).T, bits, inputs)
        if "g_idx" in layer:
            groups = layer.listed_groups("g_idx", count)
        else:
            groups = layer.runs(self.group or inputs)
            count = int(groups[-1]) + 1
        zeros = unpack(layer.codes("qzeros", "I32", count, -(-outputs * bits // 32)), bits, outputs).T
        zeros = (zeros + np.uint8(self.zero_offset)) & np.uint8((1 << bits) - 1)
        if self.symmetric and (zeros != 1 << bits - 1).any():
            raise UserError(
                f"the checkpoint's {layer.name}.qzeros are not those of symmetric GPTQ in version "
                f"{2 - self.zero_offset}; config.json's sym or checkpoint_format does not describe it"
            )
        scales = layer.scales("scales", count, outputs).T
        return layer.cut(unsigned(bits, codes, scales, None if self.symmetric else zeros), groups)


def read_group_size(options: Options, default: int) -> int | None:
    """None for whole rows, which is spelled -1."""
    if (size := options.index("group_size", default, least=-1)) == 0:
        options.refuse("group_size")
    return size if size > 0 else None
