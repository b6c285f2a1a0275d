"""The gated delta rule: a recurrent mixer, which sums all earlier tokens up in one matrix S for each value head.

A token's query, key and value each pass a short causal convolution and a SiLU. The query and the key are then scaled
to unit length, and the query also by 1 / sqrt(head_dim). With S as [key dim, value dim], the token does this:

    S = exp(-exp(A_log) * softplus(a + dt_bias)) * S
    S = S + outer(key, sigmoid(b) * (value - key @ S))
    output = rms_norm(query @ S) * silu(z)

Several neighbouring value heads may share the query and the key of one *key head*.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

from pdserve.common.errors import UserError
from pdserve.common.identity import set_fields
from pdserve.engine.cache.groups import LayerCache, State
from pdserve.engine.layers.layer import MIXER_NORM, HiddenState, Layer
from pdserve.engine.layers.ops import Ops, Tensor, project_output
from pdserve.engine.layers.weights import WHOLE, LinearTarget, TensorTarget, WeightMap, row_parallel, whole_tensor
from pdserve.engine.models.shard import Shard

L2_NORM_EPS = 1e-6
MAX_PENDING = 3

_QKVZ = LinearTarget("qkvz")
# Quantized checkpoints leave this small layer as it is, because its errors would add up in the state.
_GATES = LinearTarget("gates", quantizable=False, joins=_QKVZ.name)
_OUT = LinearTarget("out")
# The backends' kernels use these parameters.
CONV = TensorTarget("conv", wide=True)  # [channel, 1, tap], with the channels of q, k and v, and the oldest tap first.
A_LOG = TensorTarget("a_log", wide=True)
DT_BIAS = TensorTarget("dt_bias", wide=True)
OUTPUT_NORM = TensorTarget("output_norm", wide=True)


class Projections(NamedTuple):
    """What a kernel's `store` takes. Both are [token, width], and may be views of one tensor."""

    qkvz: Tensor  # All of the rank's queries, then its keys, its values and its z.
    gates: Tensor  # The b of each value head, and then the a of each.


@dataclass(frozen=True)
class GatedDelta:
    """A kernel's `store` advances the states. That gives the tokens' outputs too, so there is nothing left to `run`.

    A value head's state is `state_rows` rows of `head_dim` values, in this order:

    - A matrix M of `head_dim` rows.
    - The convolution's last inputs as [token, q|k|v], from the oldest token on. Each value head has its own copy of
      those of its key head, so that it can be updated in place without regard to any other head.
    - `MAX_PENDING` keys, and then as many updates, of *pending* tokens. Unused rows are zeros.
    - A row that begins with `log_kept` and the number of pending tokens, and is otherwise zeros.

    S is exp(log_kept) * M + keys.T @ updates. So a decode can add its token to the pending ones and leave M as it is,
    which saves a third of its memory traffic. A kernel must read pending tokens, but need not leave any.
    """

    kind: ClassVar[str] = "gated_delta"

    hidden_size: int
    total_key_heads: int
    total_value_heads: int
    head_dim: int
    conv_width: int
    total_shards: int  # The heads are divided as the KV heads of the model's full attention are.
    interleaved: bool  # Whether the checkpoint has two input projections, each ordered by key head, instead of four.

    def __post_init__(self) -> None:
        if self.total_value_heads % self.total_key_heads:
            raise UserError("config.json needs a linear_num_key_heads that divides linear_num_value_heads")
        if self.total_key_heads % self.total_shards:
            raise UserError("config.json needs a num_key_value_heads that divides linear_num_key_heads")

    @property
    def num_weights(self) -> int:
        heads = 2 * self.total_key_heads + 3 * self.total_value_heads
        return (heads * self.head_dim + 2 * self.total_value_heads) * self.hidden_size

    @property
    def multiplies_per_pair(self) -> int:
        return 0

    @property
    def group_size(self) -> int:
        """The number of value heads for each key head."""
        return self.total_value_heads // self.total_key_heads

    @property
    def heads_per_shard(self) -> int:
        return self.total_value_heads // self.total_shards

    @property
    def state_rows(self) -> int:
        return self.head_dim + 3 * (self.conv_width - 1) + 2 * MAX_PENDING + 1

    def num_value_heads(self, shard: Shard) -> int:
        return len(shard.indices(self.total_shards)) * self.heads_per_shard

    def num_key_heads(self, shard: Shard) -> int:
        return self.num_value_heads(shard) // self.group_size

    def describe(self) -> dict[str, Any]:
        return set_fields(self)

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        width = self.total_value_heads * self.head_dim
        return {f"recurrent layers' width of {width}": width}

    def cache(self, shard: Shard) -> LayerCache:
        return LayerCache(
            shards=shard.indices(self.total_shards),
            values_per_shard=self.heads_per_shard * self.state_rows * self.head_dim,
            retention=State(row_values=self.head_dim),
        )

    def weights(self, shard: Shard) -> list[WeightMap]:
        key_width = self.total_key_heads * self.head_dim
        value_width = self.total_value_heads * self.head_dim
        qkv_widths = [key_width, key_width, value_width]
        heads = [self.total_value_heads]
        if self.interleaved:
            maps = [
                self._interleaved_map("in_proj_qkvz", _QKVZ, shard, widths=[*qkv_widths, value_width]),
                self._interleaved_map("in_proj_ba", _GATES, shard, widths=2 * heads),
            ]
        else:
            inputs = (self.hidden_size,)
            maps = [
                *self._section_maps("in_proj_qkv.weight", _QKVZ, shard, widths=qkv_widths, row_shape=inputs),
                *self._section_maps("in_proj_z.weight", _QKVZ, shard, widths=[value_width], row_shape=inputs),
                *self._section_maps("in_proj_b.weight", _GATES, shard, widths=heads, row_shape=inputs),
                *self._section_maps("in_proj_a.weight", _GATES, shard, widths=heads, row_shape=inputs),
            ]
        maps += [
            *self._section_maps("conv1d.weight", CONV, shard, widths=qkv_widths, row_shape=(1, self.conv_width)),
            *self._section_maps("A_log", A_LOG, shard, widths=heads, row_shape=()),
            *self._section_maps("dt_bias", DT_BIAS, shard, widths=heads, row_shape=()),
            whole_tensor("norm.weight", (self.head_dim,), OUTPUT_NORM),
            *row_parallel("out_proj", _OUT, shape=(self.hidden_size, value_width), shard=shard, has_bias=False),
        ]
        return [weight_map.under("linear_attn") for weight_map in maps]

    def fill_cache(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> None:
        self._project_and_store(ops, layer, x, residual)

    def forward(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None, *, sampled_only: bool) -> HiddenState:
        x, residual = self._project_and_store(ops, layer, x, residual)
        return project_output(ops, x, layer.weights[_OUT.name], residual, sampled_only=sampled_only)

    def output_columns(self, shard: Shard) -> slice:
        """Returns the part of its heads' outputs that a rank's `store` returns.

        That is all of them, unless several ranks share a shard. Each then projects only its own part.
        """
        ranks_per_shard = max(1, shard.size // self.total_shards)
        within_shard = Shard(rank=shard.rank % ranks_per_shard, size=ranks_per_shard)
        return within_shard.part(self.num_value_heads(shard) * self.head_dim)

    def _project_and_store(self, ops: Ops, layer: Layer, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the heads' outputs and the new residual."""
        norm = layer.weights[MIXER_NORM.name]
        projected, residual = ops.norm_linear(x, residual, norm, layer.weights[_QKVZ.name])
        if _GATES.name in layer.weights:
            gates, residual = ops.norm_linear(residual, None, norm, layer.weights[_GATES.name])
            projections = Projections(qkvz=projected, gates=gates)
        else:
            num_gates = 2 * layer.weights[A_LOG.name].shape[0]
            projections = Projections(qkvz=projected[:, :-num_gates], gates=projected[:, -num_gates:])
        return ops.store(layer.index, projections), residual

    def _section_maps(
        self,
        name: str,
        target: LinearTarget | TensorTarget,
        shard: Shard,
        *,
        widths: list[int],
        row_shape: tuple[int, ...],
    ) -> list[WeightMap]:
        """Maps a tensor whose rows are sections of these widths, such as q, k and v. A rank has a part of each."""
        maps = []
        for start, end in pairwise([0, *accumulate(widths)]):
            part = shard.part(self.total_shards, unit=(end - start) // self.total_shards)
            rows = slice(start + part.start, start + part.stop)
            maps.append(WeightMap(name, (sum(widths), *row_shape), target, rows=rows, columns=WHOLE))
        return maps

    def _interleaved_map(self, module: str, target: LinearTarget, shard: Shard, *, widths: list[int]) -> WeightMap:
        """Maps a matrix that has a piece of each section for one key head after another, and sorts it by section."""
        piece_starts = [0, *accumulate(width // self.total_key_heads for width in widths)]
        rows_per_head = piece_starts[-1]
        permutation = tuple(
            head * rows_per_head + row
            for start, end in pairwise(piece_starts)
            for head in range(self.num_key_heads(shard))
            for row in range(start, end)
        )
        rows = shard.part(self.total_shards, unit=sum(widths) // self.total_shards)
        shape = (sum(widths), self.hidden_size)
        return WeightMap(f"{module}.weight", shape, target, rows=rows, columns=WHOLE, permutation=permutation)
