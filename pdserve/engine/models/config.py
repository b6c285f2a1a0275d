"""Reads a checkpoint's config.json into the decoder's shapes and switches. What we can't run exactly is refused."""

from dataclasses import dataclass, field, replace
from typing import Any

from pdserve.common.errors import UserError
from pdserve.common.identity import identify, set_fields
from pdserve.engine.cache.groups import CacheGroup, Full, LayerCache
from pdserve.engine.layers.moe import MoEConfig
from pdserve.engine.layers.rope import Rope, read_rope
from pdserve.engine.models.families import FAMILIES
from pdserve.engine.models.families.base import Family, PredictorNames
from pdserve.engine.models.options import Options
from pdserve.engine.models.shard import Shard

# The fields that cannot change a token's logits. Every other field is part of the model's identity.
_NOT_OF_THE_TEXT = ("max_positions", "dtype", "unused_prefixes", "predictor", "predicts", "shard")


@dataclass(frozen=True)
class ModelSpec:
    """The fields describe the whole model. `num_heads`, `num_kv_heads` and `block_shape` are those of `shard`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    total_heads: int
    total_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    rope_interleaved: bool
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied_head: bool
    mixture: MoEConfig | None
    max_positions: int
    dtype: str  # the 16-bit type that suits the checkpoint
    unused_prefixes: tuple[str, ...]  # of tensors that a checkpoint may have and we don't run
    predictor: PredictorNames | None  # if the model has a layer for multi-token prediction
    predicts: bool = False  # whether that layer runs, and blocks hold its KV
    shard: Shard = field(default=Shard())
    # Give a new field the default under which models run as before, and their identities stay as they are.

    def digest(self) -> str:
        """Covers all that decides the text, given the weights."""
        fields = set_fields(self, without=_NOT_OF_THE_TEXT)
        return identify("model config", fields | {"rope": self.rope.describe()})

    def sharded(self, shard: Shard) -> "ModelSpec":
        if shard.expert_parallel and not self.mixture:
            raise UserError("--enable-expert-parallel needs a mixture of experts, and this model is dense")
        if obstacle := self._undivided(shard):
            sizes = [n for n in range(1, self.total_heads + 1) if not self._undivided(replace(shard, size=n))]
            raise UserError(
                f"--tensor-parallel-size {shard.size} does not divide this model's {obstacle}; "
                f"these sizes work: {', '.join(map(str, sizes))}"
            )
        return replace(self, shard=shard)

    @property
    def num_heads(self) -> int:
        return self.total_heads // self.shard.size

    @property
    def num_kv_heads(self) -> int:
        return max(1, self.total_kv_heads // self.shard.size)

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Returns this rank's layers, grouped by what they cache."""
        kv_heads = range(self.total_kv_heads)[self.shard.part(self.total_kv_heads)]
        cache = LayerCache(shards=kv_heads, values_per_shard=2 * self.head_dim, retention=Full())
        return (CacheGroup(layers=tuple(range(self.num_layers + self.predicts)), cache=cache),)

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        """[kv_head, layer, k|v, token, dim]: a block is one run of bytes, and so is any range of its heads."""
        return (self.num_kv_heads, self.num_layers + self.predicts, 2, block_size, self.head_dim)

    @property
    def attention_share(self) -> float:
        """The arithmetic of attending to one earlier token, as a share of one token's matrix products."""
        q = self.total_heads * self.head_dim
        kv = self.total_kv_heads * self.head_dim
        mlp = 3.0 * self.intermediate_size
        if mixture := self.mixture:  # Only the router and the experts that a token takes count.
            sparse = mixture.num_experts + 3 * mixture.width * (mixture.top_k + mixture.num_shared)
            mlp += (sparse - mlp) * len(mixture.layers) / self.num_layers
        return 2 * q / (self.hidden_size * (2 * q + 2 * kv + mlp))

    def _undivided(self, shard: Shard) -> str | None:
        """Names what cannot be cut into `shard.size` equal parts, if there is such a thing."""
        counts = {"{} attention heads": self.total_heads}
        mixture = self.mixture
        if shard.size % self.total_kv_heads:  # Otherwise each is replicated.
            counts["{} KV heads"] = self.total_kv_heads
        if not mixture or len(mixture.layers) < self.num_layers:
            counts["MLP width of {}"] = self.intermediate_size
        if mixture:
            if shard.expert_parallel:
                counts["{} experts"] = mixture.num_experts
            else:
                counts["expert width of {}"] = mixture.width
            counts["shared experts' width of {}"] = mixture.num_shared * mixture.width
        return next((what.format(count) for what, count in counts.items() if count % shard.size), None)


# Options that change the result in any family, with the values under which they don't.
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
}


def read_config(raw: dict[str, Any]) -> ModelSpec:
    family = _find_family(raw)
    raw = {**family.defaults, **raw}
    options = Options(raw)
    options.require(_MUST_BE | family.must_be)
    if other_layers := set(options.read("layer_types", list[str], [])) - {"full_attention"}:
        raise UserError(f"config.json has layer_types {sorted(other_layers)}, which are not supported")

    hidden_size = options.count("hidden_size")
    num_heads = options.count("num_attention_heads")
    num_layers = options.count("num_hidden_layers")
    max_positions = options.count("max_position_embeddings")
    rope = read_rope(raw, max_positions)
    # Elsewhere transformers disregards the key or fails on it, so what its author meant is unknown.
    if rope.partial_rotary_factor != 1 and "partial_rotary_factor" not in family.defaults:
        raise UserError(f"config.json sets partial_rotary_factor, which is not supported for {raw['model_type']}")
    num_predictors = options.index("num_nextn_predict_layers", 1)
    drafts = range(num_layers, num_layers + max(1, num_predictors))
    config = ModelSpec(
        vocab_size=options.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=options.count("intermediate_size"),
        num_layers=num_layers,
        total_heads=num_heads,
        total_kv_heads=options.count("num_key_value_heads", num_heads),
        head_dim=options.count("head_dim", hidden_size // num_heads),
        norm_eps=options.amount("rms_norm_eps"),
        rope=rope,
        rope_interleaved=family.rope_interleaved,
        qk_norm=options.switch(family.qk_norm),
        qkv_bias=options.switch(family.qkv_bias),
        out_bias=options.switch(family.out_bias),
        mlp_bias=options.switch(family.mlp_bias),
        tied_head=options.switch("tie_word_embeddings"),
        mixture=family.read_mixture(options, num_layers) if family.read_mixture else None,
        max_positions=rope.reach(max_positions),
        dtype="float16" if (raw.get("dtype") or raw.get("torch_dtype")) == "float16" else "bfloat16",
        unused_prefixes=tuple(map(family.draft_prefix.format, drafts)) if family.draft_prefix else (),
        predictor=family.predictor if num_predictors else None,
    )
    if config.total_heads % config.total_kv_heads or config.head_dim % 2:
        raise UserError("config.json needs an even head_dim, and num_key_value_heads that divides num_attention_heads")
    if (rotated := rope.rotated(config.head_dim)) % 2 or not rotated:
        raise UserError(f"config.json's partial_rotary_factor must leave a head whole pairs to rotate, not {rotated}")
    return config


def _find_family(raw: dict[str, Any]) -> Family:
    family = next((known for known in FAMILIES if known.model_type == raw.get("model_type")), None)
    architectures = Options(raw).read("architectures", list[str], [])
    if family is None or any(name not in family.architectures for name in architectures):
        supported = ", ".join(known.architectures[0] for known in FAMILIES)
        found = f"{', '.join(architectures)} (model_type {raw.get('model_type')!r})".strip()
        raise UserError(f"the architecture {found} is not supported; these are: {supported}")
    return family
