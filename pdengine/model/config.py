"""Reads a checkpoint's config.json into the decoder's shapes and switches. What we can't run exactly is refused."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from pdcluster.errors import UserError
from pdengine.model.families import FAMILIES
from pdengine.model.rope import Rope, read_rope


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    rope_interleaved: bool
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied_head: bool
    max_positions: int
    dtype: str  # the 16-bit type that suits the checkpoint

    def digest(self) -> str:
        """Covers all that shapes the result, given the weights."""
        return hashlib.sha256(repr(replace(self, max_positions=0, dtype="")).encode()).hexdigest()[:16]

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        """[kv_head, layer, k|v, token, dim]: a block is one run of bytes, and so is any range of its heads."""
        return (self.num_kv_heads, self.num_layers, 2, block_size, self.head_dim)

    @property
    def attention_share(self) -> float:
        """The arithmetic of attending to one earlier token, as a share of one token's matrix products."""
        q, kv = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return 2 * q / (self.hidden_size * (2 * q + 2 * kv + 3 * self.intermediate_size))


# Options that change the result, with the values under which they don't.
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "compression_config": (),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
}


def read_config(raw: dict[str, Any]) -> ModelConfig:
    family = FAMILIES.get(str(raw.get("model_type")))
    architectures = raw.get("architectures") or []
    if family is None or any(name not in family.architectures for name in architectures):
        supported = ", ".join(known.architectures[0] for known in FAMILIES.values())
        found = f"{architectures or ''} (model_type {raw.get('model_type')!r})".strip()
        raise UserError(f"the architecture {found} is not supported; these are: {supported}")
    for option, allowed in _MUST_BE.items():
        if raw.get(option) is not None and raw[option] not in allowed:
            raise UserError(f"config.json sets {option} to {str(raw[option])[:80]}, which is not supported")
    if other_layers := set(raw.get("layer_types") or ()) - {"full_attention"}:
        raise UserError(f"config.json has layer_types {sorted(other_layers)}, which are not supported")

    raw = {**family.defaults, **raw}

    def read(name: str, kind: type, default: Any = None) -> Any:
        value = default if raw.get(name) is None else raw[name]
        try:
            value = msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise UserError(f"config.json has no valid {name}: {error}") from error
        if kind is not bool and value <= 0:
            raise UserError(f"config.json has no valid {name}: it must be above 0, not {value}")
        return value

    def switch(source: str | bool) -> bool:
        return source if isinstance(source, bool) else bool(read(source, bool, False))

    hidden_size, num_heads = read("hidden_size", int), read("num_attention_heads", int)
    max_positions = read("max_position_embeddings", int)
    rope = read_rope(raw, max_positions)
    config = ModelConfig(
        vocab_size=read("vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=read("intermediate_size", int),
        num_layers=read("num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=read("num_key_value_heads", int, num_heads),
        head_dim=read("head_dim", int, hidden_size // num_heads),
        norm_eps=read("rms_norm_eps", float),
        rope=rope,
        rope_interleaved=family.rope_interleaved,
        qk_norm=family.qk_norm,
        qkv_bias=switch(family.qkv_bias),
        out_bias=switch(family.out_bias),
        mlp_bias=switch(family.mlp_bias),
        tied_head=switch("tie_word_embeddings"),
        max_positions=rope.reach(max_positions),
        dtype="float16" if (raw.get("dtype") or raw.get("torch_dtype")) == "float16" else "bfloat16",
    )
    if config.num_heads % config.num_kv_heads or config.head_dim % 2:
        raise UserError("config.json needs an even head_dim, and num_key_value_heads that divides num_attention_heads")
    return config
