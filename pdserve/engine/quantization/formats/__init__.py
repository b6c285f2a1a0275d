"""The formats of checkpoints that are quantized already. A new format is one file here and one entry in `FORMATS`."""

from typing import ClassVar, Protocol

from pdserve.engine.models.options import Options
from pdserve.engine.quantization.formats.awq import Awq
from pdserve.engine.quantization.formats.compressed_tensors import CompressedTensors
from pdserve.engine.quantization.formats.fp8 import Fp8
from pdserve.engine.quantization.formats.gptq import Gptq
from pdserve.engine.quantization.formats.modelopt import ModelOpt
from pdserve.engine.quantization.formats.mxfp4 import Mxfp4Format
from pdserve.engine.quantization.formats.stored_layer import StoredLayer
from pdserve.engine.quantization.matrix import Quantized


class Format(Protocol):
    """A frozen dataclass. Its fields, their names and `methods[0]` are hashed into the weights' identity.

    Each library has its own patterns for naming the layers that it left unquantized. We need none of them, because
    such a layer has no codes in the files: `marker_tensors` tells whether a layer is quantized.
    """

    methods: ClassVar[tuple[str, ...]]  # the values of quant_method, which --quantization may repeat
    marker_tensors: ClassVar[tuple[str, ...]]  # A quantized layer has one of these tensors.

    @classmethod
    def parse(cls, options: Options) -> "Format":
        """Parses quantization_config, and refuses the variants that `read` would misread."""

    @property
    def scheme(self) -> str | None:
        """The nearest load-time scheme, which dummy weights use instead. It is None if no weights are quantized."""

    @property
    def aliases(self) -> tuple[str, ...]:
        """The other values of --quantization that describe this checkpoint."""

    def read(self, layer: StoredLayer) -> Quantized:
        """Returns all the rows of this rank's columns, in NumPy arrays."""


FORMATS: tuple[type[Format], ...] = (Fp8, Awq, Gptq, CompressedTensors, ModelOpt, Mxfp4Format)
