"""Sources of weights, and the usual one: a safetensors checkpoint in one file or several."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.hub.multimodal import text_only_name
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
# A checkpoint may stack a layer's experts in two tensors, [expert, out, in]. Each has the rows of these matrices.
_STACKED_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# An FP8 checkpoint stacks the matrices' scales alike, under the stack's name with this ending.
_STACKED_SCALES = "_scale_inv"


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

    def place(self, array: NDArray[Any]) -> Tensor: ...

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
    stored_name: str
    file: Any  # Opened by safetensors for the backend's framework. It is None for a part of a stored tensor.
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    # For some columns of a stored [in, out] matrix, this is the first of them and the stored matrix's width.
    stored_columns: tuple[int, int] | None = None

    def memory_map(self) -> NDArray[Any]:
        dtype = _NUMPY_TYPES[self.dtype]
        if self.stored_columns:
            first, width = self.stored_columns
            stored = replace(self, shape=(self.shape[1], width), stored_columns=None).memory_map()
            return stored.T[first : first + self.shape[0]]
        return np.asarray(np.memmap(self.path, dtype, mode="r", offset=self.offset, shape=self.shape))


class Checkpoint:
    """Its tensors go by the names that they would have in a text-only checkpoint with a matrix for each expert."""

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
        self._entries = _unstack_experts(self._entries)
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
        if entry.file and entry.dtype != "U16":
            tensor = entry.file.get_slice(entry.stored_name)[part]
        else:
            values = np.array(entry.memory_map()[part])
            tensor = self._tensors.bfloat16(values) if values.dtype == np.uint16 else self._tensors.place(values)
        return self._tensors.adopt(tensor, wide=wide)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def stored_name(self, name: str) -> str:
        return self._find(name).stored_name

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

    def rename(self, new_name: Callable[[str], str]) -> None:
        """This, `transpose` and `split_rows` show a family's tensors in another layout. They come before any read."""
        for name in list(self.names):
            if (renamed := new_name(name)) != name:
                self._replace(name, {renamed: self._entries[name]})

    def transpose(self, name: str, new_name: str) -> None:
        entry = self._find(name)
        if len(entry.shape) != 2:
            raise UserError(f"the checkpoint's {entry.stored_name} has shape {list(entry.shape)}, and is no matrix")
        transposed = replace(
            entry,
            stored_name=f"{entry.stored_name}.T",
            file=None,
            shape=entry.shape[::-1],
            stored_columns=(0, entry.shape[1]),
        )
        self._replace(name, {new_name: transposed})

    def split_rows(self, name: str, new_names: list[str]) -> None:
        """Makes a matrix of one row of each of a matrix's rows."""
        stored = self._find(name)
        entry = self._check(name, _FLOAT_TYPES, (len(new_names), *stored.shape[-1:]))
        stack = replace(entry, shape=(len(new_names), 1, entry.shape[1]))
        rows = {}
        for index, new_name in enumerate(new_names):
            row = _part_of_stack(stack, index, 0, num_parts=1, is_transposed=False)
            rows[new_name] = replace(row, stored_name=f"{entry.stored_name}[{index}]")
        self._replace(name, rows)

    def skip(self, names: Iterable[str]) -> None:
        self._unread.difference_update(names)

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        unexpected = [
            self.stored_name(name)
            for name in self._unread
            # Old Llama checkpoints store the RoPE frequencies, which follow from the config.
            if not name.startswith(unused_prefixes) and not name.endswith("rotary_emb.inv_freq")
        ]
        if unexpected:
            raise UserError(
                f"the checkpoint has {len(unexpected)} tensors that config.json does not call for: {min(unexpected)}"
            )
        return xxhash.xxh3_128_hexdigest(b"".join(self._file_hashes)) if self._file_hashes else ""

    def _replace(self, name: str, entries: dict[str, _Entry]) -> None:
        stored_name = self._entries.pop(name).stored_name
        if taken := self.names & entries.keys():
            raise UserError(f"the checkpoint has one tensor twice, as {stored_name} and {self.stored_name(min(taken))}")
        self._entries |= entries
        self._unread.remove(name)
        self._unread.update(entries)

    def _find(self, name: str) -> _Entry:
        if name not in self.names:
            raise UserError(f"the checkpoint has no tensor {name}")
        return self._entries[name]

    def _take(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> _Entry:
        self._unread.discard(name)
        return self._check(name, dtypes, shape)

    def _check(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> _Entry:
        entry = self._find(name)
        name = entry.stored_name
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
        text_only_name(name): _Entry(
            stored_name=name,
            file=opened,
            path=path,
            offset=data_offset + fields["data_offsets"][0],
            dtype=fields["dtype"],
            shape=tuple(fields["shape"]),
        )
        for name, fields in header.items()
    }


def _unstack_experts(entries: dict[str, _Entry]) -> dict[str, _Entry]:
    """Replaces each stack of experts by its matrices. A stack with biases has GPT-OSS's layout, and stays whole."""
    unstacked = {}
    for name, entry in entries.items():
        experts, _, stack = name.rpartition(".")
        modules = _STACKED_MATRICES.get(stack.removesuffix(_STACKED_SCALES), ())
        is_stack = bool(modules) and len(entry.shape) == 3 and entry.dtype in (*_FLOAT_TYPES, "F8_E4M3")
        is_transposed = is_stack and _has_transposed_stacks(entries, experts)
        if not is_stack or entry.shape[2 if is_transposed else 1] % len(modules) or f"{name}_bias" in entries:
            unstacked[name] = entry
            continue
        tensor = f"weight{_STACKED_SCALES}" if stack.endswith(_STACKED_SCALES) else "weight"
        for expert, (part, module) in product(range(entry.shape[0]), enumerate(modules)):
            matrix = _part_of_stack(entry, expert, part, num_parts=len(modules), is_transposed=is_transposed)
            stored_name = f"{entry.stored_name}[{expert}].{module}"
            unstacked[f"{experts}.{expert}.{module}.{tensor}"] = replace(matrix, stored_name=stored_name)
    return unstacked


def _has_transposed_stacks(entries: dict[str, _Entry], experts: str) -> bool:
    """Qwen3-VL's published stacks are [expert, in, out]. The shapes of the two together tell the layouts apart."""
    gate_up = entries.get(f"{experts}.gate_up_proj")
    down = entries.get(f"{experts}.down_proj")
    if not gate_up or not down or len(down.shape) != 3:
        return False
    num_experts, width, hidden_size = down.shape
    return gate_up.shape == (num_experts, hidden_size, 2 * width)


def _part_of_stack(stack: _Entry, expert: int, part: int, *, num_parts: int, is_transposed: bool) -> _Entry:
    """Returns one of the equal parts into which the outputs of an expert's matrix divide."""
    _, num_rows, num_columns = stack.shape
    expert_bytes = num_rows * num_columns * np.dtype(_NUMPY_TYPES[stack.dtype]).itemsize
    offset = stack.offset + expert * expert_bytes
    if is_transposed:
        num_outputs = num_columns // num_parts
        stored_columns = (part * num_outputs, num_columns)
        return replace(stack, file=None, offset=offset, shape=(num_outputs, num_rows), stored_columns=stored_columns)
    offset += part * expert_bytes // num_parts
    return replace(stack, file=None, offset=offset, shape=(num_rows // num_parts, num_columns))


def _diagnose(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "it is only a Git LFS pointer; run `git lfs pull` in its folder"
    return f"it is damaged or incomplete, so download it again ({error})"
