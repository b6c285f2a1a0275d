"""Grouped-query attention with rotary position embeddings, over every earlier token or over a sliding window."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pdserve.common.errors import UserError
from pdserve.common.identity import set_fields
from pdserve.engine.cache.groups import Full, LayerCache, Window
from pdserve.engine.layers.layer import MIXER_NORM, HiddenState, Layer
from pdserve.engine.layers.mrope import RopeAxes
from pdserve.engine.layers.ops import Ops, Tensor, project_output
from pdserve.engine.layers.rope import Rope
from pdserve.engine.layers.weights import (
    WHOLE,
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
SINKS = TensorTarget("sinks")
KV_SCALES = KVScalesTarget("kv_scales")

# Keys of config.json that would change the result, with the values under which they do not.
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "rope_interleaved": (False,),
    "dual_chunk_attention_config": (),
}
_FULL = "full_attention"
_SLIDING = "sliding_attention"

# For each layer, the size of its window, or None if it has full attention.
Windows = list[int | None]


@dataclass(frozen=True)
class GroupedAttention:
    """A kernel's `store` takes q, k and v side by side. It norms and rotates q and k, caches k and v, and returns q.
    With an output gate, each head of q is followed by its gate, which the kernel's `run` applies.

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
    qk_norm_offset: float = 0.0  # This is added to the weights of the norms of q and k.
    output_gate: bool = False  # Each head's output is multiplied by the sigmoid of a gate, which q_proj computes.
    window: int | None = None  # How many tokens a query attends to, its own included.
    sinks: bool = False  # Each head has a learned score, which takes its share of the softmax and has no value.
    softmax_scale: float | None = None  # The factor on the scores, if it is not 1 / sqrt(head_dim).
    rope_axes: RopeAxes | None = None  # This is set with M-RoPE.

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
        total_gates = self.total_heads if self.output_gate else 0
        return (2 * self.total_heads + 2 * self.total_kv_heads + total_gates) * self.head_dim * self.hidden_size

    @property
    def scale(self) -> float:
        return self.softmax_scale or float(self.head_dim**-0.5)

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
        retention = Window(self.window) if self.window else Full()
        return LayerCache(shards=kv_heads, values_per_shard=2 * self.head_dim, retention=retention)

    def weights(self, shard: Shard) -> list[WeightMap]:
        # Backends know one form of RoPE. Other forms become a reordering of each head's rows, which is the same for
        # q and k and so changes none of their dot products.
        rope_order = self.rope.permutation(self.head_dim, interleaved=self.rope_interleaved)
        maps = [
            *self._query_projection(shard, rope_order),
            *self._projection("k_proj", shard, num_heads=self.total_kv_heads, permutation=rope_order),
            *self._projection("v_proj", shard, num_heads=self.total_kv_heads, permutation=None),
        ]
        if self.qk_norm:
            maps.append(whole_tensor("self_attn.q_norm.weight", (self.head_dim,), Q_NORM, permutation=rope_order))
            maps.append(whole_tensor("self_attn.k_norm.weight", (self.head_dim,), K_NORM, permutation=rope_order))
        if self.sinks:
            rows = shard.part(self.total_heads)
            maps.append(WeightMap("self_attn.sinks", (self.total_heads,), SINKS, rows=rows, columns=WHOLE))
        out_shape = (self.hidden_size, self.total_heads * self.head_dim)
        maps += row_parallel("self_attn.o_proj", _OUT, shape=out_shape, shard=shard, has_bias=self.out_bias)
        maps.append(whole_tensor("self_attn", (), KV_SCALES))
        return maps

    def fill_cache(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> None:
        self._project_and_store(ops, layer, x, residual)

    def forward(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None, *, sampled_only: bool) -> HiddenState:
        queries, residual = self._project_and_store(ops, layer, x, residual)
        x = ops.run_mixer(layer.index, queries)
        return project_output(ops, x, layer.weights[_OUT.name], residual, sampled_only=sampled_only)

    def _project_and_store(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the queries and the new residual."""
        qkv, residual = ops.norm_linear(x, residual, layer.weights[MIXER_NORM.name], layer.weights[_QKV.name])
        return ops.store(layer.index, qkv), residual

    def _query_projection(self, shard: Shard, rope_order: tuple[int, ...] | None) -> list[WeightMap]:
        if not self.output_gate:
            return self._projection("q_proj", shard, num_heads=self.total_heads, permutation=rope_order)
        # A gate counts as one more head. Its rows keep their order, which is that of the values.
        gate_order = range(self.head_dim, 2 * self.head_dim)
        permutation = (*rope_order, *gate_order) if rope_order else None
        return self._projection("q_proj", shard, num_heads=2 * self.total_heads, permutation=permutation)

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


def _refuse_windows(options: Options, num_layers: int) -> Windows:
    options.require({"use_sliding_window": (False,)})
    return full_attention_only(options, num_layers)


def full_attention_only(options: Options, num_layers: int) -> Windows:
    _read_layer_types(options, supported={_FULL})
    return [None] * num_layers


def windows_by_layer_type(options: Options, *, is_sliding_by_default: list[bool]) -> Windows:
    """Gives `sliding_window` to the layers that `layer_types` says, or to the family's own choice without that key."""
    is_sliding = is_sliding_by_default
    if layer_types := _read_layer_types(options, supported={_FULL, _SLIDING}):
        if len(layer_types) != len(is_sliding):
            raise UserError(f"config.json has {len(layer_types)} layer_types for {len(is_sliding)} layers")
        is_sliding = [layer_type == _SLIDING for layer_type in layer_types]
    return [options.count("sliding_window") if sliding else None for sliding in is_sliding]


def _read_layer_types(options: Options, *, supported: set[str]) -> list[str]:
    layer_types: list[str] = options.read("layer_types", list[str], [])
    if others := set(layer_types) - supported:
        raise UserError(f"config.json has layer_types {sorted(others)}, which are not supported")
    return layer_types


@dataclass(frozen=True)
class GroupedAttentionReader:
    """Reads config.json for a family whose layers have the same grouped attention, apart from their windows."""

    # Each of these three is a fixed value, or the name of the key that sets it.
    qkv_bias: str | bool = False
    out_bias: str | bool = False
    qk_norm: str | bool = False
    qk_norm_offset: float = 0.0
    rope_interleaved: bool = False
    output_gate: bool = False
    sinks: bool = False
    # Takes the number of layers as its last argument.
    read_windows: Callable[[Options, int], Windows] = _refuse_windows

    def __call__(self, options: Options, rope: Rope, num_layers: int) -> list[GroupedAttention]:
        attention = self.read_layer(options, rope)
        context_length = rope.context_length(options.count("max_position_embeddings"))
        # A window that covers the whole context is full attention, whose cache can be reused from any block.
        return [
            replace(attention, window=window) if window and window < context_length else attention
            for window in self.read_windows(options, num_layers)
        ]

    def read_layer(self, options: Options, rope: Rope) -> GroupedAttention:
        """Returns the attention of a layer that has no window."""
        options.require(_MUST_BE)
        hidden_size = options.count("hidden_size")
        num_heads = options.count("num_attention_heads")
        return GroupedAttention(
            hidden_size=hidden_size,
            total_heads=num_heads,
            total_kv_heads=options.count("num_key_value_heads", num_heads),
            head_dim=options.count("head_dim", hidden_size // num_heads),
            rope=rope,
            rope_interleaved=self.rope_interleaved,
            qk_norm=options.switch(self.qk_norm),
            qkv_bias=options.switch(self.qkv_bias),
            out_bias=options.switch(self.out_bias),
            qk_norm_offset=self.qk_norm_offset,
            output_gate=self.output_gate,
            sinks=self.sinks,
        )
