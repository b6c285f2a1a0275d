"""The cuda backend's kernel for `GroupedAttention`. Only chunks of full attention go to FlashInfer, not to Triton."""

import numpy as np
import torch

from pdserve.engine.backends.cuda import decode_attention, kernels
from pdserve.engine.backends.cuda.attention_layer import AttentionBuffers, AttentionLayer, ChunkRunner
from pdserve.engine.backends.cuda.chunk_attention import WindowedChunks
from pdserve.engine.backends.cuda.decode_attention import SPLIT_END_WORD, SPLIT_WORDS, max_kv_splits, plan_kv_splits
from pdserve.engine.backends.cuda.flashinfer_chunks import FlashInferChunks
from pdserve.engine.backends.cuda.inputs import Batch
from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext, CudaMixerKernel
from pdserve.engine.backends.cuda.staging import upload_arrays
from pdserve.engine.layers.grouped_attention import K_NORM, KV_SCALES, Q_NORM, SINKS, GroupedAttention
from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.mrope import TIME
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import ScheduledSequence


class GroupedAttentionKernel(CudaMixerKernel):
    def __init__(self, mixer: GroupedAttention, layers: list[Layer], context: CudaKernelContext) -> None:
        self._mixer = mixer
        self._layers = layers
        self._context = context
        self._inputs = context.inputs
        self._num_kv_heads = mixer.num_kv_heads(context.shard)
        self._rope_table = torch.from_numpy(mixer.rope.table(mixer.head_dim, context.max_model_len)).cuda()
        self._rope_axes = None
        if mixer.rope_axes:
            unrotated_pairs = (TIME,) * (mixer.head_dim // 2 - len(mixer.rope_axes))
            self._rope_axes = torch.tensor(mixer.rope_axes + unrotated_pairs, dtype=torch.int32).cuda()

        num_heads = mixer.num_heads(context.shard)
        shape = (self._inputs.max_rows, num_heads, mixer.head_dim)
        self._buffers = AttentionBuffers(
            queries=context.workspace("queries", shape, context.dtype),
            gates=context.workspace("gates", shape, context.dtype) if mixer.output_gate else None,
            outputs=context.workspace("outputs", shape, context.dtype),
        )
        self._flat_outputs = self._buffers.outputs.flatten(1)
        # `Inputs.slots` are those of full attention. A windowed layer looks its own up, in each row's block table.
        self._row_table_offsets = self._inputs.buffer.add(self._inputs.max_rows) if mixer.window else None

        max_sequences = self._inputs.max_samples
        self._kv_splits = self._inputs.buffer.add(max_kv_splits(max_sequences, self._num_kv_heads) * SPLIT_WORDS)
        self._scratch = decode_attention.make_scratch(
            max_decodes=max_sequences,
            num_heads=num_heads,
            num_kv_heads=self._num_kv_heads,
            head_dim=mixer.head_dim,
            device=self._rope_table.device,
        )
        self._max_decodes = 0

        chunks_class = WindowedChunks if mixer.window else FlashInferChunks
        self._chunks = chunks_class(mixer, context, self._buffers)
        self._run_chunks: ChunkRunner | None = None

    def use_pool(self, pool: Tensor) -> None:
        context = self._context
        typed_pool = pool if context.fp8_kv else pool.view(context.dtype)
        self._pool = typed_pool.unflatten(-1, (2, context.block_size, self._mixer.head_dim))
        self._views = {layer.index: self._view_layer(layer) for layer in self._layers}

    def plan(self, batch: Batch) -> None:
        for item in batch.step:
            if item.seal:
                self._wipe_unused_slots(item)

        self._max_decodes = batch.max_decodes
        if batch.max_decodes:
            splits = plan_kv_splits(
                batch.decode_lengths, batch.decode_table_offsets, self._num_kv_heads, window=self._mixer.window
            )
            self._kv_splits.put(splits.ravel(), pad_to=self._num_launched_splits() * SPLIT_WORDS)

        has_chunks = batch.first_chunk < len(batch.step)
        self._run_chunks = self._chunks.plan(batch) if has_chunks else None
        if self._row_table_offsets:
            offsets = batch.decode_table_offsets
            if has_chunks:
                offsets = np.array(batch.table_offsets, np.int32).repeat([len(item.tokens) for item in batch.step])
            self._row_table_offsets.put(offsets)

    def store(self, layer: int, projected: Tensor) -> Tensor:
        view = self._views[layer]
        rope_positions = self._inputs.rope_positions
        kernels.rope_and_store(
            projected,
            self._inputs.positions.device,
            self._inputs.slots.device,
            self._rope_table,
            view.qk_norms,
            self._buffers.queries,
            view.keys,
            self._context.norm_eps,
            view.scales,
            gates=self._buffers.gates,
            tables=(view.block_tables, self._row_table_offsets.device) if self._row_table_offsets else None,
            mrope=(rope_positions.device, self._rope_axes) if rope_positions else None,
        )
        return self._buffers.queries

    def run(self, layer: int, queries: Tensor) -> Tensor:
        view = self._views[layer]
        if self._max_decodes:
            decode_attention.attend(
                queries,
                keys=view.keys,
                block_tables=view.block_tables,
                kv_splits=self._kv_splits.device,
                num_splits=self._num_launched_splits(),
                scratch=self._scratch,
                out=self._buffers.outputs,
                scales=view.scales,
                softmax_scale=self._mixer.softmax_scale,
                sinks=view.sinks,
                gates=self._buffers.gates,
            )
        if self._run_chunks:
            self._run_chunks(view)
        return self._flat_outputs

    def warm_up(self, batch: Batch) -> None:
        self._chunks.warm_up(batch, self._views[self._layers[0].index])

    def plan_drafts(self, table_offsets: list[int], min_lengths: list[int]) -> None:
        """The splits are planned for the shortest lengths, and each decode's last split then grows with it."""
        assert not self._mixer.window, "no family has an MTP layer with a window"
        self._max_decodes = len(min_lengths)
        self._run_chunks = None
        splits = plan_kv_splits(np.array(min_lengths, np.int32), np.array(table_offsets, np.int32), self._num_kv_heads)
        padded_splits = np.zeros(self._num_launched_splits() * SPLIT_WORDS, np.int32)
        padded_splits[: splits.size] = splits.ravel()
        splits_per_decode = np.bincount(splits[:, 0])
        last_splits = splits_per_decode.cumsum() - 1
        sent_splits, self._last_splits = upload_arrays(padded_splits, last_splits, like=self._rope_table)
        self._kv_splits.device[: len(sent_splits)].copy_(sent_splits)
        self._split_ends = self._kv_splits.device[SPLIT_END_WORD::SPLIT_WORDS]

    def set_draft_positions(self, positions: Tensor) -> None:
        self._split_ends[self._last_splits] = positions + 1

    def _num_launched_splits(self) -> int:
        return max_kv_splits(self._max_decodes, self._num_kv_heads, window=self._mixer.window)

    def _view_layer(self, layer: Layer) -> AttentionLayer:
        place = self._context.layout.place(layer.index)
        tables = self._inputs.tables
        q_norm = layer.weights.get(Q_NORM.name)
        k_norm = layer.weights.get(K_NORM.name)
        if offset := self._mixer.qk_norm_offset:
            # In 16 bits, the sum would lose most of a small weight.
            q_norm = layer.weights[Q_NORM.name].float() + offset
            k_norm = layer.weights[K_NORM.name].float() + offset
        return AttentionLayer(
            keys=self._pool[:, :, place.slot, 0],
            values=self._pool[:, :, place.slot, 1],
            block_tables=tables.window_blocks[place.block] if self._mixer.window else tables.blocks,
            scales=layer.weights[KV_SCALES.name] if self._context.fp8_kv else None,
            qk_norms=(q_norm, k_norm),
            sinks=layer.weights.get(SINKS.name),
        )

    def _wipe_unused_slots(self, item: ScheduledSequence) -> None:
        last_page, first_unused_slot = divmod(item.end, self._context.block_size)
        table = item.window_blocks if self._mixer.window else item.blocks
        blocks_per_page = self._context.layout.shape.window_blocks if self._mixer.window else 1
        for block in table[last_page * blocks_per_page : (last_page + 1) * blocks_per_page]:
            self._pool[block, :, :, :, first_unused_slot:].zero_()
