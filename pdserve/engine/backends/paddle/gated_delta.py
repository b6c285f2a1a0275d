"""The paddle backend's kernel for `GatedDelta`. It computes in FP32, and takes a chunk's tokens 64 at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtransfer import HostPool
from pdserve.engine.backends.mixer_kernels import KernelContext, MixerKernel
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.ops import rms_norm
from pdserve.engine.backends.paddle.pool import DevicePool
from pdserve.engine.backends.state_rows import StateRows
from pdserve.engine.layers.gated_delta import (
    A_LOG,
    CONV,
    DT_BIAS,
    L2_NORM_EPS,
    MAX_PENDING,
    OUTPUT_NORM,
    GatedDelta,
    Projections,
)
from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import Step

_TILE_TOKENS = 64


class _Span(NamedTuple):
    """Consecutive tokens of one sequence, with the states before and after them."""

    rows: range
    state_in: bytes
    state_out: bytes


@dataclass(frozen=True, slots=True)
class _SpanBatch:
    """Spans of one length, which run together."""

    rows: Tensor  # [span * token]
    blocks_in: NDArray[np.int32] | None  # [span, block], or None if the spans begin their sequences.
    blocks_out: NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class _LayerWeights:
    taps: list[Tensor]  # Each is [head, 1, q|k|v, dim].
    decay_rates: Tensor  # [head, 1]
    dt_bias: Tensor  # [head, 1]
    output_norm: Tensor


class GatedDeltaKernel(MixerKernel):
    def __init__(self, mixer: GatedDelta, layers: list[Layer], context: KernelContext) -> None:
        self._mixer = mixer
        self._context = context
        self._num_heads = mixer.num_value_heads(context.shard)
        self._state_rows = StateRows(context.layout)

        # These say where each value head's q, k, v and z are among the projection's heads.
        num_key_heads = mixer.num_key_heads(context.shard)
        heads = np.arange(self._num_heads)
        key_heads = heads // mixer.group_size
        qkv_heads = np.stack([key_heads, num_key_heads + key_heads, 2 * num_key_heads + heads], axis=1)
        self._qkv_heads = from_host(qkv_heads.ravel(), "int64")
        self._z_heads = from_host(2 * num_key_heads + self._num_heads + heads, "int64")
        self._weights = {layer.index: self._prepare_weights(layer) for layer in layers}

    def use_pool(self, pool: HostPool | DevicePool) -> None:
        width = self._mixer.head_dim
        if isinstance(pool, DevicePool):
            self._pool_rows = pool.blocks.view("float32").reshape([-1, width])
        else:
            self._pool_rows = paddle.from_dlpack(pool.array.view(np.float32).reshape(-1, width))

    def plan(self, batch: Step) -> None:
        """Each draft is a span of its own, which starts from the state that the span before it has written."""
        if len(to_wipe := self._state_rows.states_to_wipe(batch)):
            unused = self._locate(to_wipe, self._state_rows.unused_rows)
            paddle.scatter_(self._pool_rows, unused, paddle.zeros([unused.shape[0], self._mixer.head_dim], "float32"))

        spans_by_kind: dict[tuple[int, int, bool], list[_Span]] = {}
        first_row = 0
        for item in batch:
            state_in = item.state_in
            for depth, state_out in enumerate(item.states_out):
                length = 1 if depth else len(item.tokens) - item.drafts
                span = _Span(range(first_row, first_row + length), state_in, state_out)
                spans_by_kind.setdefault((depth, length, bool(state_in)), []).append(span)
                state_in = state_out
                first_row += length
        groups = [spans_by_kind[kind] for kind in sorted(spans_by_kind)]
        self._batches = [self._batch_spans(spans) for spans in groups]
        # The batches' outputs are joined in their own order, and this puts them back in the step's.
        output_rows = [row for spans in groups for span in spans for row in span.rows]
        self._step_order = from_host(np.argsort(output_rows), "int64")

    def store(self, layer: int, projected: Projections) -> Tensor:
        qkvz = projected.qkvz.contiguous().astype("float32")
        qkvz = qkvz.reshape([qkvz.shape[0], -1, self._mixer.head_dim])
        qkv = paddle.gather(qkvz, self._qkv_heads, axis=1)
        gates = projected.gates.contiguous().astype("float32")
        outputs = paddle.concat([self._advance(layer, batch, qkv, gates) for batch in self._batches])
        outputs = paddle.gather(outputs, self._step_order)
        outputs = rms_norm(outputs, self._weights[layer].output_norm, self._context.norm_eps)
        outputs.multiply_(paddle.nn.functional.silu(paddle.gather(qkvz, self._z_heads, axis=1)))
        own_outputs = outputs.flatten(1)[:, self._mixer.output_columns(self._context.shard)]
        return own_outputs.contiguous().astype(projected.qkvz.dtype)

    def run(self, layer: int, queries: Tensor) -> Tensor:
        return queries

    def _prepare_weights(self, layer: Layer) -> _LayerWeights:
        mixer = self._mixer
        by_head = layer.weights[CONV.name].reshape([-1, mixer.head_dim, mixer.conv_width])
        conv = paddle.gather(by_head, self._qkv_heads).reshape([-1, 1, 3, mixer.head_dim, mixer.conv_width])
        return _LayerWeights(
            taps=[tap.contiguous() for tap in conv.unbind(-1)],
            decay_rates=-layer.weights[A_LOG.name].exp().unsqueeze(-1),
            dt_bias=layer.weights[DT_BIAS.name].unsqueeze(-1),
            output_norm=layer.weights[OUTPUT_NORM.name],
        )

    def _advance(self, layer: int, batch: _SpanBatch, qkv: Tensor, gates: Tensor) -> Tensor:
        """Writes the spans' new states, and returns their outputs before the norm, as [span * token, head, dim]."""
        weights = self._weights[layer]
        dim = self._mixer.head_dim
        num_spans = len(batch.blocks_out)
        num_tokens = batch.rows.shape[0] // num_spans
        leading_axes = [num_spans, self._num_heads]
        state, history = self._read_states(layer, batch)

        qkv = paddle.gather(qkv, batch.rows).reshape([num_spans, num_tokens, self._num_heads, 3, dim])
        inputs = paddle.concat([history.reshape([*leading_axes, -1, 3, dim]), qkv.transpose([0, 2, 1, 3, 4])], axis=2)
        terms = [inputs[:, :, age : age + num_tokens] * tap for age, tap in enumerate(weights.taps)]
        queries, keys, values = paddle.nn.functional.silu(paddle.add_n(terms)).unbind(3)
        queries = _unit_length(queries).scale_(dim**-0.5)
        keys = _unit_length(keys)

        gates = paddle.gather(gates, batch.rows).reshape([num_spans, num_tokens, 2, self._num_heads])
        b, a = gates.transpose([2, 0, 3, 1]).unbind(0)
        betas = paddle.nn.functional.sigmoid(b)
        log_decays = weights.decay_rates * paddle.nn.functional.softplus(a + weights.dt_bias)

        outputs = []
        for start in range(0, num_tokens, _TILE_TOKENS):
            tile = [x[:, :, start : start + _TILE_TOKENS] for x in (queries, keys, values, betas, log_decays)]
            output, state = _apply_delta_rule(state, *tile)
            outputs.append(output)
        history = inputs[:, :, num_tokens:].reshape([*leading_axes, -1, dim])
        none_pending = paddle.zeros([*leading_axes, 2 * MAX_PENDING + 1, dim], "float32")
        new_rows = paddle.concat([state, history, none_pending], axis=2).reshape([-1, dim])
        paddle.scatter_(self._pool_rows, self._locate(batch.blocks_out, self._state_rows.of_layer(layer)), new_rows)
        return paddle.concat(outputs, axis=2).transpose([0, 2, 1, 3]).reshape([-1, self._num_heads, dim])

    def _read_states(self, layer: int, batch: _SpanBatch) -> tuple[Tensor, Tensor]:
        """Returns S and the convolution's last inputs, each as [span, head, row, dim]."""
        dim = self._mixer.head_dim
        shape = [len(batch.blocks_out), self._num_heads, self._mixer.state_rows, dim]
        if batch.blocks_in is None:
            states = paddle.zeros(shape, "float32")
        else:
            rows = self._locate(batch.blocks_in, self._state_rows.of_layer(layer))
            states = paddle.gather(self._pool_rows, rows).reshape(shape)
        matrix, history, keys, updates, scalars = paddle.split(states, [dim, -1, MAX_PENDING, MAX_PENDING, 1], axis=2)
        kept = scalars[:, :, :, :1].exp()
        return paddle.matmul(keys, updates, transpose_x=True).add_(matrix * kept), history

    def _locate(self, blocks: NDArray[np.int32], rows: range) -> Tensor:
        """Returns where in the pool these rows of each shard's state are, flattened from [span, shard, row]."""
        num_shards = self._state_rows.num_shards
        rows_per_block = self._state_rows.rows_per_block
        block_indices, rows_in_block = np.divmod(np.arange(rows.start, rows.stop), rows_per_block)
        parts = blocks[:, None, block_indices].astype(np.int64) * num_shards + np.arange(num_shards)[:, None]
        return from_host((parts * rows_per_block + rows_in_block).ravel())

    def _batch_spans(self, spans: list[_Span]) -> _SpanBatch:
        return _SpanBatch(
            rows=from_host([row for span in spans for row in span.rows], "int64"),
            blocks_in=self._state_rows.unpack([span.state_in for span in spans]) if spans[0].state_in else None,
            blocks_out=self._state_rows.unpack([span.state_out for span in spans]),
        )


def _unit_length(x: Tensor) -> Tensor:
    return x * (x * x).sum(-1, keepdim=True).scale_(bias=L2_NORM_EPS).rsqrt_()


def _apply_delta_rule(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs of a tile of tokens, and the state after it. All tensors begin with [span, head].

    Each token adds outer(key, update) to the state. Its update depends linearly on those of the tokens before it, so
    the updates of a whole tile are the solution of one triangular system.
    """
    log_kept = log_decays.cumsum(-1).unsqueeze(-1)
    betas = betas.unsqueeze(-1)
    kept = log_kept.exp()  # How much of the first state is left at each token.
    # This is how much of each token's update is left at each later token.
    pair_decays = paddle.tril((log_kept - log_kept.transpose([0, 1, 3, 2])).clip(max=0).exp())

    updates = betas * (values - kept * paddle.matmul(keys, state))
    if keys.shape[2] > 1:
        overlaps = betas * pair_decays * paddle.matmul(keys, keys, transpose_y=True)
        updates = paddle.linalg.triangular_solve(overlaps, updates, upper=False, unitriangular=True)
    scores = pair_decays * paddle.matmul(queries, keys, transpose_y=True)
    outputs = kept * paddle.matmul(queries, state) + paddle.matmul(scores, updates)
    decayed_keys = keys * (log_kept[:, :, -1:] - log_kept).exp()
    return outputs, paddle.matmul(decayed_keys, updates, transpose_x=True).add_(state * kept[:, :, -1:])
