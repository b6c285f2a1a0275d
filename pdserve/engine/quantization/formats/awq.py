"""AutoAWQ's GEMM layout: [in, out] INT4 codes, eight outputs to a word."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats.gptq import read_group_size
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.quantization.stored import Stored

_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs is in it


@dataclass(frozen=True)
class Awq:
    methods: ClassVar[tuple[str, ...]] = ("awq",)
    marks: ClassVar[tuple[str, ...]] = ("qweight",)
    scheme = "wint4"
    names = ("awq_marlin", "moe_wna16", "wint4")

    group: int | None

    @classmethod
    def parse(cls, options: Options) -> "Awq":
        layouts = ("gemm", "GEMM")
        options.require({"bits": (4,), "w_bit": (4,), "zero_point": (True,), "version": layouts, "format": layouts})
        if options.optional("backend", str) == "llm-awq":
            options.refuse("backend")
        return cls(read_group_size(options, options.index("q_group_size", 128, least=-1)))

    def read(self, layer: Stored) -> Quantized:
        group = self.group or layer.inputs
        count = ceil_div(layer.inputs, group)
        codes = _by_outputs(layer, "qweight", layer.inputs)
        zeros = _by_outputs(layer, "qzeros", count)
        scales = layer.scales("scales", count, layer.outputs).T
        return layer.cut(Quantized("int4", codes, scales, zeros), layer.runs(group))


def _by_outputs(layer: Stored, kind: str, columns: int) -> NDArray[np.uint8]:
    # Transposing whole words moves an eighth as many things.
    words = np.ascontiguousarray(layer.codes(kind, "I32", columns, ceil_div(layer.outputs, 8)).T)
    fields = np.empty((len(words), 8, columns), np.uint8)
    for output, field in enumerate(_FIELDS):
        fields[:, output] = words >> 4 * field & 15
    return fields.reshape(-1, columns)[: layer.outputs]
