"""Attention for chunks of full-attention layers, on FlashInfer. Sinks and gates are applied to its results."""

import math
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.attention_layer import AttentionBuffers, AttentionLayer, ChunkRunner
from pdserve.engine.backends.cuda.gathering import gather
from pdserve.engine.backends.cuda.inputs import Batch
from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import work_of

_WORKSPACE_BYTES = 256 << 20
# Gathering a chunk's context pays off once this many query heads read each key. With FP8 KV it pays off sooner,
# because the paged kernel is then the slower fa2.
_MIN_READS_TO_GATHER = 1600
_MIN_READS_TO_GATHER_FP8 = 400
_VALUES_PER_PROGRAM = 4096
_LN_2 = tl.constexpr(math.log(2))

# It takes a layer, the queries, the outputs and, if they are wanted, the base-2 logarithms of the sums of the weights.
_Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor | None], None]


class FlashInferChunks:
    def __init__(self, mixer: GroupedAttention, context: CudaKernelContext, buffers: AttentionBuffers) -> None:
        self._context = context
        self._buffers = buffers
        self._num_heads = mixer.num_heads(context.shard)
        self._num_kv_heads = mixer.num_kv_heads(context.shard)
        self._head_dim = mixer.head_dim
        self._softmax_scale = mixer.scale
        self._kv_dtype = torch.float8_e4m3fn if context.fp8_kv else context.dtype
        self._log_sums = None
        if mixer.sinks:
            self._log_sums = context.workspace("log sums", buffers.queries.shape[:2], torch.float32)
        inputs = context.inputs
        self._table_offsets = inputs.buffer.add(inputs.max_samples)
        self._key_offsets = inputs.buffer.add(inputs.max_samples + 1)
        self._make_wrappers()

    def plan(self, batch: Batch) -> ChunkRunner:
        self._table_offsets.put(batch.table_offsets[batch.first_chunk :])
        self._key_offsets.put([0, *accumulate(item.end for item in batch.step[batch.first_chunk :])])
        attend = self._plan_gathered(batch) if self._should_gather(batch) else self._plan_paged(batch)
        return self._make_runner(batch, attend)

    def warm_up(self, batch: Batch, layer: AttentionLayer) -> None:
        self._make_runner(batch, self._plan_paged(batch))(layer)
        if self._ragged:
            self._make_runner(batch, self._plan_gathered(batch))(layer)

    def _make_runner(self, batch: Batch, attend: _Attend) -> ChunkRunner:
        # Each sequence before the chunks has one row.
        rows = slice(batch.first_chunk, sum(len(item.tokens) for item in batch.step))
        queries = self._buffers.queries[rows]
        outputs = self._buffers.outputs[rows]
        gates = None if self._buffers.gates is None else self._buffers.gates[rows]
        # These start at the buffer's first row, so that their address is aligned alike in every step.
        log_sums = None if self._log_sums is None else self._log_sums[: len(queries)]

        def run(layer: AttentionLayer) -> None:
            attend(layer, queries, outputs, log_sums)
            if log_sums is not None or gates is not None:
                apply_sinks_and_gates(outputs, log_sums=log_sums, sinks=layer.sinks, gates=gates)

        return run

    def _make_wrappers(self) -> None:
        # Importing FlashInfer queries the GPU, so that waits until the backend has checked PyTorch and the driver.
        import flashinfer

        is_hopper = torch.cuda.get_device_capability()[0] == 9
        # fa3 reads FP8 KV only if the queries are FP8 too.
        paged_backend = "fa3" if is_hopper and not self._context.fp8_kv else "fa2"
        workspace_bytes = _WORKSPACE_BYTES
        if paged_backend == "fa2":
            workspace_bytes = max(workspace_bytes, self._fa2_workspace_bytes())
        workspace = self._context.workspace("flashinfer", (workspace_bytes,), torch.uint8)
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=paged_backend)
        self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3") if is_hopper else None
        # fa3 keeps nothing in the workspace, so the gathered contexts can go there.
        self._gathered = workspace.view(self._context.dtype)

    def _fa2_workspace_bytes(self) -> int:
        """fa2 may split the keys over two programs for each SM, and each program keeps FP32 sums for 128 rows."""
        num_programs = 2 * kernels.num_sms(self._buffers.queries.device)
        return self._num_heads // self._num_kv_heads * num_programs * 128 * (self._head_dim + 1) * 4

    def _should_gather(self, batch: Batch) -> bool:
        work = work_of(batch.step[batch.first_chunk :])
        fits = 2 * work.keys * self._num_kv_heads * self._head_dim <= len(self._gathered)
        reads_per_key = work.pairs / work.keys * self._num_heads / self._num_kv_heads
        min_reads = _MIN_READS_TO_GATHER_FP8 if self._context.fp8_kv else _MIN_READS_TO_GATHER
        return self._ragged is not None and fits and reads_per_key >= min_reads

    def _plan_paged(self, batch: Batch) -> _Attend:
        """FlashInfer takes the offsets from the host and the blocks from the device, so it waits for nothing."""
        block_size = self._context.block_size
        chunks = batch.step[batch.first_chunk :]
        table_lengths = [ceil_div(item.end, block_size) for item in chunks]
        # FlashInfer needs the chunks' tables end to end. They are joined on the device, where they already are.
        tables = [
            self._context.inputs.tables.blocks[offset : offset + length]
            for offset, length in zip(batch.table_offsets[batch.first_chunk :], table_lengths, strict=True)
        ]
        self._paged.plan(
            _offsets(len(item.tokens) for item in chunks),
            _offsets(table_lengths),
            tables[0] if len(tables) == 1 else torch.cat(tables),
            torch.tensor([(item.end - 1) % block_size + 1 for item in chunks], dtype=torch.int32),
            self._num_heads,
            self._num_kv_heads,
            self._head_dim,
            block_size,
            causal=True,
            sm_scale=self._softmax_scale,
            q_data_type=self._context.dtype,
            kv_data_type=self._kv_dtype,
        )

        def attend(layer: AttentionLayer, queries: Tensor, outputs: Tensor, log_sums: Tensor | None) -> None:
            kv = (layer.keys.view(self._kv_dtype), layer.values.view(self._kv_dtype))
            key_scale, value_scale = layer.scales or (None, None)
            if key_scale and key_scale < 0.5:
                # FlashInfer masks a score by setting it to -50,000 and scales it afterwards, so a small scale would
                # let later keys through. The queries take the scale's power of two instead, which rounds nothing.
                key_scale, exponent = math.frexp(key_scale)
                queries.mul_(2.0**exponent)
            self._paged.run(
                queries,
                kv,
                k_scale=key_scale,
                v_scale=value_scale,
                out=outputs,
                lse=log_sums,
                return_lse=log_sums is not None,
            )

        return attend

    def _plan_gathered(self, batch: Batch) -> _Attend:
        ragged = self._ragged
        assert ragged
        chunks = batch.step[batch.first_chunk :]
        lengths = [item.end for item in chunks]
        max_length = max(lengths)
        ragged.plan(
            _offsets(len(item.tokens) for item in chunks),
            _offsets(lengths),
            self._num_heads,
            self._num_kv_heads,
            self._head_dim,
            causal=True,
            sm_scale=self._softmax_scale,
            q_data_type=self._context.dtype,
        )
        shape = (2, sum(lengths), self._num_kv_heads, self._head_dim)
        gathered = self._gathered[: math.prod(shape)].view(shape)
        gathered_keys, gathered_values = gathered

        def attend(layer: AttentionLayer, queries: Tensor, outputs: Tensor, log_sums: Tensor | None) -> None:
            gather(
                layer.keys,
                block_tables=layer.block_tables,
                table_offsets=self._table_offsets.device,
                key_offsets=self._key_offsets.device,
                num_sequences=len(chunks),
                max_length=max_length,
                out=gathered,
                scales=layer.scales,
            )
            ragged.run(
                queries, gathered_keys, gathered_values, out=outputs, lse=log_sums, return_lse=log_sums is not None
            )

        return attend


def _offsets(lengths: Iterable[int]) -> Tensor:
    """Returns, on the host, where each of these runs begins if they lie end to end, and where the last one ends."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def apply_sinks_and_gates(
    outputs: Tensor, *, log_sums: Tensor | None, sinks: Tensor | None, gates: Tensor | None
) -> None:
    """Changes `outputs`, [token, head, dim], in place. `log_sums` is [token, head], and is needed with sinks."""
    num_tokens, num_heads, head_dim = outputs.shape
    num_rows = num_tokens * num_heads
    block_rows = _VALUES_PER_PROGRAM // head_dim
    _apply_sinks_and_gates[(ceil_div(num_rows, block_rows),)](
        outputs, log_sums, sinks, gates, num_rows, HEADS=num_heads, DIM=head_dim, ROWS=block_rows
    )


@triton.jit(do_not_specialize=["num_rows"])
def _apply_sinks_and_gates(
    outputs: tl.tensor,
    log_sums: tl.tensor | None,
    sinks: tl.tensor | None,
    gates: tl.tensor | None,
    num_rows: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = rows < num_rows
    places = rows * DIM + tl.arange(0, DIM)[None, :]
    values = tl.load(outputs + places, is_row).to(tl.float32)
    if sinks is not None:
        # The keys keep the share sum / (sum + exp(sink)) of the softmax.
        natural_log_sums = tl.load(log_sums + rows, is_row) * _LN_2
        values *= tl.sigmoid(natural_log_sums - tl.load(sinks + rows % HEADS).to(tl.float32))
    if gates is not None:
        values *= tl.sigmoid(tl.load(gates + places, is_row).to(tl.float32))
    tl.store(outputs + places, values, is_row)
