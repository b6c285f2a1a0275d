"""ERNIE's -Paddle checkpoints, read as if they had Hugging Face's layout.

Their names begin with `ernie.`, matrices are [in, out], projections of one input are fused, and BF16 may be stored
as uint16, which is how Paddle gives it to NumPy.
"""

from collections.abc import Iterable
from typing import Any

from pdserve.common.errors import UserError
from pdserve.engine.models.checkpoint import Checkpoint, Part, Source, Tensors
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.models.options import Options

_PREFIX = "ernie."
_HEAD = "lm_head.weight"
_NOT_MATRICES = (".bias", "norm.weight", "norm.0.weight", "embed_tokens.weight", "e_score_correction_bias")
# ERNIE's own code and transformers have different defaults for these, and no tensor's shape would show a wrong one.
_NEEDED_KEYS = ("rope_theta", "rms_norm_eps")


def in_usual_layout(checkpoint: Checkpoint, raw: dict[str, Any], config: ModelSpec, tensors: Tensors) -> Source:
    """`raw` is config.json. The layout is told from the tensors' names."""
    if not any(name.startswith(_PREFIX) for name in checkpoint.names):
        return checkpoint
    if not raw["model_type"].startswith("ernie"):
        raise UserError(f"the checkpoint has ERNIE's tensor names, but config.json says {raw['model_type']}")
    if others := [name for name in checkpoint.names if name.startswith("model.")]:
        raise UserError(f"the checkpoint's layout is unclear: it has both Paddle's `ernie.` names and {min(others)}")
    given = raw | Options(raw).read("rope_parameters", dict, {})
    if missing := [key for key in _NEEDED_KEYS if given.get(key) is None]:
        raise UserError(f"config.json must give {missing[0]} for a checkpoint in Paddle's layout")
    return _PaddleLayout(checkpoint, config, tensors, tied=raw.get("tie_word_embeddings") is True)


class _PaddleLayout:
    def __init__(self, checkpoint: Checkpoint, config: ModelSpec, tensors: Tensors, *, tied: bool) -> None:
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._tied = tied
        q = config.total_heads * config.head_dim
        kv = config.total_kv_heads * config.head_dim
        self._qkv_starts = {"q_proj": 0, "k_proj": q, "v_proj": q + kv}
        self._qkv_outputs = q + 2 * kv
        if tied:  # FastDeploy does not read a tied head either. Writers disagree on which way round it is stored.
            checkpoint.skip([_HEAD])

    def __contains__(self, name: str) -> bool:
        if name == _HEAD:  # Unless config.json says that it is tied, it has to be there.
            return not self._tied
        return self._locate(name, 0)[0] in self._checkpoint

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        stored, start, outputs = self._locate(name, shape[0])
        rows, columns = (*part, slice(None), slice(None))[:2]
        first, end, _ = rows.indices(shape[0])
        rows = slice(start + first, start + end)
        if name.endswith(_NOT_MATRICES):
            return self._checkpoint.read(stored, (outputs, *shape[1:]), (rows, *part[1:]), wide=wide, bits=True)
        matrix = self._checkpoint.read(stored, (shape[1], outputs), (columns, rows), wide=wide, bits=True)
        return self._tensors.adopt(matrix.T, wide=wide)

    def skip(self, names: Iterable[str]) -> None:
        self._checkpoint.skip(self._locate(name, 0)[0] for name in names)

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        return self._checkpoint.finish(tuple(map(_renamed, unused_prefixes)))

    def _locate(self, name: str, outputs: int) -> tuple[str, int, int]:
        """The tensor that holds the one so named, where its outputs begin there, and how many it has in all."""
        name = _renamed(name)
        kind = name.split(".")[-2]
        if kind in self._qkv_starts:
            return name.replace(kind, "qkv_proj"), self._qkv_starts[kind], self._qkv_outputs
        if kind in ("gate_proj", "up_proj"):  # The gate comes first, whatever the name suggests.
            return name.replace(kind, "up_gate_proj"), outputs * (kind == "up_proj"), 2 * outputs
        return name, 0, outputs


def _renamed(name: str) -> str:
    return _PREFIX + name.removeprefix("model.") if name.startswith("model.") else name
