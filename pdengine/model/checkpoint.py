"""Where weights come from, and the usual such place: a safetensors checkpoint, in one file or several."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pdcluster.errors import UserError
from pdcluster.hub import ModelFiles
from pdengine.model.decoder import Tensor

Part = tuple[slice, ...]  # of a tensor's leading axes

_FLOAT_TYPES = ("F32", "F16", "BF16")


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


class Checkpoint:
    def __init__(self, files: ModelFiles, tensors: Tensors, *, identify: bool) -> None:
        self._tensors = tensors
        self._files: dict[str, tuple[Any, Any]] = {}  # by a tensor's name, opened for the backend and for NumPy
        paths = _shards(files)
        for path in paths:
            try:
                opened: tuple[Any, Any] = safe_open(path, tensors.framework), safe_open(path, "np")
            except (SafetensorError, OSError) as error:
                raise UserError(f"cannot read {path}: {error}") from error
            self._files |= dict.fromkeys(opened[0].keys(), opened)
        self.names = self._files.keys()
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
        if name not in self.names:
            raise UserError(f"the checkpoint has no tensor {name}")
        self._unread.discard(name)
        stored, array = (file.get_slice(name) for file in self._files[name])
        kind, found, part = stored.get_dtype(), tuple(stored.get_shape()), part or (slice(None),)
        if kind not in _FLOAT_TYPES and not (bits and kind == "U16"):
            raise UserError(f"the checkpoint's {name} is of type {kind}, which is not supported")
        if found != shape:
            hint = ". It is transposed, so its layout is not the one that its name belongs to" * (found[::-1] == shape)
            raise UserError(f"the checkpoint's {name} has shape {list(found)}; config.json implies {list(shape)}{hint}")
        return self._tensors.adopt(self._tensors.bfloat16(array[part]) if kind == "U16" else stored[part], wide=wide)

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


def _shards(files: ModelFiles) -> list[Path]:
    if (single := files.folder / "model.safetensors").exists():
        return [single]
    index = files.read_json("model.safetensors.index.json", required=False).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise UserError(f"{files.folder} has neither model.safetensors nor an index of safetensors shards")
    return [files.folder / name for name in sorted(set(map(str, index.values())))]


def _hash_file(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(8 << 20):
            digest.update(chunk)
    return digest.digest()
