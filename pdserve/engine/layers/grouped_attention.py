"""Grouped-query attention with rotary position embeddings, over every earlier token."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pdserve.common.errors import UserError
from pdserve.common.identity import set_fields
from pdserve.engine.cache.groups import Full, LayerCache
from pdserve.engine.layers.layer import MIXER_NORM, HiddenState, Layer
from pdserve.engine.layers.ops import Ops, Tensor, row_parallel_linear
from pdserve.engine.layers.rope import Rope
from pdserve.engine.layers.weights import (
    KVScalesTarget,
    LinearTarget,
    TensorTarget,
    WeightMap,
    column_parallel,
    row_parallel,
    whole_tensor,
)
from pdserve.engine.models.options import Options
from pdserve.engine.models.shard import Shard

_QKV = LinearTarget("qkv")
_OUT = LinearTarget("out")
# The backends' kernels use these parameters.
Q_NORM = TensorTarget("q_norm")
K_NORM = TensorTarget("k_norm")
KV_SCALES = KVScalesTarget("kv_scales")

# Keys of config.json that would change the result, with the values under which they do not.
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "dual_chunk_attention_config": (),
}


@dataclass(frozen=True)
class GroupedAttention:
    """A kernel's `store` takes q, k and v side by side. It norms and rotates q and k, caches k and v, and returns q.

    One KV head's page in a block is [k|v, token, dim].

    The names of the fields are hashed into the model's identity. Give a new field the default under which models run
    as they did before, and their identities stay the same.
    """

    kind: ClassVar[str] = "grouped_attention"

    hidden_size: int
    total_heads: int
    total_kv_heads: int
    head_dim: int
    rope: Rope
    rope_interleaved: bool
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool

    def __post_init__(self) -> None:
        if self.total_heads % self.total_kv_heads or self.head_dim % 2:
            raise UserError(
                "config.json needs an even head_dim, and num_key_value_heads that divides num_attention_heads"
            )
        rotary_dim = self.rope.rotary_dim(self.head_dim)
        if rotary_dim == 0 or rotary_dim % 2:
            raise UserError(
                f"config.json's partial_rotary_factor must leave a head whole pairs to rotate, not {rotary_dim}"
            )

    @property
    def num_weights(self) -> int:
        return 2 * (self.total_heads + self.total_kv_heads) * self.head_dim * self.hidden_size

    @property
    def multiplies_per_pair(self) -> int:
        return 2 * self.total_heads * self.head_dim

    def num_heads(self, shard: Shard) -> int:
        return self.total_heads // shard.size

    def num_kv_heads(self, shard: Shard) -> int:
        return len(shard.indices(self.total_kv_heads))

    def describe(self) -> dict[str, Any]:
        return set_fields(self) | {"rope": self.rope.describe()}

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        sizes = {f"{self.total_heads} attention heads": self.total_heads}
        kv_heads_are_replicated = shard.size % self.total_kv_heads == 0
        if not kv_heads_are_replicated:
            sizes[f"{self.total_kv_heads} KV heads"] = self.total_kv_heads
        return sizes

    def cache(self, shard: Shard) -> LayerCache:
        kv_heads = shard.indices(self.total_kv_heads)
        return LayerCache(shards=kv_heads, values_per_shard=2 * self.head_dim, retention=Full())

    def weights(self, shard: Shard) -> list[WeightMap]:
        # Backends know one form of RoPE. Other forms become a reordering of each head's rows, which is the same for
        # q and k and so changes none of their dot products.
        rope_order = self.rope.permutation(self.head_dim, interleaved=self.rope_interleaved)
        maps = [
            *self._projection("q_proj", shard, num_heads=self.total_heads, permutation=rope_order),
            *self._projection("k_proj", shard, num_heads=self.total_kv_heads, permutation=rope_order),
            *self._projection("v_proj", shard, num_heads=self.total_kv_heads, permutation=None),
        ]
        if self.qk_norm:
            maps.append(whole_tensor("self_attn.q_norm.weight", (self.head_dim,), Q_NORM, permutation=rope_order))
            maps.append(whole_tensor("self_attn.k_norm.weight", (self.head_dim,), K_NORM, permutation=rope_order))
        out_shape = (self.hidden_size, self.total_heads * self.head_dim)
        maps += row_parallel("self_attn.o_proj", _OUT, shape=out_shape, shard=shard, has_bias=self.out_bias)
        maps.append(whole_tensor("self_attn", (), KV_SCALES))
        return maps

    def fill_cache(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> None:
        self._project_and_store(ops, layer, x, residual)

    def forward(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None, *, sampled_only: bool) -> HiddenState:
        queries, residual = self._project_and_store(ops, layer, x, residual)
        x = ops.run_mixer(layer.index, queries)
        if sampled_only:
            x = ops.sampled_rows(x)
            residual = ops.sampled_rows(residual)
        return row_parallel_linear(ops, x, layer.weights[_OUT.name], residual)

    def _project_and_store(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the queries and the new residual."""
        qkv, residual = ops.norm_linear(x, residual, layer.weights[MIXER_NORM.name], layer.weights[_QKV.name])
        return ops.store(layer.index, qkv), residual

    def _projection(
        self, module: str, shard: Shard, *, num_heads: int, permutation: tuple[int, ...] | None
    ) -> list[WeightMap]:
        return column_parallel(
            f"self_attn.{module}",
            _QKV,
            shape=(num_heads * self.head_dim, self.hidden_size),
            rows=shard.part(num_heads, unit=self.head_dim),
            has_bias=self.qkv_bias,
            permutation=permutation,
        )


@dataclass(frozen=True)
class GroupedAttentionReader:
    """Reads config.json for a family that has the same grouped attention in every layer."""

    # Each of these three is a fixed value, or the name of the key that sets it.
    qkv_bias: str | bool = False
    out_bias: str | bool = False
    qk_norm: str | bool = False
    rope_interleaved: bool = False

    def __call__(self, options: Options, rope: Rope, num_layers: int) -> list[GroupedAttention]:
        options.require(_MUST_BE)
        other_layer_types = set(options.read("layer_types", list[str], [])) - {"full_attention"}
        if other_layer_types:
            raise UserError(f"config.json has layer_types {sorted(other_layer_types)}, which are not supported")
        hidden_size = options.count("hidden_size")
        num_heads = options.count("num_attention_heads")
        attention = GroupedAttention(
            hidden_size=hidden_size,
            total_heads=num_heads,
            total_kv_heads=options.count("num_key_value_heads", num_heads),
            head_dim=options.count("head_dim", hidden_size // num_heads),
            rope=rope,
            rope_interleaved=self.rope_interleaved,
            qk_norm=options.switch(self.qk_norm),
            qkv_bias=options.switch(self.qkv_bias),
            out_bias=options.switch(self.out_bias),
        )
        return [attention] * num_layers
