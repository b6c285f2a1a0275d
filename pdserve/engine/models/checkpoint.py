"""Sources of weights, and the usual one: a safetensors checkpoint in one file or several."""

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
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.weights_hash import hash_weight_file

Part = tuple[slice, ...]  # A slice for each of a tensor's leading axes.

_LFS_POINTER = b"version https://git-lfs"
_HASHING_THREADS = 4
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
# The bits of these types are some of the bits of an FP32, from this position upward.
_SHIFTS_TO_FP32 = {"BF16": 16, "F8_E8M0": 23}


@dataclass(frozen=True)
class WeightsIdentity:
    decoder: str
    predictor: str = ""  # This is empty unless the layer for multi-token prediction runs.


class Tensors(Protocol):
    """How a backend makes tensors for its weights."""

    framework: str  # As safetensors names it.

    def adopt(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        """Returns a contiguous copy on the backend's device, in the backend's dtype or, if `wide`, in FP32."""

    def bfloat16(self, bits: NDArray[np.uint16]) -> Tensor: ...

    def normal(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> Tensor: ...


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        """Reads `part` of a tensor whose whole has the given `shape`. With `wide`, the result is in FP32."""

    def skip(self, names: Iterable[str]) -> None:
        """Counts these tensors as read, since they are not needed or belong to other ranks."""

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        """Checks that no other tensor was left unread, and returns what identifies these weights."""


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Any  # Opened by safetensors for the backend's framework.
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def memory_map(self) -> NDArray[Any]:
        dtype = _NUMPY_TYPES[self.dtype]
        return np.asarray(np.memmap(self.path, dtype, mode="r", offset=self.offset, shape=self.shape))


class Checkpoint:
    def __init__(self, files: ModelFiles, tensors: Tensors, *, identify: bool) -> None:
        self._tensors = tensors
        self._entries: dict[str, _Entry] = {}
        paths = files.weight_files()
        if not paths:
            raise UserError(f"{files.folder} has neither model.safetensors nor an index of safetensors shards")
        for path in paths:
            try:
                self._entries |= _read_entries(path, tensors.framework)
            except SafetensorError as error:
                raise UserError(f"cannot read {path}: {_diagnose(path, error)}") from error
            except OSError as error:
                raise UserError(f"cannot read {path}: {error}") from error
        self.names = self._entries.keys()
        self._unread = set(self.names)
        # A fine-tune may differ from its base in a single tensor, so every byte is hashed. That runs beside the load.
        hashers = ThreadPoolExecutor(_HASHING_THREADS)
        self._file_hashes = hashers.map(hash_weight_file, paths) if identify else None
        hashers.shutdown(wait=False)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def read(
        self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False, u16_is_bf16: bool = False
    ) -> Tensor:
        dtypes = (*_FLOAT_TYPES, "U16") if u16_is_bf16 else _FLOAT_TYPES
        entry = self._take(name, dtypes, shape)
        part = part or (slice(None),)
        if entry.dtype == "U16":
            tensor = self._tensors.bfloat16(np.array(entry.memory_map()[part]))
        else:
            tensor = entry.file.get_slice(name)[part]
        return self._tensors.adopt(tensor, wide=wide)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def array(self, name: str, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Returns a read-only view of the file. `dtype` is as safetensors names it."""
        return self._take(name, (dtype,), shape).memory_map()

    def floats(self, name: str, shape: tuple[int, ...], *, peek: bool = False) -> NDArray[np.float32]:
        """With `peek`, the tensor does not count as read."""
        dtypes = (*_FLOAT_TYPES, "F8_E8M0")
        entry = self._check(name, dtypes, shape) if peek else self._take(name, dtypes, shape)
        if entry.dtype in _SHIFTS_TO_FP32:
            bits = entry.memory_map().astype(np.uint32) << _SHIFTS_TO_FP32[entry.dtype]
            return np.asarray(bits).view(np.float32)
        return entry.memory_map().astype(np.float32)

    def skip(self, names: Iterable[str]) -> None:
        self._unread.difference_update(names)

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        unexpected = [
            name
            for name in self._unread
            # Old Llama checkpoints store the RoPE frequencies, which follow from the config.
            if not name.startswith(unused_prefixes) and not name.endswith("rotary_emb.inv_freq")
        ]
        if unexpected:
            raise UserError(
                f"the checkpoint has {len(unexpected)} tensors that config.json does not call for: {min(unexpected)}"
            )
        return xxhash.xxh3_128_hexdigest(b"".join(self._file_hashes)) if self._file_hashes else ""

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
        if entry.shape != shape:
            message = f"the checkpoint's {name} has shape {list(entry.shape)}; config.json implies {list(shape)}"
            if entry.shape[::-1] == shape:
                message += ". It is transposed, so its layout is not the one that its name belongs to"
            raise UserError(message)
        return entry


def _read_entries(path: Path, framework: str) -> dict[str, _Entry]:
    # The library checks the header. We read it again for the offsets, because it gives no arrays of some types.
    opened = safe_open(path, framework)
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        data_offset = file.tell()
    header.pop("__metadata__", None)
    return {
        name: _Entry(
            file=opened,
            path=path,
            offset=data_offset + fields["data_offsets"][0],
            dtype=fields["dtype"],
            shape=tuple(fields["shape"]),
        )
        for name, fields in header.items()
    }


def _diagnose(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "it is only a Git LFS pointer; run `git lfs pull` in its folder"
    return f"it is damaged or incomplete, so download it again ({error})"
