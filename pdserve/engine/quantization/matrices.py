"""Reads a rank's part of each linear layer's matrix: as it is, quantized on the way, or as a format stores it."""

from collections.abc import Callable

from pdserve.common.errors import UserError
from pdserve.engine.models.checkpoint import Checkpoint, Source
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.choice import Quantization
from pdserve.engine.quantization.formats import FORMATS
from pdserve.engine.quantization.matrix import Codes, Quantized, join, joinable
from pdserve.engine.quantization.schemes import SCHEMES
from pdserve.engine.quantization.stored import Stored

Matrix = Tensor  # or a Quantized, which has its shape and whose rows are indexed alike

_ALL = slice(None)
_MARKS = sorted({mark for known in FORMATS for mark in known.marks})


class Matrices:
    """A name here is the layer's, without `.weight`. Only one matrix at a time exists in floats."""

    def __init__(self, source: Source, quantization: Quantization, tensors: Codes) -> None:
        self._source = source
        self._format = quantization.format
        self._tensors = tensors
        self._scheme = SCHEMES[quantization.scheme] if quantization.scheme else None
        if self._format and not isinstance(source, Checkpoint):
            raise UserError(
                "a quantized checkpoint in Paddle's layout is not supported; use --quantization on its BF16 twin"
            )

    def __contains__(self, name: str) -> bool:
        return any(f"{name}.{kind}" in self._source for kind in ("weight", *_MARKS))

    def read(self, name: str, shape: tuple[int, int], rows: slice = _ALL, columns: slice = _ALL) -> Matrix:
        if not self._scheme or self._is_stored_quantized(name):
            return self.read_as_stored(name, shape, rows, columns)
        # Rows are quantized whole and cut afterwards, so the weights are the same at every tensor-parallel size.
        whole = self._scheme(self._source.read(f"{name}.weight", shape, (rows,), wide=True), self._tensors)
        return whole.columns(columns).apply(lambda tensor: tensor.contiguous())

    def read_as_stored(self, name: str, shape: tuple[int, int], rows: slice = _ALL, columns: slice = _ALL) -> Matrix:
        if self._is_stored_quantized(name):
            return self._read_codes(name, shape, columns)[rows].apply(self._tensors.place)
        return self._source.read(f"{name}.weight", shape, (rows,) if columns == _ALL else (rows, columns))

    def read_wide(self, name: str, shape: tuple[int, int]) -> Tensor:
        """In FP32, for a router. Few checkpoints quantize one."""
        if self._is_stored_quantized(name):
            return self._tensors.place(self._read_codes(name, shape, _ALL).weights(shape[1]))
        return self._source.read(f"{name}.weight", shape, wide=True)

    def skip(self, names: list[str]) -> None:
        """Leaves these layers to other ranks."""
        if names and self._format and isinstance(self._source, Checkpoint):
            layers = set(names)
            self._source.skip([name for name in self._source.names if name.rpartition(".")[0] in layers])
        self._source.skip(f"{name}.weight" for name in names)

    def _is_stored_quantized(self, name: str) -> bool:
        marks = [mark for mark in _MARKS if f"{name}.{mark}" in self._source]
        if marks and not (self._format and set(marks) & set(self._format.marks)):
            raise UserError(f"the checkpoint has {name}.{marks[0]}, for which config.json has no quantization_config")
        return bool(marks)

    def _read_codes(self, name: str, shape: tuple[int, int], columns: slice) -> Quantized:
        assert self._format and isinstance(self._source, Checkpoint)
        layer = Stored(self._source, name, *shape, columns)
        # AutoGPTQ once gave every layer a bias, of zeros where the model has none.
        if "bias" in layer and not self._source.floats(f"{name}.bias", shape[:1], peek=True).any():
            layer.skip("bias")
        return self._format.read(layer)


def any_quantized(matrices: dict[str, Matrix]) -> bool:
    return any(isinstance(matrix, Quantized) for matrix in matrices.values())


def require_alike(matrices: dict[str, Matrix], describe: Callable[[Quantized], str] = lambda each: each.form) -> None:
    """For layers that one kernel runs together."""
    names = {
        describe(each) if isinstance(each, Quantized) else "not quantized": name for name, each in matrices.items()
    }
    if len(names) > 1:
        found = " and ".join(f"{name} is {form}" for form, name in names.items())
        raise UserError(f"the checkpoint's {found}, which is not supported for layers that run as one")


def join_alike(matrices: dict[str, Matrix], tensors: Codes) -> Quantized:
    require_alike(matrices)
    if not joinable(parts := list(matrices.values())):
        raise UserError(
            f"the checkpoint's {', '.join(matrices)} group their inputs differently, which is not supported"
        )
    return join(parts, tensors.concat)
