"""The paddle backend's kernel for `GroupedAttention`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtransfer import HostPool
from pdserve.engine.backends.mixer_kernels import KernelContext, MixerKernel
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.ops import rms_norm
from pdserve.engine.backends.paddle.paged_attention import AttentionLayer, PagedAttention, PoolLayout
from pdserve.engine.backends.paddle.pool import DevicePool, view_as_rows
from pdserve.engine.layers.grouped_attention import K_NORM, KV_SCALES, Q_NORM, SINKS, GroupedAttention
from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.mrope import rope_positions
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import ScheduledSequence, Step


class _Queries(NamedTuple):
    heads: Tensor  # [token, head, dim]
    gates: Tensor | None  # [token, head * dim]


class GroupedAttentionKernel(MixerKernel):
    def __init__(self, mixer: GroupedAttention, layers: list[Layer], context: KernelContext) -> None:
        self._mixer = mixer
        self._context = context
        self._num_heads = mixer.num_heads(context.shard)
        self._num_kv_heads = mixer.num_kv_heads(context.shard)
        self._rope_table = mixer.rope.table(mixer.head_dim, 0 if mixer.rope_axes else context.max_model_len)
        self._qk_norms = {
            layer.index: [layer.weights[norm.name] + mixer.qk_norm_offset for norm in (Q_NORM, K_NORM)]
            for layer in layers
            if mixer.qk_norm
        }
        self._layers = {
            layer.index: AttentionLayer(
                place=context.layout.place(layer.index),
                scales=layer.weights[KV_SCALES.name],
                sinks=layer.weights.get(SINKS.name),
            )
            for layer in layers
        }
        self._layout = PoolLayout(
            num_kv_heads=self._num_kv_heads,
            num_layers=context.layout.layers_per_block,
            block_size=context.block_size,
            head_dim=mixer.head_dim,
            window=mixer.window,
            blocks_per_page=context.layout.shape.window_blocks if mixer.window else 1,
        )

    def use_pool(self, pool: HostPool | DevicePool) -> None:
        self._rows = view_as_rows(pool, width=self._mixer.head_dim, fp8=self._context.fp8_kv)

    def plan(self, batch: Step) -> None:
        self._attention = PagedAttention(batch, self._rows, self._layout)
        for item in batch:
            if item.seal:
                self._attention.wipe_unused_slots(item)
        angles = np.concatenate([self._rope_rows(item) for item in batch])
        cos = angles[:, 0]
        sin = angles[:, 1]
        self._cos = self._for_each_head(np.hstack([cos, cos]))
        self._sin = self._for_each_head(np.hstack([-sin, sin]))

    def store(self, layer: int, projected: Tensor) -> _Queries:
        gates = None
        if self._mixer.output_gate:
            projected, gates = self._take_out_gates(projected)
        q_and_k_heads = [self._num_heads, self._num_kv_heads]
        heads = projected.reshape([projected.shape[0], -1, self._mixer.head_dim])
        qk, v = paddle.split(heads, [sum(q_and_k_heads), self._num_kv_heads], axis=1)
        if self._mixer.qk_norm:
            q, k = paddle.split(qk, q_and_k_heads, axis=1)
            q_norm, k_norm = self._qk_norms[layer]
            q = rms_norm(q, q_norm, self._context.norm_eps)
            k = rms_norm(k, k_norm, self._context.norm_eps)
            qk = paddle.concat([q, k], axis=1)
        q, k = paddle.split(self._rotate(qk), q_and_k_heads, axis=1)
        self._attention.store(paddle.concat([k, v], axis=1), self._layers[layer])
        return _Queries(q, gates)

    def run(self, layer: int, queries: _Queries) -> Tensor:
        outputs = self._attention.attend(queries.heads * self._mixer.scale, self._layers[layer])
        return outputs if queries.gates is None else outputs * paddle.nn.functional.sigmoid(queries.gates)

    def _rope_rows(self, item: ScheduledSequence) -> NDArray[np.float32]:
        mixer = self._mixer
        if mixer.rope_axes is None:
            return self._rope_table[item.start : item.end]
        positions = rope_positions(item, range(item.start, item.end))
        return mixer.rope.table_at(mixer.head_dim, positions[:, mixer.rope_axes])

    def _take_out_gates(self, projected: Tensor) -> tuple[Tensor, Tensor]:
        """Returns q, k and v side by side, and the gates."""
        num_tokens = projected.shape[0]
        gated_q, kv = paddle.split(projected, [2 * self._num_heads * self._mixer.head_dim, -1], axis=1)
        q, gates = paddle.split(gated_q.reshape([num_tokens, self._num_heads, -1]), 2, axis=2)
        return paddle.concat([q.reshape([num_tokens, -1]), kv], axis=1), gates.reshape([num_tokens, -1])

    def _for_each_head(self, values: NDArray[np.float32]) -> Tensor:
        """Repeats [token, dim] for the heads of q and k, since broadcasting is many times slower on a CPU."""
        repeated = values[:, None].repeat(self._num_heads + self._num_kv_heads, axis=1)
        return from_host(repeated).astype(self._rows.dtype)

    def _rotate(self, x: Tensor) -> Tensor:
        swapped_halves = paddle.roll(x, self._mixer.head_dim // 2, -1)
        return (x * self._cos).add_(swapped_halves.multiply_(self._sin))
