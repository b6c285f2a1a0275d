"""Reads a rank's shard of each linear layer's matrix: as floats, quantized by a scheme, or as a format stores it."""

from collections.abc import Callable

from pdserve.common.errors import UserError
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.checkpoint import Checkpoint, Source
from pdserve.engine.quantization.choice import Quantization
from pdserve.engine.quantization.formats import FORMATS
from pdserve.engine.quantization.formats.stored_layer import StoredLayer
from pdserve.engine.quantization.matrix import Codes, Quantized, join, joinable
from pdserve.engine.quantization.schemes import SCHEMES

# A matrix is a tensor or a `Quantized`. Both have a shape, and their rows are indexed in the same way.
Matrix = Tensor

_ALL = slice(None)
_MARKER_TENSORS = sorted({marker for format_type in FORMATS for marker in format_type.marker_tensors})


class Matrices:
    """Reads matrices by the name of their layer, without `.weight`. A scheme holds only one in floats at a time."""

    def __init__(self, source: Source, quantization: Quantization, tensors: Codes) -> None:
        self._source = source
        self._format = quantization.format
        self._tensors = tensors
        # MXFP4 is not among these schemes, since it leaves every linear layer in floats.
        self._scheme = SCHEMES.get(quantization.scheme) if quantization.scheme else None
        if self._format and not isinstance(source, Checkpoint):
            raise UserError(
                "a quantized checkpoint in Paddle's layout is not supported; use --quantization on its BF16 twin"
            )

    def __contains__(self, name: str) -> bool:
        return any(f"{name}.{suffix}" in self._source for suffix in ("weight", *_MARKER_TENSORS))

    def is_quantized(self, name: str, *, quantizable: bool) -> bool:
        """Says whether a layer will be quantized. It is `quantizable` if it is read by `read`."""
        return (quantizable and self._scheme is not None) or self._is_stored_quantized(name)

    def read(self, name: str, shape: tuple[int, int], rows: slice = _ALL, columns: slice = _ALL) -> Matrix:
        if not self._scheme or self._is_stored_quantized(name):
            return self.read_as_stored(name, shape, rows, columns)
        # Whole rows are quantized and then cut, so that the weights are the same at every tensor-parallel size.
        whole_rows = self._source.read(f"{name}.weight", shape, (rows,), wide=True)
        shard = self._scheme(whole_rows, self._tensors).columns(columns)
        return shard.apply(lambda tensor: tensor.contiguous())

    def read_as_stored(self, name: str, shape: tuple[int, int], rows: slice = _ALL, columns: slice = _ALL) -> Matrix:
        """Like `read`, but never applies the scheme."""
        if self._is_stored_quantized(name):
            return self._read_quantized(name, shape, columns)[rows].apply(self._tensors.place)
        part = (rows,) if columns == _ALL else (rows, columns)
        return self._source.read(f"{name}.weight", shape, part)

    def read_wide(self, name: str, shape: tuple[int, int], rows: slice) -> Tensor:
        """Reads whole rows in FP32, whether or not the checkpoint stores it quantized."""
        if self._is_stored_quantized(name):
            return self._tensors.place(self._read_quantized(name, shape, _ALL)[rows].weights(shape[1]))
        return self._source.read(f"{name}.weight", shape, (rows,), wide=True)

    def skip(self, names: list[str]) -> None:
        """Records that this rank leaves these layers unread, because other ranks hold them."""
        if names and self._format and isinstance(self._source, Checkpoint):
            layers = set(names)
            self._source.skip([name for name in self._source.names if name.rpartition(".")[0] in layers])
        self._source.skip(f"{name}.weight" for name in names)

    def _is_stored_quantized(self, name: str) -> bool:
        markers = [marker for marker in _MARKER_TENSORS if f"{name}.{marker}" in self._source]
        if not markers:
            return False
        if not self._format or set(markers).isdisjoint(self._format.marker_tensors):
            raise UserError(f"the checkpoint has {name}.{markers[0]}, for which config.json has no quantization_config")
        return True

    def _read_quantized(self, name: str, shape: tuple[int, int], columns: slice) -> Quantized:
        assert self._format and isinstance(self._source, Checkpoint)
        outputs, inputs = shape
        layer = StoredLayer(checkpoint=self._source, name=name, outputs=outputs, inputs=inputs, columns=columns)
        # Checkpoints from older AutoGPTQ give every layer a bias, which is all zeros where the model has none.
        if "bias" in layer and not self._source.floats(f"{name}.bias", (outputs,), peek=True).any():
            layer.skip("bias")
        return self._format.read(layer)


def any_quantized(matrices: dict[str, Matrix]) -> bool:
    return any(isinstance(matrix, Quantized) for matrix in matrices.values())


def require_alike(matrices: dict[str, Matrix], describe: Callable[[Quantized], str] = Quantized.describe) -> None:
    """Refuses layers that one kernel runs together, unless `describe` says the same about all of them."""
    name_by_description = {}
    for name, matrix in matrices.items():
        description = describe(matrix) if isinstance(matrix, Quantized) else "not quantized"
        name_by_description[description] = name
    if len(name_by_description) > 1:
        found = " and ".join(f"{name} is {description}" for description, name in name_by_description.items())
        raise UserError(f"the checkpoint's {found}, which is not supported for layers that run as one")


def join_alike(matrices: dict[str, Matrix], tensors: Codes) -> Quantized:
    require_alike(matrices)
    parts = list(matrices.values())
    if not joinable(parts):
        raise UserError(
            f"the checkpoint's {', '.join(matrices)} group their inputs differently, which is not supported"
        )
    return join(parts, tensors.concat)
