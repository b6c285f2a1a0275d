"""Where weights come from, and the usual such place: a safetensors checkpoint, in one file or several."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.engine.models.decoder import Tensor

Part = tuple[slice, ...]  # of a tensor's leading axes

_LFS_POINTER = b"version https://git-lfs"
_FLOAT_TYPES = ("F32", "F16", "BF16")
# NumPy has no BF16 or FP8, so it gets their bits.
_NUMPY_TYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "U16": "<u2",
    "F8_E4M3": "u1",
    "F8_E8M0": "u1",
    "U8": "u1",
    "I8": "i1",
    "I32": "<i4",
}


@dataclass(frozen=True)
class WeightsIdentity:
    decoder: str
    predictor: str = ""  # It is empty unless the layer for multi-token prediction runs.


class Tensors(Protocol):
    """How a backend makes its weights."""

    framework: str  # as safetensors names it

    def adopt(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        """A contiguous copy on the backend's device, in its dtype or, if `wide`, in FP32."""

    def bfloat16(self, bits: NDArray[np.uint16]) -> Tensor: ...

    def normal(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> Tensor: ...


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        """`shape` is that of the whole tensor, of which only `part` is read."""

    def skip(self, names: Iterable[str]) -> None:
        """Leaves these to other ranks."""

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        """Checks that nothing else was left unread, and returns what identifies these weights."""


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Any  # opened for the backend
    path: Path
    start: int
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    def __init__(self, files: ModelFiles, tensors: Tensors, *, identify: bool) -> None:
        self._tensors = tensors
        self._entries: dict[str, _Entry] = {}
        if not (paths := files.weight_files()):
            raise UserError(f"{files.folder} has neither model.safetensors nor an index of safetensors shards")
        for path in paths:
            try:
                self._entries |= _open(path, tensors.framework)
            except SafetensorError as error:
                raise UserError(f"cannot read {path}: {_fault_of(path, error)}") from error
            except OSError as error:
                raise UserError(f"cannot read {path}: {error}") from error
        self.names = self._entries.keys()
        self._unread = set(self.names)
        # Every byte is hashed, beside the load, since a fine-tune may differ from its base in a single tensor.
        hashers = ThreadPoolExecutor(4)
        self._hashes = hashers.map(_hash_file, paths) if identify else None
        hashers.shutdown(wait=False)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def read(
        self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False, bits: bool = False
    ) -> Tensor:
        """With `bits`, a tensor of uint16 is taken to be BF16."""
        entry = self._take(name, (*_FLOAT_TYPES, "U16") if bits else _FLOAT_TYPES, shape)
        part = part or (slice(None),)
        if entry.dtype == "U16":
            return self._tensors.adopt(self._tensors.bfloat16(np.array(_map(entry)[part])), wide=wide)
        return self._tensors.adopt(entry.file.get_slice(name)[part], wide=wide)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def array(self, name: str, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A read-only view of the file. `dtype` is as safetensors names it."""
        return _map(self._take(name, (dtype,), shape))

    def floats(self, name: str, shape: tuple[int, ...], *, peek: bool = False) -> NDArray[np.float32]:
        """With `peek`, the tensor does not count as read."""
        entry = (self._check if peek else self._take)(name, (*_FLOAT_TYPES, "F8_E8M0"), shape)
        if shift := {"BF16": 16, "F8_E8M0": 23}.get(entry.dtype):  # Each is some of FP32's bits.
            return np.asarray(_map(entry).astype(np.uint32) << shift).view(np.float32)
        return _map(entry).astype(np.float32)

    def skip(self, names: Iterable[str]) -> None:
        self._unread.difference_update(names)

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        # Old Llama checkpoints store the RoPE frequencies, which follow from the config.
        unread = [
            n for n in self._unread if not n.startswith(unused_prefixes) and not n.endswith("rotary_emb.inv_freq")
        ]
        if unread:
            raise UserError(
                f"the checkpoint has {len(unread)} tensors that config.json does not call for: {min(unread)}"
            )
        return xxhash.xxh3_128_hexdigest(b"".join(self._hashes)) if self._hashes else ""

    def _find(self, name: str) -> _Entry:
        if name not in self.names:
            raise UserError(f"the checkpoint has no tensor {name}")
        return self._entries[name]

    def _take(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> _Entry:
        self._unread.discard(name)
        return self._check(name, dtypes, shape)

    def _check(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> _Entry:
        entry = self._find(name)
        if entry.dtype not in dtypes:
            wanted = " or ".join(dtypes)
            raise UserError(f"the checkpoint's {name} is of type {entry.dtype}; config.json implies {wanted}")
        if (found := entry.shape) != shape:
            hint = ". It is transposed, so its layout is not the one that its name belongs to" * (found[::-1] == shape)
            raise UserError(f"the checkpoint's {name} has shape {list(found)}; config.json implies {list(shape)}{hint}")
        return entry


def _map(entry: _Entry) -> NDArray[Any]:
    return np.asarray(np.memmap(entry.path, _NUMPY_TYPES[entry.dtype], "r", entry.start, entry.shape))


def _open(path: Path, framework: str) -> dict[str, _Entry]:
    # It checks the header, which is read again for types that it gives no array of.
    opened = safe_open(path, framework)
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: _Entry(opened, path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


def _fault_of(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "it is only a Git LFS pointer; run `git lfs pull` in its folder"
    return f"it is damaged or incomplete, so download it again ({error})"


def _hash_file(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while chunk := file.read(8 << 20):
                digest.update(chunk)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    return digest.digest()
