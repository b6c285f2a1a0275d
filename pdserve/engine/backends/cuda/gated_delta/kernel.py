"""The cuda backend's kernel for `GatedDelta`. All of its work is in `store`, so it makes no gap in any CUDA graph."""

import torch

from pdserve.engine.backends.cuda.gated_delta.chunks import run_long_sequences
from pdserve.engine.backends.cuda.gated_delta.decodes import run_short_sequences
from pdserve.engine.backends.cuda.gated_delta.heads import LayerTensors, Sizes
from pdserve.engine.backends.cuda.gated_delta.table import make_table, max_table_words
from pdserve.engine.backends.cuda.inputs import Batch
from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext, CudaMixerKernel
from pdserve.engine.backends.cuda.staging import upload_arrays
from pdserve.engine.backends.state_rows import StateRows
from pdserve.engine.layers.gated_delta import A_LOG, CONV, DT_BIAS, OUTPUT_NORM, GatedDelta, Projections
from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import MAX_DRAFTS


class GatedDeltaKernel(CudaMixerKernel):
    def __init__(self, mixer: GatedDelta, layers: list[Layer], context: CudaKernelContext) -> None:
        self._layers = layers
        self._state_rows = StateRows(context.layout)
        self._sizes = Sizes(
            key_heads=mixer.num_key_heads(context.shard),
            value_heads=mixer.num_value_heads(context.shard),
            dim=mixer.head_dim,
            conv_width=mixer.conv_width,
            state_rows=mixer.state_rows,
            num_shards=self._state_rows.num_shards,
            rows_per_block=self._state_rows.rows_per_block,
            state_blocks=self._state_rows.num_blocks,
            norm_eps=context.norm_eps,
        )
        inputs = context.inputs
        self._max_sequences = inputs.max_samples
        # No kernel writes a graph's padding rows, so this is not made anew: they might then hold NaN.
        width = self._sizes.value_heads * mixer.head_dim
        self._outputs = torch.zeros(inputs.max_rows, width, dtype=context.dtype, device="cuda")
        self._own_columns = mixer.output_columns(context.shard)

        # The table is not among the staged vectors, because most steps use and upload only a small part of it.
        table_words = max_table_words(
            max_rows=inputs.max_rows,
            max_sequences=inputs.max_samples,
            max_drafts=MAX_DRAFTS,
            state_blocks=self._state_rows.num_blocks,
        )
        self._host_table = torch.zeros(table_words, dtype=torch.int32, pin_memory=True)
        self._table = torch.zeros(table_words, dtype=torch.int32, device="cuda")
        self._has_chunks = False

    def use_pool(self, pool: Tensor) -> None:
        rows = pool.flatten(2).view(torch.float32).unflatten(-1, (-1, self._sizes.dim))
        self._unused_rows = rows[:, :, self._sizes.rows_per_block - len(self._state_rows.unused_rows) :]
        self._tensors = {
            layer.index: LayerTensors(
                pool=rows,
                first_state_row=self._state_rows.of_layer(layer.index).start,
                conv=layer.weights[CONV.name].flatten(1).T.contiguous(),
                a_log=layer.weights[A_LOG.name],
                dt_bias=layer.weights[DT_BIAS.name],
                output_norm=layer.weights[OUTPUT_NORM.name],
            )
            for layer in self._layers
        }

    def plan(self, batch: Batch) -> None:
        if len(to_wipe := self._state_rows.states_to_wipe(batch.step)):
            (last_blocks,) = upload_arrays(to_wipe[:, -1], like=self._table)
            self._unused_rows.index_fill_(0, last_blocks.long(), 0)
        # The empty batch for which a piecewise graph is captured has no decodes, and stands for steps with chunks.
        self._has_chunks = batch.first_chunk < len(batch.step) or not batch.max_decodes
        table = make_table(batch.step, state_blocks=self._sizes.state_blocks, all_short=not self._has_chunks)
        host_table = self._host_table[: len(table)]
        host_table.numpy()[:] = table
        self._table[: len(table)].copy_(host_table, non_blocking=True)

    def store(self, layer: int, projected: Projections) -> Tensor:
        tensors = self._tensors[layer]
        num_rows = len(projected.qkvz)
        max_sequences = min(num_rows, self._max_sequences)
        run_short_sequences(
            projected, tensors, self._sizes, table=self._table, out=self._outputs, max_sequences=max_sequences
        )
        if self._has_chunks:
            run_long_sequences(projected, tensors, self._sizes, table=self._table, out=self._outputs)
        return self._outputs[:num_rows, self._own_columns].contiguous()

    def run(self, layer: int, queries: Tensor) -> Tensor:
        return queries

    def warm_up(self, batch: Batch) -> None:
        """The dummy steps that follow compile every kernel, as each has only one variant."""

    def plan_drafts(self, table_offsets: list[int], min_lengths: list[int]) -> None:
        raise NotImplementedError("no model has a recurrent MTP layer")

    def set_draft_positions(self, positions: Tensor) -> None:
        raise NotImplementedError("no model has a recurrent MTP layer")
