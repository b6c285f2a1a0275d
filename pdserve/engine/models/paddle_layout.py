"""Reads ERNIE's -Paddle checkpoints as if they had Hugging Face's layout.

Their names begin with `ernie.`, their matrices are [in, out], and projections of the same input are fused. BF16 may be
stored as uint16, which is how Paddle gives it to NumPy.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pdserve.common.errors import UserError
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.checkpoint import Checkpoint, Part, Source, Tensors
from pdserve.engine.models.options import Options
from pdserve.engine.models.spec import ModelSpec

_PREFIX = "ernie."
_HEAD = "lm_head.weight"
_NOT_TRANSPOSED = (".bias", "norm.weight", "norm.0.weight", "embed_tokens.weight", "e_score_correction_bias")
# ERNIE's own code and transformers have different defaults for these, and no tensor's shape would show a wrong one.
_REQUIRED_KEYS = ("rope_theta", "rms_norm_eps")


def in_hugging_face_layout(checkpoint: Checkpoint, raw: dict[str, Any], spec: ModelSpec, tensors: Tensors) -> Source:
    """`raw` is config.json. The tensors' names tell which layout the checkpoint has."""
    if not any(name.startswith(_PREFIX) for name in checkpoint.names):
        return checkpoint
    attention = spec.layers[0].mixer
    if not raw["model_type"].startswith("ernie") or not isinstance(attention, GroupedAttention):
        raise UserError(f"the checkpoint has ERNIE's tensor names, but config.json says {raw['model_type']}")
    hugging_face_names = [name for name in checkpoint.names if name.startswith("model.")]
    if hugging_face_names:
        raise UserError(
            f"the checkpoint's layout is unclear: it has both Paddle's `ernie.` names and {min(hugging_face_names)}"
        )
    given = raw | Options(raw).read("rope_parameters", dict, {})
    for key in _REQUIRED_KEYS:
        if given.get(key) is None:
            raise UserError(f"config.json must give {key} for a checkpoint in Paddle's layout")
    return _PaddleLayout(checkpoint, attention, tensors, tied=raw.get("tie_word_embeddings") is True)


@dataclass(frozen=True)
class _Location:
    """Where a tensor of Hugging Face's layout lies within a stored tensor, which may be a fusion of several."""

    stored_name: str
    first_output: int
    stored_outputs: int


class _PaddleLayout:
    def __init__(self, checkpoint: Checkpoint, attention: GroupedAttention, tensors: Tensors, *, tied: bool) -> None:
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._tied = tied
        q_outputs = attention.total_heads * attention.head_dim
        kv_outputs = attention.total_kv_heads * attention.head_dim
        self._qkv_starts = {"q_proj": 0, "k_proj": q_outputs, "v_proj": q_outputs + kv_outputs}
        self._qkv_outputs = q_outputs + 2 * kv_outputs
        if tied:
            # Writers disagree on whether a tied head is stored transposed. FastDeploy does not read it either.
            checkpoint.skip([_HEAD])

    def __contains__(self, name: str) -> bool:
        if name == _HEAD:
            # The head has to be there unless config.json says that it is tied.
            return not self._tied
        return self._stored_name(name) in self._checkpoint

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        location = self._locate(name, num_outputs=shape[0])
        rows = part[0] if part else slice(None)
        start, stop, _ = rows.indices(shape[0])
        outputs = slice(location.first_output + start, location.first_output + stop)

        is_transposed = not name.endswith(_NOT_TRANSPOSED)
        stored_shape = (location.stored_outputs, *shape[1:])
        stored_part = (outputs, *part[1:])
        if is_transposed:
            inputs = part[1] if len(part) > 1 else slice(None)
            stored_shape = stored_shape[::-1]
            stored_part = (inputs, outputs)
        tensor = self._checkpoint.read(location.stored_name, stored_shape, stored_part, wide=wide, u16_is_bf16=True)
        return self._tensors.adopt(tensor.T, wide=wide) if is_transposed else tensor

    def skip(self, names: Iterable[str]) -> None:
        self._checkpoint.skip(self._stored_name(name) for name in names)

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        return self._checkpoint.finish(tuple(_with_ernie_prefix(prefix) for prefix in unused_prefixes))

    def _stored_name(self, name: str) -> str:
        return self._locate(name, num_outputs=0).stored_name

    def _locate(self, name: str, *, num_outputs: int) -> _Location:
        name = _with_ernie_prefix(name)
        module = name.split(".")[-2]
        if module in self._qkv_starts:
            return _Location(name.replace(module, "qkv_proj"), self._qkv_starts[module], self._qkv_outputs)
        if module in ("gate_proj", "up_proj"):
            # The gate comes first in up_gate_proj, whatever that name suggests.
            first_output = num_outputs if module == "up_proj" else 0
            return _Location(name.replace(module, "up_gate_proj"), first_output, stored_outputs=2 * num_outputs)
        return _Location(name, first_output=0, stored_outputs=num_outputs)


def _with_ernie_prefix(name: str) -> str:
    return _PREFIX + name.removeprefix("model.") if name.startswith("model.") else name
