"""Where weights come from, and the usual such place: a safetensors checkpoint, in one file or several."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import xxhash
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
        self._file_of: dict[str, Any] = {}
        paths = _shards(files)
        for path in paths:
            try:
                shard: Any = safe_open(path, framework=tensors.framework)
            except (SafetensorError, OSError) as error:
                raise UserError(f"cannot read {path}: {error}") from error
            self._file_of |= dict.fromkeys(shard.keys(), shard)
        self._unread = set(self._file_of)
        # Every byte is hashed, beside the load, since a fine-tune may differ from its base in a single tensor.
        hashers = ThreadPoolExecutor(4)
        self._hashes = hashers.map(_hash_file, paths) if identify else None
        hashers.shutdown(wait=False)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        if name not in self._file_of:
            raise UserError(f"the checkpoint has no tensor {name}")
        self._unread.discard(name)
        stored = self._file_of[name].get_slice(name)
        if stored.get_dtype() not in _FLOAT_TYPES:
            raise UserError(f"the checkpoint's {name} is of type {stored.get_dtype()}, which is not supported")
        if tuple(stored.get_shape()) != shape:
            raise UserError(
                f"the checkpoint's {name} has shape {stored.get_shape()}; config.json implies {list(shape)}"
            )
        return self._tensors.adopt(stored[part or slice(None)], wide=wide)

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
