"""The paddle backend's kernel for `GroupedAttention`."""

import numpy as np
from numpy.typing import NDArray

from kvtransfer import HostPool
from pdserve.engine.backends.mixer_kernels import KernelContext, MixerKernel
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.ops import rms_norm
from pdserve.engine.backends.paddle.paged_attention import LayerPage, PagedAttention, PoolLayout
from pdserve.engine.backends.paddle.pool import DevicePool, view_as_rows
from pdserve.engine.layers.grouped_attention import K_NORM, KV_SCALES, Q_NORM, GroupedAttention
from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import Step


class GroupedAttentionKernel(MixerKernel):
    def __init__(self, mixer: GroupedAttention, layers: list[Layer], context: KernelContext) -> None:
        self._mixer = mixer
        self._context = context
        self._num_heads = mixer.num_heads(context.shard)
        self._num_kv_heads = mixer.num_kv_heads(context.shard)
        self._rope_table = mixer.rope.table(mixer.head_dim, context.max_model_len)
        self._weights = {layer.index: layer.weights for layer in layers}
        self._pages = {
            layer.index: LayerPage(context.layout.place(layer.index).slot, layer.weights[KV_SCALES.name])
            for layer in layers
        }
        self._layout = PoolLayout(
            num_kv_heads=self._num_kv_heads,
            num_layers=context.layout.layers_per_block,
            block_size=context.block_size,
            head_dim=mixer.head_dim,
        )

    def use_pool(self, pool: HostPool | DevicePool) -> None:
        self._rows = view_as_rows(pool, width=self._mixer.head_dim, fp8=self._context.fp8_kv)

    def plan(self, batch: Step) -> None:
        self._attention = PagedAttention(batch, self._rows, self._layout)
        for item in batch:
            if item.seal:
                self._attention.wipe_unused_slots(item)
        angles = np.concatenate([self._rope_table[item.start : item.end] for item in batch])
        cos = angles[:, 0]
        sin = angles[:, 1]
        self._cos = self._for_each_head(np.hstack([cos, cos]))
        self._sin = self._for_each_head(np.hstack([-sin, sin]))

    def store(self, layer: int, projected: Tensor) -> Tensor:
        q_and_k_heads = [self._num_heads, self._num_kv_heads]
        heads = projected.reshape([projected.shape[0], -1, self._mixer.head_dim])
        qk, v = paddle.split(heads, [sum(q_and_k_heads), self._num_kv_heads], axis=1)
        if self._mixer.qk_norm:
            q, k = paddle.split(qk, q_and_k_heads, axis=1)
            q = rms_norm(q, self._weights[layer][Q_NORM.name], self._context.norm_eps)
            k = rms_norm(k, self._weights[layer][K_NORM.name], self._context.norm_eps)
            qk = paddle.concat([q, k], axis=1)
        q, k = paddle.split(self._rotate(qk), q_and_k_heads, axis=1)
        self._attention.store(paddle.concat([k, v], axis=1), self._pages[layer])
        return q

    def run(self, layer: int, queries: Tensor) -> Tensor:
        return self._attention.attend(queries, self._pages[layer])

    def _for_each_head(self, values: NDArray[np.float32]) -> Tensor:
        """Repeats [token, dim] for the heads of q and k, since broadcasting is many times slower on a CPU."""
        repeated = values[:, None].repeat(self._num_heads + self._num_kv_heads, axis=1)
        return from_host(repeated).astype(self._rows.dtype)

    def _rotate(self, x: Tensor) -> Tensor:
        swapped_halves = paddle.roll(x, self._mixer.head_dim // 2, -1)
        return (x * self._cos).add_(swapped_halves.multiply_(self._sin))
