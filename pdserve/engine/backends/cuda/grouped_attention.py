"""The cuda backend's kernel for `GroupedAttention`: our own Triton kernel for decodes, and FlashInfer for chunks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import decode_attention, kernels
from pdserve.engine.backends.cuda.decode_attention import SPLIT_END_WORD, SPLIT_WORDS, max_kv_splits, plan_kv_splits
from pdserve.engine.backends.cuda.gathering import gather
from pdserve.engine.backends.cuda.inputs import Batch
from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext, CudaMixerKernel
from pdserve.engine.backends.cuda.staging import upload_arrays
from pdserve.engine.layers.grouped_attention import K_NORM, KV_SCALES, Q_NORM, GroupedAttention
from pdserve.engine.layers.layer import Layer
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import work_of

_WORKSPACE_BYTES = 256 << 20
# Gathering a chunk's context pays off once this many query heads read each key. With FP8 KV it pays off sooner,
# because the paged kernel is then the slower fa2.
_MIN_READS_TO_GATHER = 1600
_MIN_READS_TO_GATHER_FP8 = 400


@dataclass(frozen=True, slots=True)
class _LayerState:
    keys: Tensor  # A view of the pool, as [block, kv_head, token, dim].
    values: Tensor
    scales: tuple[float, float] | None  # If these are set, the views are uint8 and hold E4M3.
    qk_norms: tuple[Tensor | None, Tensor | None]


_ChunkRunner = Callable[[_LayerState], None]


class GroupedAttentionKernel(CudaMixerKernel):
    def __init__(self, mixer: GroupedAttention, layers: list[Layer], context: CudaKernelContext) -> None:
        self._layers = layers
        self._context = context
        self._inputs = context.inputs
        self._num_heads = mixer.num_heads(context.shard)
        self._num_kv_heads = mixer.num_kv_heads(context.shard)
        self._head_dim = mixer.head_dim
        self._kv_dtype = torch.float8_e4m3fn if context.fp8_kv else context.dtype
        self._rope_table = torch.from_numpy(mixer.rope.table(mixer.head_dim, context.max_model_len)).cuda()

        shape = (self._inputs.max_rows, self._num_heads, self._head_dim)
        self._queries = torch.zeros(shape, dtype=context.dtype, device="cuda")
        self._outputs = torch.zeros_like(self._queries)
        self._flat_outputs = self._outputs.flatten(1)

        max_sequences = self._inputs.max_samples
        self._kv_splits = self._inputs.buffer.add(max_kv_splits(max_sequences, self._num_kv_heads) * SPLIT_WORDS)
        self._scratch = decode_attention.make_scratch(
            max_decodes=max_sequences,
            num_heads=self._num_heads,
            num_kv_heads=self._num_kv_heads,
            head_dim=self._head_dim,
            device=self._queries.device,
        )
        self._max_decodes = 0

        self._chunk_table_offsets = self._inputs.buffer.add(max_sequences)
        self._chunk_key_offsets = self._inputs.buffer.add(max_sequences + 1)
        self._run_chunks: _ChunkRunner | None = None
        self._make_flashinfer_wrappers()

    def use_pool(self, pool: Tensor) -> None:
        context = self._context
        typed_pool = pool if context.fp8_kv else pool.view(context.dtype)
        self._pool = typed_pool.unflatten(-1, (2, context.block_size, self._head_dim))
        self._states = {}
        for layer in self._layers:
            page = context.layout.place(layer.index).slot
            self._states[layer.index] = _LayerState(
                keys=self._pool[:, :, page, 0],
                values=self._pool[:, :, page, 1],
                scales=layer.weights[KV_SCALES.name] if context.fp8_kv else None,
                qk_norms=(layer.weights.get(Q_NORM.name), layer.weights.get(K_NORM.name)),
            )

    def plan(self, batch: Batch) -> None:
        for item in batch.step:
            if item.seal:
                last_block, first_unused_slot = divmod(item.end, self._context.block_size)
                self._pool[item.blocks[last_block], :, :, :, first_unused_slot:].zero_()

        self._max_decodes = batch.max_decodes
        if batch.max_decodes:
            splits = plan_kv_splits(batch.decode_lengths, batch.decode_table_offsets, self._num_kv_heads)
            self._kv_splits.put(splits.ravel(), pad_to=self._num_launched_splits() * SPLIT_WORDS)

        self._run_chunks = None
        if chunks := batch.step[batch.first_chunk :]:
            self._chunk_table_offsets.put(batch.table_offsets[batch.first_chunk :])
            self._chunk_key_offsets.put([0, *accumulate(item.end for item in chunks)])
            self._run_chunks = self._plan_gathered(batch) if self._should_gather(batch) else self._plan_paged(batch)

    def store(self, layer: int, projected: Tensor) -> Tensor:
        state = self._states[layer]
        kernels.rope_and_store(
            projected,
            self._inputs.positions.device,
            self._inputs.slots.device,
            self._rope_table,
            state.qk_norms,
            self._queries,
            state.keys,
            self._context.norm_eps,
            state.scales,
        )
        return self._queries

    def run(self, layer: int, queries: Tensor) -> Tensor:
        state = self._states[layer]
        if self._max_decodes:
            decode_attention.attend(
                queries,
                keys=state.keys,
                block_tables=self._inputs.tables.blocks,
                kv_splits=self._kv_splits.device,
                num_splits=self._num_launched_splits(),
                scratch=self._scratch,
                out=self._outputs,
                scales=state.scales,
            )
        if self._run_chunks:
            self._run_chunks(state)
        return self._flat_outputs

    def warm_up(self, batch: Batch) -> None:
        state = self._states[self._layers[0].index]
        self._plan_paged(batch)(state)
        if self._ragged:
            self._plan_gathered(batch)(state)

    def plan_drafts(self, table_offsets: list[int], min_lengths: list[int]) -> None:
        """The splits are planned for the shortest lengths, and each decode's last split then grows with it."""
        self._max_decodes = len(min_lengths)
        self._run_chunks = None
        splits = plan_kv_splits(np.array(min_lengths, np.int32), np.array(table_offsets, np.int32), self._num_kv_heads)
        padded_splits = np.zeros(self._num_launched_splits() * SPLIT_WORDS, np.int32)
        padded_splits[: splits.size] = splits.ravel()
        splits_per_decode = np.bincount(splits[:, 0])
        last_splits = splits_per_decode.cumsum() - 1
        sent_splits, self._last_splits = upload_arrays(padded_splits, last_splits, like=self._queries)
        self._kv_splits.device[: len(sent_splits)].copy_(sent_splits)
        self._split_ends = self._kv_splits.device[SPLIT_END_WORD::SPLIT_WORDS]

    def set_draft_positions(self, positions: Tensor) -> None:
        self._split_ends[self._last_splits] = positions + 1

    def _num_launched_splits(self) -> int:
        return max_kv_splits(self._max_decodes, self._num_kv_heads)

    def _make_flashinfer_wrappers(self) -> None:
        # Importing FlashInfer queries the GPU, so that waits until the backend has checked PyTorch and the driver.
        import flashinfer

        is_hopper = torch.cuda.get_device_capability()[0] == 9
        # fa3 reads FP8 KV only if the queries are FP8 too.
        paged_backend = "fa3" if is_hopper and not self._context.fp8_kv else "fa2"
        workspace_bytes = _WORKSPACE_BYTES
        if paged_backend == "fa2":
            workspace_bytes = max(workspace_bytes, self._fa2_workspace_bytes())
        workspace = torch.zeros(workspace_bytes, dtype=torch.uint8, device="cuda")
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=paged_backend)
        self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3") if is_hopper else None
        # fa3 keeps nothing in the workspace, so the gathered contexts can go there.
        self._gathered = workspace.view(self._context.dtype)

    def _fa2_workspace_bytes(self) -> int:
        """fa2 may split the keys over two programs for each SM, and each program keeps FP32 sums for 128 rows."""
        num_programs = 2 * kernels.num_sms(self._queries.device)
        return self._num_heads // self._num_kv_heads * num_programs * 128 * (self._head_dim + 1) * 4

    def _should_gather(self, batch: Batch) -> bool:
        work = work_of(batch.step[batch.first_chunk :])
        fits = 2 * work.keys * self._num_kv_heads * self._head_dim <= len(self._gathered)
        reads_per_key = work.pairs / work.keys * self._num_heads / self._num_kv_heads
        min_reads = _MIN_READS_TO_GATHER_FP8 if self._context.fp8_kv else _MIN_READS_TO_GATHER
        return self._ragged is not None and fits and reads_per_key >= min_reads

    def _plan_paged(self, batch: Batch) -> _ChunkRunner:
        """FlashInfer takes the offsets from the host and the blocks from the device, so it waits for nothing."""
        block_size = self._context.block_size
        chunks = batch.step[batch.first_chunk :]
        table_lengths = [ceil_div(item.end, block_size) for item in chunks]
        # FlashInfer needs the chunks' tables end to end. They are joined on the device, where they already are.
        tables = [
            self._inputs.tables.blocks[offset : offset + length]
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
            q_data_type=self._context.dtype,
            kv_data_type=self._kv_dtype,
        )
        queries, outputs = self._chunk_rows(batch)

        def run(state: _LayerState) -> None:
            kv = (state.keys.view(self._kv_dtype), state.values.view(self._kv_dtype))
            key_scale, value_scale = state.scales or (None, None)
            if key_scale and key_scale < 0.5:
                # FlashInfer masks a score by setting it to -50,000 and scales it afterwards, so a small scale would
                # let later keys through. The queries take the scale's power of two instead, which rounds nothing.
                key_scale, exponent = math.frexp(key_scale)
                queries.mul_(2.0**exponent)
            self._paged.run(queries, kv, k_scale=key_scale, v_scale=value_scale, out=outputs)

        return run

    def _plan_gathered(self, batch: Batch) -> _ChunkRunner:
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
            q_data_type=self._context.dtype,
        )
        shape = (2, sum(lengths), self._num_kv_heads, self._head_dim)
        gathered = self._gathered[: math.prod(shape)].view(shape)
        gathered_keys, gathered_values = gathered
        queries, outputs = self._chunk_rows(batch)

        def run(state: _LayerState) -> None:
            gather(
                state.keys,
                block_tables=self._inputs.tables.blocks,
                table_offsets=self._chunk_table_offsets.device,
                key_offsets=self._chunk_key_offsets.device,
                num_sequences=len(chunks),
                max_length=max_length,
                out=gathered,
                scales=state.scales,
            )
            ragged.run(queries, gathered_keys, gathered_values, out=outputs)

        return run

    def _chunk_rows(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the queries and the outputs of the chunks. Each sequence before those has one row."""
        rows = slice(batch.first_chunk, sum(len(item.tokens) for item in batch.step))
        return self._queries[rows], self._outputs[rows]


def _offsets(lengths: Iterable[int]) -> Tensor:
    """Returns, on the host, where each of these runs begins if they lie end to end, and where the last one ends."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
