"""What a checkpoint format provides."""

from typing import ClassVar, Protocol

from pdserve.engine.models.options import Options
from pdserve.engine.quantization.matrix import Quantized
from pdserve.engine.quantization.stored import Stored


class Format(Protocol):
    """A frozen dataclass, whose fields and first method are part of the weights' identity.

    Each library has its own patterns for the layers that it left alone. None is needed to read its files, in which
    such a layer has no codes, so `marks` decides.
    """

    methods: ClassVar[tuple[str, ...]]  # values of quant_method, which --quantization may repeat
    marks: ClassVar[tuple[str, ...]]  # A quantized layer has one of these tensors.

    @classmethod
    def parse(cls, options: Options) -> "Format":
        """From quantization_config. It refuses variants that `read` would misread."""

    @property
    def scheme(self) -> str | None:
        """The nearest load-time scheme, which dummy weights take in its place."""

    @property
    def names(self) -> tuple[str, ...]:
        """Other values of --quantization that describe this checkpoint."""

    def read(self, layer: Stored) -> Quantized:
        """All rows of this rank's columns, in NumPy arrays."""
