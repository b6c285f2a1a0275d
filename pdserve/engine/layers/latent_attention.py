"""Multi-head latent attention (MLA), which DeepSeek introduced.

All heads' keys and values are linear functions of one small vector for each token, the *latent*. Each key also has a
rotated part, which all heads share. Only those two are cached, and a kernel can attend in either of two forms:

- *Expanded*: it computes the keys and values from the latents. That is cheaper if many queries read each key.
- *Absorbed*: it multiplies the queries by the keys' matrix instead, attends to the latents themselves, and applies the
  values' matrix to the result. That is cheaper for few queries.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pdserve.common.errors import UserError
from pdserve.common.identity import set_fields
from pdserve.engine.cache.groups import Full, LayerCache
from pdserve.engine.layers.layer import MIXER_NORM, HiddenState, Layer
from pdserve.engine.layers.ops import Ops, Tensor, project_output
from pdserve.engine.layers.rope import Rope, YarnRope
from pdserve.engine.layers.weights import (
    WHOLE,
    DequantizedTarget,
    KVScalesTarget,
    LinearTarget,
    TensorTarget,
    WeightMap,
    Weights,
    column_parallel,
    row_parallel,
    whole_tensor,
)
from pdserve.engine.models.options import Count, Options
from pdserve.engine.models.shard import Shard

_Q = LinearTarget("q")
# Some quantized checkpoints leave this matrix in 16 bits, and it then runs by itself.
_KV = LinearTarget("kv", joins=_Q.name)
_OUT = LinearTarget("out")
_KV_SCALES = KVScalesTarget("kv_scales")
# The backends' kernels use these parameters.
Q_NORM = TensorTarget("q_norm")
Q_UP = LinearTarget("q_up")
LATENT_NORM = TensorTarget("latent_norm")
KV_UP = DequantizedTarget("kv_up")  # [head * (nope_dim + value_dim), latent_dim]

# The two inner norms have this epsilon whatever rms_norm_eps says, both in transformers and in DeepSeek's own code.
INNER_NORM_EPS = 1e-6

# Keys of config.json that would change the result, with the values under which they do not.
_MUST_BE: dict[str, tuple[Any, ...]] = {
    # These two describe DeepSeek-V3.2's indexer, which picks the keys that a query may see.
    "index_topk": (),
    "index_head_dim": (),
    "llama_4_scaling": (),
    "sliding_window": (),
    "use_mla": (True,),
}


class Projections(NamedTuple):
    """Each has a row for each token, and may be a view of wider rows."""

    q: Tensor  # The queries, or their low-rank form.
    kv: Tensor  # [latent | the keys' rotated part]


@dataclass(frozen=True)
class LatentAttention:
    """A kernel's `store` takes `Projections`. It norms, projects and rotates them, and caches `kv`.

    A page in a block is [token, latent | rotated part]. A head's query is [rotated part | other part].

    A kernel folds the weight of the latent's norm into `KV_UP`. Cached latents therefore have an RMS of 1 in every
    layer, which suits FP8 without calibration.

    The names of the fields are hashed into the model's identity, so they cannot be renamed.
    """

    kind: ClassVar[str] = "latent_attention"

    hidden_size: int
    total_heads: int
    query_rank: int | None  # None if one matrix makes the queries.
    latent_dim: int
    rope_dim: int  # The rotated part of a query or a key.
    nope_dim: int  # Their other part, which has no position embedding.
    value_dim: int
    rope: Rope
    rope_interleaved: bool
    has_bias: bool

    @property
    def key_dim(self) -> int:
        return self.rope_dim + self.nope_dim

    @property
    def cached_dim(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def softmax_scale(self) -> float:
        return float(self.key_dim**-0.5 * self.rope.score_factor())

    @property
    def num_weights(self) -> int:
        query_width = self.total_heads * self.key_dim
        if self.query_rank:
            query_weights = self.query_rank * (self.hidden_size + query_width)
        else:
            query_weights = self.hidden_size * query_width
        kv_up_weights = self.latent_dim * self.total_heads * (self.nope_dim + self.value_dim)
        out_weights = self.total_heads * self.value_dim * self.hidden_size
        return query_weights + self.hidden_size * self.cached_dim + kv_up_weights + out_weights

    @property
    def multiplies_per_pair(self) -> int:
        """This counts the expanded form, in which prompts are computed."""
        return self.total_heads * (self.key_dim + self.value_dim)

    def num_heads(self, shard: Shard) -> int:
        return self.total_heads // shard.size

    def describe(self) -> dict[str, Any]:
        return set_fields(self) | {"kind": self.kind, "rope": self.rope.describe()}

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        return {f"{self.total_heads} attention heads": self.total_heads}

    def cache(self, shard: Shard) -> LayerCache:
        """Every rank's heads need the whole latent, so each rank computes and stores it."""
        return LayerCache(shards=range(1), values_per_shard=self.cached_dim, retention=Full())

    def weights(self, shard: Shard) -> list[WeightMap]:
        # Backends know one form of RoPE, so the interleaved form becomes a reordering of rows, as in grouped attention.
        rope_order = self.rope.permutation(self.rope_dim, interleaved=self.rope_interleaved) or range(self.rope_dim)
        query_order = (*(self.nope_dim + row for row in rope_order), *range(self.nope_dim))
        cached_order = (*range(self.latent_dim), *(self.latent_dim + row for row in rope_order))
        kv_dim = self.nope_dim + self.value_dim
        out_shape = (self.hidden_size, self.total_heads * self.value_dim)
        return [
            *self._query_weights(shard, query_order),
            *self._input_weights("kv_a_proj_with_mqa", _KV, num_outputs=self.cached_dim, permutation=cached_order),
            whole_tensor("self_attn.kv_a_layernorm.weight", (self.latent_dim,), LATENT_NORM),
            WeightMap(
                "self_attn.kv_b_proj.weight",
                (self.total_heads * kv_dim, self.latent_dim),
                KV_UP,
                rows=shard.part(self.total_heads, unit=kv_dim),
                columns=WHOLE,
            ),
            *row_parallel("self_attn.o_proj", _OUT, shape=out_shape, shard=shard, has_bias=self.has_bias),
            whole_tensor("self_attn", (), _KV_SCALES),
        ]

    def fill_cache(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> None:
        self._project_and_store(ops, layer, x, residual)

    def forward(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None, *, sampled_only: bool) -> HiddenState:
        queries, residual = self._project_and_store(ops, layer, x, residual)
        x = ops.run_mixer(layer.index, queries)
        return project_output(ops, x, layer.weights[_OUT.name], residual, sampled_only=sampled_only)

    def _project_and_store(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the queries and the new residual."""
        norm = layer.weights[MIXER_NORM.name]
        q, residual = ops.norm_linear(x, residual, norm, layer.weights[_Q.name])
        if _KV.name in layer.weights:
            kv, residual = ops.norm_linear(residual, None, norm, layer.weights[_KV.name])
        else:
            kv = q[:, -self.cached_dim :]
            q = q[:, : -self.cached_dim]
        return ops.store(layer.index, Projections(q=q, kv=kv)), residual

    def _query_weights(self, shard: Shard, query_order: tuple[int, ...]) -> list[WeightMap]:
        heads = column_parallel(
            "self_attn.q_b_proj" if self.query_rank else "self_attn.q_proj",
            Q_UP if self.query_rank else _Q,
            shape=(self.total_heads * self.key_dim, self.query_rank or self.hidden_size),
            rows=shard.part(self.total_heads, unit=self.key_dim),
            has_bias=False,
            permutation=query_order,
        )
        if not self.query_rank:
            return heads
        norm = whole_tensor("self_attn.q_a_layernorm.weight", (self.query_rank,), Q_NORM)
        return [*self._input_weights("q_a_proj", _Q, num_outputs=self.query_rank, permutation=None), norm, *heads]

    def _input_weights(
        self, module: str, target: LinearTarget, *, num_outputs: int, permutation: tuple[int, ...] | None
    ) -> list[WeightMap]:
        return column_parallel(
            f"self_attn.{module}",
            target,
            shape=(num_outputs, self.hidden_size),
            rows=WHOLE,
            has_bias=self.has_bias,
            permutation=permutation,
        )


def fp8_scale(weights: Weights) -> float:
    """Returns what a layer's cached rows are divided by in FP8.

    A checkpoint's scale above 1 keeps the rotated part from saturating. One below 1 might saturate the latent.
    """
    key_scale, _ = weights[_KV_SCALES.name]
    return max(1.0, float(key_scale))


def read_latent_attention(options: Options, rope: Rope, num_layers: int) -> list[LatentAttention]:
    """Reads config.json for a family that has the same latent attention in every layer."""
    num_heads = options.count("num_attention_heads")
    options.require(_MUST_BE | {"num_key_value_heads": (num_heads,)})
    _check_yarn(rope)
    attention = LatentAttention(
        hidden_size=options.count("hidden_size"),
        total_heads=num_heads,
        query_rank=options.optional("q_lora_rank", Count),
        latent_dim=options.count("kv_lora_rank"),
        rope_dim=options.count("qk_rope_head_dim"),
        nope_dim=options.count("qk_nope_head_dim"),
        value_dim=options.count("v_head_dim"),
        rope=rope,
        rope_interleaved=options.switch("rope_interleave"),
        has_bias=options.switch("attention_bias"),
    )
    if attention.rope_dim % 2 or attention.latent_dim % 2:
        raise UserError("config.json needs an even qk_rope_head_dim and an even kv_lora_rank")
    if attention.has_bias and not attention.query_rank:
        options.refuse("attention_bias", " without q_lora_rank")
    return [attention] * num_layers


def _check_yarn(rope: Rope) -> None:
    """transformers uses the two mscales only as a pair, whereas DeepSeek's own code gives each a default."""
    if not isinstance(rope, YarnRope):
        return
    both_agree = bool(rope.mscale) if rope.mscale_all_dim else rope.mscale in (0, 1)
    if not both_agree:
        raise UserError(
            "config.json gives only one of YaRN's mscale and mscale_all_dim, which transformers and DeepSeek's own "
            "code read differently. Give both"
        )
