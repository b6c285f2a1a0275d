"""The paddle backend's kernel for `LatentAttention`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvtransfer import HostPool
from pdserve.common.arithmetic import round_up
from pdserve.engine.backends.mixer_kernels import KernelContext, MixerKernel
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.ops import apply_linear, rms_norm
from pdserve.engine.backends.paddle.pool import DevicePool, view_as_rows
from pdserve.engine.layers.latent_attention import (
    INNER_NORM_EPS,
    KV_UP,
    LATENT_NORM,
    Q_NORM,
    Q_UP,
    LatentAttention,
    Projections,
    fp8_scale,
)
from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.layers.weights import Weights
from pdserve.engine.step import ScheduledSequence, Step

# A tile of this many queries keeps its scores small, and skips most of what the causal mask hides.
_TILE_QUERIES = 64
# Heads are expanded a few at a time, so that their keys and values stay within this many values, or those of one head.
_MAX_EXPANDED_VALUES = 1 << 24


@dataclass(frozen=True, slots=True)
class _LayerState:
    weights: Weights
    key_matrices: Tensor  # [head, nope_dim, latent_dim]
    value_matrices: Tensor  # [head, value_dim, latent_dim]
    first_row: int  # Where its page begins among a block's rows.
    scale: float


@dataclass(frozen=True, slots=True)
class _Span:
    """One sequence's part of a step."""

    queries: slice  # Rows among those of its run.
    key_rows: Tensor  # The pool's rows for the first layer.


@dataclass(frozen=True, slots=True)
class _Run:
    """Neighbouring sequences that attend in the same form. Absorbed ones share their multiplications by the weights."""

    is_absorbed: bool
    first_token: int
    spans: list[_Span]

    @property
    def num_tokens(self) -> int:
        return int(self.spans[-1].queries.stop) if self.spans else 0


class LatentAttentionKernel(MixerKernel):
    def __init__(self, mixer: LatentAttention, layers: list[Layer], context: KernelContext) -> None:
        self._mixer = mixer
        self._context = context
        self._num_heads = mixer.num_heads(context.shard)
        self._rope_table = mixer.rope.table(mixer.rope_dim, context.max_model_len)
        self._unit_gain = paddle.ones_like(layers[0].weights[LATENT_NORM.name])
        self._states = {}
        for layer in layers:
            kv_up = layer.weights[KV_UP.name] * layer.weights[LATENT_NORM.name]
            kv_up = kv_up.reshape([self._num_heads, -1, mixer.latent_dim])
            key_matrices, value_matrices = paddle.split(kv_up, [mixer.nope_dim, mixer.value_dim], axis=1)
            self._states[layer.index] = _LayerState(
                weights=layer.weights,
                key_matrices=key_matrices,
                value_matrices=value_matrices,
                first_row=context.layout.place(layer.index).slot * context.block_size,
                scale=fp8_scale(layer.weights),
            )

    def use_pool(self, pool: HostPool | DevicePool) -> None:
        self._rows = view_as_rows(pool, width=self._mixer.cached_dim, fp8=self._context.fp8_kv)
        is_future = np.triu(np.ones((_TILE_QUERIES, _TILE_QUERIES), bool), 1)
        self._causal_mask = from_host(np.where(is_future, -np.inf, 0), np.float32).astype(self._rows.dtype)

    def plan(self, batch: Step) -> None:
        self._runs: list[_Run] = []
        written_rows = []
        num_tokens = 0
        for item in batch:
            if item.seal:
                self._wipe_unused_slots(item)
            key_rows = self._pool_rows(item, np.arange(item.end))
            written_rows.append(key_rows[item.start :])
            is_absorbed = self._is_cheaper_absorbed(item)
            if not self._runs or self._runs[-1].is_absorbed != is_absorbed:
                self._runs.append(_Run(is_absorbed=is_absorbed, first_token=num_tokens, spans=[]))
            run = self._runs[-1]
            run.spans.append(_Span(slice(run.num_tokens, run.num_tokens + len(item.tokens)), from_host(key_rows)))
            num_tokens += len(item.tokens)
        self._written_rows = from_host(np.concatenate(written_rows))

        angles = np.concatenate([self._rope_table[item.start : item.end] for item in batch])
        # Each head's query and the one key get a copy, since broadcasting is many times slower on a CPU.
        cos, sin = angles[:, :, None].repeat(self._num_heads + 1, axis=2).swapaxes(0, 1)
        self._cos = from_host(np.concatenate([cos, cos], axis=-1)).astype(self._rows.dtype)
        self._sin = from_host(np.concatenate([-sin, sin], axis=-1)).astype(self._rows.dtype)

    def store(self, layer: int, projected: Projections) -> Tensor:
        """Returns the scaled queries, as [head, token, dim]."""
        mixer = self._mixer
        state = self._states[layer]
        latent, k_rope = paddle.split(projected.kv, [mixer.latent_dim, mixer.rope_dim], axis=1)
        q = projected.q
        if mixer.query_rank:
            q = apply_linear(rms_norm(q, state.weights[Q_NORM.name], INNER_NORM_EPS), state.weights[Q_UP.name])
        q_rope, q_nope = paddle.split(q.reshape([-1, self._num_heads, mixer.key_dim]), [mixer.rope_dim, -1], axis=2)

        unrotated = paddle.concat([q_rope, k_rope.unsqueeze(1)], axis=1)
        swapped_halves = paddle.roll(unrotated, mixer.rope_dim // 2, -1)
        rotated = (unrotated * self._cos).add_(swapped_halves.multiply_(self._sin))
        q_rope, k_rope = paddle.split(rotated, [self._num_heads, 1], axis=1)

        latent = rms_norm(latent, self._unit_gain, INNER_NORM_EPS)
        cached = paddle.concat([latent, k_rope.squeeze(1)], axis=1).reshape([-1, 1, 1, mixer.cached_dim])
        self._rows.store(self._written_rows + state.first_row, cached, (state.scale,))
        return paddle.concat([q_rope, q_nope], axis=2).scale_(mixer.softmax_scale).transpose([1, 0, 2])

    def run(self, layer: int, queries: Tensor) -> Tensor:
        state = self._states[layer]
        outputs = []
        for run in self._runs:
            run_queries = queries[:, run.first_token : run.first_token + run.num_tokens]
            if run.is_absorbed:
                outputs.append(self._attend_absorbed(run_queries, run.spans, state))
            else:
                outputs += [self._attend_expanded(run_queries[:, span.queries], span, state) for span in run.spans]
        return _join(outputs, axis=1).transpose([1, 0, 2]).reshape([queries.shape[1], -1])

    def _is_cheaper_absorbed(self, item: ScheduledSequence) -> bool:
        """Compares the multiplications for one head."""
        mixer = self._mixer
        projection = mixer.latent_dim * (mixer.nope_dim + mixer.value_dim)
        pairs = len(item.tokens) * item.end
        absorbed = len(item.tokens) * projection + pairs * (mixer.cached_dim + mixer.latent_dim)
        expanded = item.end * projection + pairs * (mixer.key_dim + mixer.value_dim)
        return len(item.tokens) == 1 or absorbed < expanded

    def _pool_rows(self, item: ScheduledSequence, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The pool has a row for each block, layer and token. This returns those of the first layer."""
        block_size = self._context.block_size
        blocks = np.asarray(item.blocks, np.int64)[positions // block_size]
        return np.asarray(blocks * self._context.layout.layers_per_block * block_size + positions % block_size)

    def _wipe_unused_slots(self, item: ScheduledSequence) -> None:
        rows = self._pool_rows(item, np.arange(item.end, round_up(item.end, self._context.block_size)))
        self._rows.wipe(np.concatenate([rows + state.first_row for state in self._states.values()]))

    def _attend_absorbed(self, queries: Tensor, spans: list[_Span], state: _LayerState) -> Tensor:
        q_rope, q_nope = paddle.split(queries, [self._mixer.rope_dim, -1], axis=2)
        absorbed = paddle.concat([paddle.matmul(q_nope, state.key_matrices), q_rope], axis=2)
        outputs = []
        for span in spans:
            cached = self._rows.gather(span.key_rows + state.first_row, state.scale)
            # The rotated parts go along as values too, since cutting them off the result copies less.
            outputs.append(self._attend(absorbed[:, span.queries], keys=cached, values=cached))
        latents = _join(outputs, axis=1)[:, :, : self._mixer.latent_dim]
        return paddle.matmul(latents, state.value_matrices, transpose_y=True)

    def _attend_expanded(self, queries: Tensor, span: _Span, state: _LayerState) -> Tensor:
        mixer = self._mixer
        cached = self._rows.gather(span.key_rows + state.first_row, state.scale)
        latents, k_rope = paddle.split(cached, [mixer.latent_dim, -1], axis=1)
        heads_at_once = max(1, _MAX_EXPANDED_VALUES // (len(cached) * (mixer.key_dim + mixer.value_dim)))
        outputs = []
        for first_head in range(0, self._num_heads, heads_at_once):
            heads = slice(first_head, first_head + heads_at_once)
            k_nope = paddle.matmul(latents, state.key_matrices[heads], transpose_y=True)
            keys = paddle.concat([paddle.stack([k_rope] * len(k_nope)), k_nope], axis=2)
            values = paddle.matmul(latents, state.value_matrices[heads], transpose_y=True)
            outputs.append(self._attend(queries[heads], keys=keys, values=values))
        return _join(outputs, axis=0)

    def _attend(self, queries: Tensor, *, keys: Tensor, values: Tensor) -> Tensor:
        """Takes [head, token, dim]. The queries are the last tokens. Keys and values may lack the axis of heads."""
        num_queries = queries.shape[1]
        num_earlier_keys = keys.shape[-2] - num_queries
        outputs = []
        for start in range(0, num_queries, _TILE_QUERIES):
            size = min(_TILE_QUERIES, num_queries - start)
            num_keys = num_earlier_keys + start + size
            scores = paddle.matmul(queries[:, start : start + size], keys[..., :num_keys, :], transpose_y=True)
            if size > 1:
                scores[:, :, -size:] += self._causal_mask[:size, :size]
            outputs.append(paddle.matmul(paddle.nn.functional.softmax(scores), values[..., :num_keys, :]))
        return _join(outputs, axis=1)


def _join(parts: list[Tensor], *, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else paddle.concat(parts, axis=axis)
