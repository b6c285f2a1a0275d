"""Latent attention in the expanded form, for long chunks.

Keys and values are expanded into a buffer of a fixed size. A *pass* fills that buffer once, and attends to it. Chunks
whose contexts fit share a pass. A longer context takes several passes, whose results are merged by their log-sum-exp.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.latent_attention.cache import load_cached
from pdserve.engine.backends.cuda.latent_attention.ragged import attend_ragged, merge_attention
from pdserve.engine.backends.cuda.staging import upload_arrays
from pdserve.engine.layers.latent_attention import LatentAttention
from pdserve.engine.layers.ops import Tensor

_BUFFER_BYTES = 512 << 20
_GATHERED_KEYS = 8
# FlashInfer's Hopper kernel takes these sizes of a key and a value. Other sizes, and other GPUs, get our own kernel.
_FA3_SIZES = ((192, 128), (256, 256))
# FlashInfer needs a wrapper, of 8 MB, for each shape of a pass in a step. Any further shapes get our own kernel too.
_FA3_WRAPPERS = 6


class Segment(NamedTuple):
    """Some of a chunk's keys, and all of its queries."""

    first_row: int  # Among the step's tokens.
    num_queries: int
    table_offset: int
    first_key: int
    num_keys: int


@dataclass(frozen=True, slots=True)
class Pass:
    segments: list[Segment]  # Their rows follow each other.
    is_causal: bool  # If it is not, it has earlier keys of the chunk before it, and is merged into that chunk's result.

    @property
    def rows(self) -> slice:
        last = self.segments[-1]
        return slice(self.segments[0].first_row, last.first_row + last.num_queries)


def plan_passes(chunks: list[Segment], max_keys: int) -> list[Pass]:
    """Takes a segment with all the keys of each chunk. No chunk may have more queries than `max_keys`."""
    passes: list[Pass] = []
    free_keys = 0
    for chunk in chunks:
        if chunk.num_keys <= free_keys and passes[-1].rows.stop == chunk.first_row:
            passes[-1].segments.append(chunk)
            free_keys -= chunk.num_keys
            continue
        num_earlier = max(0, chunk.num_keys - max_keys)
        latest = chunk._replace(first_key=num_earlier, num_keys=chunk.num_keys - num_earlier)
        passes.append(Pass([latest], is_causal=True))
        free_keys = max_keys - latest.num_keys
        for first_key in range(0, num_earlier, max_keys):
            earlier = chunk._replace(first_key=first_key, num_keys=min(max_keys, num_earlier - first_key))
            passes.append(Pass([earlier], is_causal=False))
    return passes


@dataclass(frozen=True, slots=True)
class _StagedPass:
    """The vectors are on the device, and have an element for each segment. The offsets have one more."""

    plan: Pass
    num_keys: int
    table_offsets: Tensor
    first_keys: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    wrapper: Any  # FlashInfer's, planned for this pass, or None.


class ExpandedAttention:
    def __init__(self, mixer: LatentAttention, *, queries: Tensor, outputs: Tensor, max_model_len: int) -> None:
        """`queries` and `outputs` are [token, head, dim], and serve every step.

        All memory is taken here, so the start-up profile counts it although it runs no long context.
        """
        self._mixer = mixer
        self._queries = queries
        self._outputs = outputs
        max_rows, num_heads, _ = queries.shape
        head_width = mixer.key_dim + mixer.value_dim
        key_bytes = (num_heads * head_width + mixer.latent_dim) * queries.element_size()
        self._max_keys = max(max_rows, min(max_model_len, _BUFFER_BYTES // key_bytes))
        self._latents = queries.new_zeros(self._max_keys, mixer.latent_dim)
        self._expanded = queries.new_zeros(self._max_keys, num_heads, head_width)  # [rotated part | other part | value]
        self._log_sums = queries.new_zeros(2, max_rows, num_heads, dtype=torch.float32)
        self._needs_merging = max_model_len > self._max_keys
        self._earlier_outputs = torch.zeros_like(outputs) if self._needs_merging else None
        self._wrappers = self._make_flashinfer_wrappers()
        self._passes: list[_StagedPass] = []

    def plan(self, chunks: list[Segment]) -> None:
        self._stage(plan_passes(chunks, self._max_keys), spare_wrappers=list(self._wrappers))

    def plan_warm_up(self, chunk: Segment, *, with_flashinfer: bool) -> None:
        """Plans every kind of pass. Their result means nothing."""
        passes = [Pass([chunk], is_causal=True)]
        if self._needs_merging:
            passes.append(Pass([chunk], is_causal=False))
        self._stage(passes, spare_wrappers=list(self._wrappers) if with_flashinfer else [])

    def run(self, *, kv_up: Tensor, pages: Tensor, scale: float | None, block_tables: Tensor) -> None:
        """Its arguments are those of `AbsorbedAttention.run`."""
        log_sums, earlier_log_sums = self._log_sums
        for staged in self._passes:
            self._expand(staged, kv_up=kv_up, pages=pages, scale=scale, block_tables=block_tables)
            outputs = self._outputs[staged.plan.rows]
            num_rows = len(outputs)
            if staged.plan.is_causal:
                self._attend(staged, out=outputs, log_sums=log_sums[:num_rows])
            else:
                assert self._earlier_outputs is not None
                self._attend(staged, out=self._earlier_outputs[:num_rows], log_sums=earlier_log_sums[:num_rows])
                merge_attention(outputs, log_sums, other=self._earlier_outputs, other_log_sums=earlier_log_sums)

    def _make_flashinfer_wrappers(self) -> list[Any]:
        device = self._queries.device
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability()[0] == 9
        if not is_hopper or (self._mixer.key_dim, self._mixer.value_dim) not in _FA3_SIZES:
            return []
        # Importing FlashInfer queries the GPU, so that waits until the backend has checked PyTorch and the driver.
        from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

        workspace = torch.zeros(1024, dtype=torch.uint8, device=device)  # fa3 keeps nothing there.
        return [BatchPrefillWithRaggedKVCacheWrapper(workspace, backend="fa3") for _ in range(_FA3_WRAPPERS)]

    def _stage(self, passes: list[Pass], *, spare_wrappers: list[Any]) -> None:
        self._passes = []
        wrappers_by_shape: dict[object, Any] = {}
        for plan in passes:
            query_offsets = (0, *accumulate(segment.num_queries for segment in plan.segments))
            key_offsets = (0, *accumulate(segment.num_keys for segment in plan.segments))
            shape = (query_offsets, key_offsets, plan.is_causal)
            if shape not in wrappers_by_shape and spare_wrappers:
                wrappers_by_shape[shape] = spare_wrappers.pop()
                self._plan_flashinfer(wrappers_by_shape[shape], query_offsets, key_offsets, is_causal=plan.is_causal)
            table_offsets, first_keys, sent_query_offsets, sent_key_offsets = upload_arrays(
                [segment.table_offset for segment in plan.segments],
                [segment.first_key for segment in plan.segments],
                query_offsets,
                key_offsets,
                like=self._queries,
            )
            staged = _StagedPass(
                plan=plan,
                num_keys=key_offsets[-1],
                table_offsets=table_offsets,
                first_keys=first_keys,
                query_offsets=sent_query_offsets,
                key_offsets=sent_key_offsets,
                wrapper=wrappers_by_shape.get(shape),
            )
            self._passes.append(staged)

    def _plan_flashinfer(
        self, wrapper: Any, query_offsets: tuple[int, ...], key_offsets: tuple[int, ...], *, is_causal: bool
    ) -> None:
        num_heads = self._queries.shape[1]
        wrapper.plan(
            torch.tensor(query_offsets, dtype=torch.int32),
            torch.tensor(key_offsets, dtype=torch.int32),
            num_qo_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim_qk=self._mixer.key_dim,
            head_dim_vo=self._mixer.value_dim,
            causal=is_causal,
            sm_scale=self._mixer.softmax_scale,
            q_data_type=self._queries.dtype,
        )

    def _expand(
        self, staged: _StagedPass, *, kv_up: Tensor, pages: Tensor, scale: float | None, block_tables: Tensor
    ) -> None:
        mixer = self._mixer
        segments = staged.plan.segments
        _, num_heads, head_width = self._expanded.shape
        _gather_latents[(ceil_div(max(segment.num_keys for segment in segments), _GATHERED_KEYS), len(segments))](
            pages,
            block_tables,
            staged.table_offsets,
            staged.first_keys,
            staged.key_offsets,
            self._latents,
            self._expanded,
            scale or 1.0,
            HEADS=num_heads,
            HEAD_WIDTH=head_width,
            LATENT=mixer.latent_dim,
            ROPE=mixer.rope_dim,
            BLOCK_SIZE=pages.shape[1],
            BLOCK_STRIDE=pages.stride(0),
            BLOCK_KEYS=_GATHERED_KEYS,
        )
        # One GEMM for each head writes beside that head's copy of the rotated part, so nothing has to be joined.
        latents = self._latents[: staged.num_keys].expand(num_heads, -1, -1)
        by_head = self._expanded[: staged.num_keys, :, mixer.rope_dim :].transpose(0, 1)
        torch.bmm(latents, kv_up.transpose(1, 2), out=by_head)

    def _attend(self, staged: _StagedPass, *, out: Tensor, log_sums: Tensor) -> None:
        mixer = self._mixer
        queries = self._queries[staged.plan.rows]
        keys, values = self._expanded[: staged.num_keys].split([mixer.key_dim, mixer.value_dim], dim=2)
        if staged.wrapper:
            staged.wrapper.run(queries, keys, values, out=out, lse=log_sums, return_lse=True)
            return
        attend_ragged(
            queries,
            keys,
            values,
            query_offsets=staged.query_offsets,
            key_offsets=staged.key_offsets,
            max_queries=max(segment.num_queries for segment in staged.plan.segments),
            first_dim=mixer.rope_dim,
            softmax_scale=mixer.softmax_scale,
            is_causal=staged.plan.is_causal,
            out=out,
            log_sums=log_sums,
        )


@triton.jit
def _gather_latents(
    pages: tl.tensor,
    block_tables: tl.tensor,
    table_offsets: tl.tensor,
    first_keys: tl.tensor,
    key_offsets: tl.tensor,
    out_latents: tl.tensor,
    expanded: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Lays the segments' latents end to end, and copies each key's rotated part to every head."""
    segment = tl.program_id(1)
    indices = tl.program_id(0) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    out_rows = (tl.load(key_offsets + segment) + indices).to(tl.int64)
    is_key = out_rows < tl.load(key_offsets + segment + 1)
    positions = tl.load(first_keys + segment) + indices
    blocks = tl.load(block_tables + tl.load(table_offsets + segment) + positions // BLOCK_SIZE, is_key, 0)
    offsets = blocks.to(tl.int64) * BLOCK_STRIDE + positions % BLOCK_SIZE * (LATENT + ROPE)
    latents = load_cached(pages, offsets, is_key, LATENT, tl.float32) * scale
    rotated = load_cached(pages, offsets + LATENT, is_key, ROPE, tl.float32) * scale
    # FlashInfer reads on into the next segment with weights of 0, which would not cancel a value that is not finite.
    # So the fault is moved from the latent to the key's rotated part, where it spoils only its own sequence.
    is_finite = tl.sum(tl.abs(latents), 1)[:, None] < float("inf")
    latent_pointers = out_latents + out_rows[:, None] * LATENT + tl.arange(0, LATENT)[None, :]
    tl.store(latent_pointers, tl.where(is_finite, latents, 0.0), is_key[:, None])
    rotated = tl.where(is_finite, rotated, float("nan"))
    rotated_pointers = expanded + out_rows[:, None] * (HEADS * HEAD_WIDTH) + tl.arange(0, ROPE)[None, :]
    for head in range(HEADS):
        tl.store(rotated_pointers + head * HEAD_WIDTH, rotated, is_key[:, None])
