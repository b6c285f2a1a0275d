"""The cuda backend's kernel for `LatentAttention`. Decodes and short chunks are absorbed, and the rest is expanded."""

from dataclasses import dataclass

import numpy as np
import torch

from pdserve.engine.backends.cuda.inputs import Batch
from pdserve.engine.backends.cuda.latent_attention.absorbed import AbsorbedAttention
from pdserve.engine.backends.cuda.latent_attention.cache import norm_rope_and_store
from pdserve.engine.backends.cuda.latent_attention.expanded import ExpandedAttention, Segment
from pdserve.engine.backends.cuda.linear import norm_linear
from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext, CudaMixerKernel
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

# Each token of an absorbed chunk attends as a decode of its own. Up to this many cost less than expanding the context.
_MAX_ABSORBED_CHUNK = 64
# A chunk is absorbed only if its context is this many times as long, so that a step's short prompts share one pass.
_MIN_CONTEXT_RATIO = 4
# Besides a step's decodes and drafts, the absorbed form has room for this many tokens of chunks.
_ROOM_FOR_CHUNKS = 256


@dataclass(frozen=True, slots=True)
class _LayerState:
    weights: Weights
    kv_up: Tensor  # [head, nope_dim + value_dim, latent_dim]
    pages: Tensor  # A view of the pool, as [block, token, dim].
    scale: float | None  # If this is set, the view is uint8 and holds E4M3.


class LatentAttentionKernel(CudaMixerKernel):
    def __init__(self, mixer: LatentAttention, layers: list[Layer], context: CudaKernelContext) -> None:
        self._mixer = mixer
        self._layers = layers
        self._context = context
        self._inputs = context.inputs
        self._num_heads = mixer.num_heads(context.shard)
        self._rope_table = torch.from_numpy(mixer.rope.table(mixer.rope_dim, context.max_model_len)).cuda()
        for layer in layers:
            layer.weights[KV_UP.name].mul_(layer.weights[LATENT_NORM.name])

        max_rows = self._inputs.max_rows
        self._queries = torch.zeros(max_rows, self._num_heads, mixer.key_dim, dtype=context.dtype, device="cuda")
        outputs = self._queries.new_zeros(max_rows, self._num_heads, mixer.value_dim)
        self._flat_outputs = outputs.flatten(1)
        self._max_absorbed = self._inputs.max_samples + _ROOM_FOR_CHUNKS
        self._absorbed = AbsorbedAttention(
            mixer,
            queries=self._queries,
            outputs=outputs,
            buffer=self._inputs.buffer,
            max_decodes=self._max_absorbed,
            fp8_kv=context.fp8_kv,
        )
        self._expanded = ExpandedAttention(
            mixer, queries=self._queries, outputs=outputs, max_model_len=context.max_model_len
        )

    def use_pool(self, pool: Tensor) -> None:
        context = self._context
        typed_pool = pool if context.fp8_kv else pool.view(context.dtype)
        self._pool = typed_pool[:, 0].unflatten(-1, (context.block_size, self._mixer.cached_dim))
        self._states = {}
        for layer in self._layers:
            self._states[layer.index] = _LayerState(
                weights=layer.weights,
                kv_up=layer.weights[KV_UP.name].view(self._num_heads, -1, self._mixer.latent_dim),
                pages=self._pool[:, context.layout.place(layer.index).slot],
                scale=fp8_scale(layer.weights) if context.fp8_kv else None,
            )

    def plan(self, batch: Batch) -> None:
        for item in batch.step:
            if item.seal:
                last_block, first_unused_slot = divmod(item.end, self._context.block_size)
                self._pool[item.blocks[last_block], :, first_unused_slot:].zero_()

        num_absorbed = len(batch.decode_lengths)
        rows = [np.arange(num_absorbed, dtype=np.int32)]
        lengths = [batch.decode_lengths]
        table_offsets = [batch.decode_table_offsets]
        expanded_chunks = []
        for chunk in _chunks_of(batch):
            count = chunk.num_queries
            is_short = count <= _MAX_ABSORBED_CHUNK and count * _MIN_CONTEXT_RATIO <= chunk.num_keys
            if is_short and num_absorbed + count <= self._max_absorbed:
                rows.append(np.arange(chunk.first_row, chunk.first_row + count, dtype=np.int32))
                lengths.append(np.arange(chunk.num_keys - count + 1, chunk.num_keys + 1, dtype=np.int32))
                table_offsets.append(np.full(count, chunk.table_offset, np.int32))
                num_absorbed += count
            else:
                expanded_chunks.append(chunk)
        self._absorbed.plan(
            rows=np.concatenate(rows),
            lengths=np.concatenate(lengths),
            table_offsets=np.concatenate(table_offsets),
            pad_to=batch.max_decodes,
        )
        self._expanded.plan(expanded_chunks)

    def store(self, layer: int, projected: Projections) -> Tensor:
        state = self._states[layer]
        weights = state.weights
        q = projected.q
        if self._mixer.query_rank:
            q, _ = norm_linear(q.contiguous(), None, weights[Q_NORM.name], INNER_NORM_EPS, weights[Q_UP.name])
        norm_rope_and_store(
            q,
            projected.kv,
            positions=self._inputs.positions.device,
            slots=self._inputs.slots.device,
            rope_table=self._rope_table,
            latent_dim=self._mixer.latent_dim,
            eps=INNER_NORM_EPS,
            queries=self._queries,
            pages=state.pages,
            scale=state.scale,
        )
        return self._queries

    def run(self, layer: int, queries: Tensor) -> Tensor:
        state = self._states[layer]
        for form in (self._absorbed, self._expanded):
            form.run(kv_up=state.kv_up, pages=state.pages, scale=state.scale, block_tables=self._inputs.tables.blocks)
        return self._flat_outputs

    def warm_up(self, batch: Batch) -> None:
        (chunk,) = _chunks_of(batch)
        for with_flashinfer in (True, False):
            self._expanded.plan_warm_up(chunk, with_flashinfer=with_flashinfer)
            self.run(self._layers[0].index, self._queries)

    def plan_drafts(self, table_offsets: list[int], min_lengths: list[int]) -> None:
        self._absorbed.plan_drafts(table_offsets, min_lengths)
        self._expanded.plan([])

    def set_draft_positions(self, positions: Tensor) -> None:
        self._absorbed.set_draft_positions(positions)


def _chunks_of(batch: Batch) -> list[Segment]:
    chunks = []
    first_row = batch.first_chunk  # Each sequence before the chunks has one row.
    for index in range(batch.first_chunk, len(batch.step)):
        item = batch.step[index]
        chunk = Segment(
            first_row=first_row,
            num_queries=len(item.tokens),
            table_offset=batch.table_offsets[index],
            first_key=0,
            num_keys=item.end,
        )
        chunks.append(chunk)
        first_row += len(item.tokens)
    return chunks
