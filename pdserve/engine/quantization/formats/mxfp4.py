"""GPT-OSS's checkpoints, in which only the experts are quantized. `models/interleaved_experts.py` reads those."""

from dataclasses import dataclass
from typing import ClassVar

from pdserve.common.errors import UserError
from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats.stored_layer import StoredLayer
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.quantization.mxfp4 import MXFP4


@dataclass(frozen=True)
class Mxfp4Format:
    methods: ClassVar[tuple[str, ...]] = (MXFP4,)
    marker_tensors: ClassVar[tuple[str, ...]] = ("blocks", "weight_blocks")

    @classmethod
    def parse(cls, options: Options) -> "Mxfp4Format":
        return cls()

    @property
    def scheme(self) -> str:
        return MXFP4

    @property
    def aliases(self) -> tuple[str, ...]:
        return ()

    def read(self, layer: StoredLayer) -> Quantized:
        raise UserError(f"the checkpoint's {layer.name} is in MXFP4, which is supported only for GPT-OSS's experts")
