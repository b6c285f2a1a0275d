"""Where weights come from: a Hugging Face safetensors checkpoint, sharded or not, or a seed."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import xxhash
from safetensors import SafetensorError, safe_open

from pdcluster.errors import UserError
from pdcluster.hub import ModelFiles
from pdengine.model.decoder import Linear, Tensor

_FLOAT_TYPES = ("F32", "F16", "BF16")


class Tensors(Protocol):
    """How a backend makes its weights."""

    framework: str  # as safetensors names it

    def adopt(self, tensor: Tensor) -> Tensor:
        """Brings a loaded tensor to the backend's device and dtype."""

    def normal(self, shape: tuple[int, ...], mean: float, std: float, seed: int) -> Tensor: ...

    def make_linear(self, weights: list[Tensor], biases: list[Tensor]) -> Linear:
        """One layer whose output is those of the [out, in] `weights` side by side."""


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def finish(self) -> str:
        """Checks that nothing was left unread, and returns what identifies these weights."""


class Checkpoint:
    def __init__(self, files: ModelFiles, tensors: Tensors) -> None:
        self._tensors = tensors
        self._file_of: dict[str, Any] = {}
        paths = _shards(files)
        for path in paths:
            try:
                shard: Any = safe_open(path, framework=tensors.framework)
            except (SafetensorError, OSError) as error:
                raise UserError(f"cannot read {path}: {error}") from error
            self._file_of |= dict.fromkeys(shard.keys(), shard)
        # Every byte is hashed, beside the load, since a fine-tune may differ from its base in a single tensor.
        hashers = ThreadPoolExecutor(4)
        self._hashes = hashers.map(_hash_file, paths)
        hashers.shutdown(wait=False)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        shard = self._file_of.pop(name, None)
        if shard is None:
            raise UserError(f"the checkpoint has no tensor {name}")
        stored = shard.get_slice(name)
        if stored.get_dtype() not in _FLOAT_TYPES:
            raise UserError(f"the checkpoint's {name} is of type {stored.get_dtype()}, which is not supported")
        if tuple(stored.get_shape()) != shape:
            raise UserError(
                f"the checkpoint's {name} has shape {stored.get_shape()}; config.json implies {list(shape)}"
            )
        return self._tensors.adopt(shard.get_tensor(name))

    def finish(self) -> str:
        # Old Llama checkpoints store the RoPE frequencies, which follow from the config.
        if unread := sorted(name for name in self._file_of if not name.endswith("rotary_emb.inv_freq")):
            raise UserError(f"the checkpoint has {len(unread)} tensors that config.json does not call for: {unread[0]}")
        return xxhash.xxh3_128_hexdigest(b"".join(self._hashes))


class DummyWeights:
    def __init__(self, seed: int, tensors: Tensors) -> None:
        self._seed = seed
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        return self._tensors.normal(shape, mean, 0.02, zlib.crc32(name.encode(), self._seed))

    def finish(self) -> str:
        return f"dummy-{self._tensors.framework}-{self._seed}"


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
