"""AutoAWQ's GEMM layout: INT4 codes as [in, out], with eight outputs in each 32-bit word."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats.gptq import read_group_size
from pdserve.engine.quantization.formats.stored_layer import StoredLayer, num_words
from pdserve.engine.quantization.matrix import Quantized

# For each of a word's eight outputs, the nibble that holds it.
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True)
class Awq:
    methods: ClassVar[tuple[str, ...]] = ("awq",)
    marker_tensors: ClassVar[tuple[str, ...]] = ("qweight",)
    scheme = "wint4"
    aliases = ("awq_marlin", "moe_wna16", "wint4")

    group: int | None  # the group size, or None for whole rows

    @classmethod
    def parse(cls, options: Options) -> "Awq":
        layouts = ("gemm", "GEMM")
        options.require({"bits": (4,), "w_bit": (4,), "zero_point": (True,), "version": layouts, "format": layouts})
        if options.optional("backend", str) == "llm-awq":
            options.refuse("backend")
        default_group_size = options.index("q_group_size", 128, minimum=-1)
        return cls(group=read_group_size(options, default_group_size))

    def read(self, layer: StoredLayer) -> Quantized:
        group_size = self.group or layer.inputs
        num_groups = ceil_div(layer.inputs, group_size)
        codes = _unpack_transposed(layer, "qweight", layer.inputs)
        zeros = _unpack_transposed(layer, "qzeros", num_groups)
        scales = layer.scales("scales", (num_groups, layer.outputs)).T
        return layer.shard(Quantized("int4", codes, scales, zeros), layer.contiguous_groups(group_size))


def _unpack_transposed(layer: StoredLayer, suffix: str, num_columns: int) -> NDArray[np.uint8]:
    """Reads a tensor that is stored as [column, word], and returns [out, column]."""
    stored = layer.array(suffix, "I32", (num_columns, num_words(layer.outputs, bits=4)))
    # Transposing before unpacking moves an eighth as many elements.
    words = np.ascontiguousarray(stored.T)
    codes = np.empty((len(words), 8, num_columns), np.uint8)
    for output, nibble in enumerate(_NIBBLE_OF_OUTPUT):
        codes[:, output] = (words >> (4 * nibble)) & 0xF
    return codes.reshape(-1, num_columns)[: layer.outputs]
