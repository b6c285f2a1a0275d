"""Latent attention in the absorbed form, straight from the pool. Each *decode* is one query with a context of its own.

Three kernels follow each other. The first multiplies the queries by the keys' matrices. The second attends to the
latents with split-KV. The third merges the splits, and multiplies by the values' matrices.

All decodes' keys are laid end to end and shared out equally among a fixed number of *workers*, so a split ends where
its decode or its worker's share does. The splits are data, so one CUDA graph serves every length.
"""

# Triton has tuples but no lists, and takes no annotations on them, so mypy sees each one that grows as empty.
# mypy: disable-error-code="assignment, misc"

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.latent_attention.cache import load_cached
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.staging import StagingBuffer, upload_arrays
from pdserve.engine.layers.latent_attention import LatentAttention
from pdserve.engine.layers.ops import Tensor

# A decode's words are its row among the step's tokens, its first split, and the end of its splits.
_DECODE_WORDS = 3
# A split's words are its decode, where that decode's block table begins, its first key, and the end of its keys.
_SPLIT_WORDS = 4
_SPLIT_END_WORD = 3
_KEYS_PER_UNIT = 64  # Splits are made of whole units.
_BLOCK_DECODES = 16


@dataclass(frozen=True, slots=True)
class Tiling:
    heads: int  # A program attends for this many heads, which share its reads of the latents.
    keys: int
    columns: int  # A latent is read in pieces of this width, so that each thread needs the addresses of few keys.
    warps: int
    stages: int
    programs_per_sm: int


def _is_hopper(device: torch.device) -> bool:
    return device.type != "cpu" and bool(torch.cuda.get_device_properties(device).major == 9)


def choose_tiling(num_heads: int, *, fp8_kv: bool, device: torch.device) -> Tiling:
    """Hopper's tilings were measured on an H100. Other GPUs get one that fits the smallest shared memory."""
    if not _is_hopper(device):
        return Tiling(heads=16, keys=32, columns=64, warps=4, stages=2, programs_per_sm=1)
    if num_heads > 32:
        return Tiling(heads=64, keys=32, columns=128, warps=8, stages=3, programs_per_sm=1)
    if fp8_kv:
        return Tiling(heads=16, keys=32, columns=128, warps=4, stages=3, programs_per_sm=3 if num_heads == 16 else 2)
    return Tiling(heads=16 if num_heads <= 16 else 32, keys=64, columns=64, warps=4, stages=2, programs_per_sm=1)


@dataclass(frozen=True, slots=True)
class SplitPlan:
    decodes: NDArray[np.int64]  # [decode, word]
    splits: NDArray[np.int64]  # [split, word]
    worker_offsets: NDArray[np.int64]  # Each worker's first split, and then the number of splits.


def plan_splits(
    *, rows: NDArray[np.int32], lengths: NDArray[np.int32], table_offsets: NDArray[np.int32], num_workers: int
) -> SplitPlan:
    """Each argument has an element for each decode. There are fewer splits than decodes and workers together."""
    decode_edges = np.zeros(len(lengths) + 1, np.int64)
    decode_edges[1:] = ((lengths + _KEYS_PER_UNIT - 1) // _KEYS_PER_UNIT).cumsum()
    num_units = int(decode_edges[-1])
    worker_edges = np.minimum(np.arange(num_workers + 1) * ceil_div(num_units, num_workers), num_units)
    edges = np.union1d(decode_edges, worker_edges)

    # These arrays have an element for each split.
    decodes = np.searchsorted(decode_edges, edges[:-1], side="right") - 1
    starts = (edges[:-1] - decode_edges[decodes]) * _KEYS_PER_UNIT
    ends = np.minimum((edges[1:] - decode_edges[decodes]) * _KEYS_PER_UNIT, lengths[decodes])

    first_splits = np.searchsorted(edges, decode_edges)
    return SplitPlan(
        decodes=np.array([rows, first_splits[:-1], first_splits[1:]]).T,
        splits=np.array([decodes, table_offsets[decodes], starts, ends]).T,
        worker_offsets=np.searchsorted(edges, worker_edges),
    )


class AbsorbedAttention:
    def __init__(
        self,
        mixer: LatentAttention,
        *,
        queries: Tensor,
        outputs: Tensor,
        buffer: StagingBuffer,
        max_decodes: int,
        fp8_kv: bool,
    ) -> None:
        """`queries` and `outputs` are [token, head, dim], and serve every step."""
        self._mixer = mixer
        self._queries = queries
        self._outputs = outputs
        self._num_heads = queries.shape[1]
        self._tiling = choose_tiling(self._num_heads, fp8_kv=fp8_kv, device=queries.device)
        self._head_tiles = ceil_div(self._num_heads, self._tiling.heads)
        self._num_workers = max(1, kernels.num_sms(queries.device) * self._tiling.programs_per_sm // self._head_tiles)
        self._num_launched = 0

        max_splits = max_decodes + self._num_workers
        self._decodes = buffer.add(max_decodes * _DECODE_WORDS)
        self._splits = buffer.add(max_splits * _SPLIT_WORDS)
        self._worker_offsets = buffer.add(self._num_workers + 1)
        # E4M3 becomes FP16 in one instruction, and BF16 only by way of FP32.
        dot_dtype = torch.float16 if fp8_kv else queries.dtype
        self._absorbed_queries = queries.new_empty(max_decodes, self._num_heads, mixer.cached_dim, dtype=dot_dtype)
        self._split_outputs = queries.new_empty(max_splits, self._num_heads, mixer.latent_dim)
        # These are the base-2 logarithms of the sums of the splits' weights.
        self._log_sums = queries.new_empty(max_splits, self._num_heads, dtype=torch.float32)

    def plan(
        self, *, rows: NDArray[np.int32], lengths: NDArray[np.int32], table_offsets: NDArray[np.int32], pad_to: int
    ) -> None:
        """Launches are sized for `pad_to` decodes, if there are fewer. A decode of all zeros does nothing."""
        self._num_launched = max(len(rows), pad_to)
        if self._num_launched:
            plan = plan_splits(rows=rows, lengths=lengths, table_offsets=table_offsets, num_workers=self._num_workers)
            self._decodes.put(plan.decodes.ravel(), pad_to=self._num_launched * _DECODE_WORDS)
            self._splits.put(plan.splits.ravel())
            self._worker_offsets.put(plan.worker_offsets)

    def plan_drafts(self, table_offsets: list[int], min_lengths: list[int]) -> None:
        """The splits are planned for the shortest lengths, and each decode's last split then grows with it."""
        self._num_launched = len(min_lengths)
        plan = plan_splits(
            rows=np.arange(len(min_lengths), dtype=np.int32),
            lengths=np.array(min_lengths, np.int32),
            table_offsets=np.array(table_offsets, np.int32),
            num_workers=self._num_workers,
        )
        last_splits = plan.decodes[:, -1] - 1
        *sent, self._last_splits = upload_arrays(
            plan.decodes.ravel(), plan.splits.ravel(), plan.worker_offsets, last_splits, like=self._queries
        )
        for vector, words in zip((self._decodes, self._splits, self._worker_offsets), sent, strict=True):
            vector.device[: len(words)].copy_(words)

    def set_draft_positions(self, positions: Tensor) -> None:
        split_ends = self._splits.device[_SPLIT_END_WORD::_SPLIT_WORDS]
        split_ends[self._last_splits] = positions + 1

    def run(self, *, kv_up: Tensor, pages: Tensor, scale: float | None, block_tables: Tensor) -> None:
        """`kv_up` is [head, nope_dim + value_dim, latent_dim]. `pages` and `scale` are as in `cache.py`."""
        if not self._num_launched:
            return
        mixer = self._mixer
        tiling = self._tiling
        decode_tiles = ceil_div(self._num_launched, _BLOCK_DECODES)
        sizes = {"HEADS": self._num_heads, "LATENT": mixer.latent_dim}
        head_sizes = {"NOPE": mixer.nope_dim, "VALUE": mixer.value_dim, "BLOCK_DECODES": _BLOCK_DECODES}

        block_latent = min(64, mixer.latent_dim)
        _absorb_queries[(decode_tiles, mixer.latent_dim // block_latent, self._num_heads)](
            self._queries,
            kv_up,
            self._decodes.device,
            self._absorbed_queries,
            self._num_launched,
            **sizes,
            **head_sizes,
            ROPE=mixer.rope_dim,
            NOPE_BLOCK=triton.next_power_of_2(mixer.nope_dim),
            BLOCK_LATENT=block_latent,
            launch_pdl=overlaps(),
        )
        _attend_to_latents[(self._head_tiles, self._num_workers)](
            self._absorbed_queries,
            pages,
            block_tables,
            self._splits.device,
            self._worker_offsets.device,
            self._split_outputs,
            self._log_sums,
            mixer.softmax_scale / math.log(2) * (scale or 1.0),
            scale or 1.0,
            **sizes,
            ROPE=mixer.rope_dim,
            BLOCK_SIZE=pages.shape[1],
            BLOCK_STRIDE=pages.stride(0),
            BLOCK_HEADS=tiling.heads,
            BLOCK_KEYS=tiling.keys,
            BLOCK_LATENT=min(tiling.columns, mixer.latent_dim),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=overlaps(),
        )
        block_values = math.gcd(32, mixer.value_dim)
        _merge_and_project[(decode_tiles, mixer.value_dim // block_values, self._num_heads)](
            self._split_outputs,
            self._log_sums,
            kv_up,
            self._decodes.device,
            self._outputs,
            self._num_launched,
            **sizes,
            **head_sizes,
            BLOCK_VALUES=block_values,
            BLOCK_SPLITS=32,
            num_stages=2,
            launch_pdl=overlaps(),
        )


@triton.jit
def _load_decodes(
    decode_words: tl.tensor, num_decodes: int, BLOCK_DECODES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's decodes, and their three words. Padding has no splits."""
    decodes = tl.program_id(0) * BLOCK_DECODES + tl.arange(0, BLOCK_DECODES)
    words = decode_words + decodes * 3
    is_launched = decodes < num_decodes
    rows = tl.load(words, is_launched, 0).to(tl.int64)
    return decodes, rows, tl.load(words + 1, is_launched, 0), tl.load(words + 2, is_launched, 0)


@triton.jit(do_not_specialize=["num_decodes"])
def _absorb_queries(
    queries: tl.tensor,
    kv_up: tl.tensor,
    decode_words: tl.tensor,
    absorbed: tl.tensor,
    num_decodes: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    NOPE_BLOCK: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_DECODES: tl.constexpr,
) -> None:
    """Writes [decode, head, latent | rotated part]. A program makes BLOCK_LATENT columns of one head."""
    head = tl.program_id(2)
    columns = tl.program_id(1) * BLOCK_LATENT + tl.arange(0, BLOCK_LATENT)[None, :]
    inputs = tl.arange(0, NOPE_BLOCK)
    matrix = tl.load(kv_up + (head * (NOPE + VALUE) + inputs[:, None]) * LATENT + columns, inputs[:, None] < NOPE, 0.0)
    decodes, rows, _, split_ends = _load_decodes(decode_words, num_decodes, BLOCK_DECODES)
    is_decode = split_ends[:, None] > 0
    await_inputs()

    sources = queries + (rows[:, None] * HEADS + head) * (ROPE + NOPE)
    destinations = absorbed + (decodes[:, None] * HEADS + head) * (LATENT + ROPE)
    rope_columns = tl.arange(0, ROPE)[None, :]
    copies_rotated = is_decode & (tl.program_id(1) == 0)
    rotated = tl.load(sources + rope_columns, copies_rotated).to(tl.float32)
    nope = tl.load(sources + ROPE + inputs[None, :], is_decode & (inputs[None, :] < NOPE), 0.0)
    tl.store(destinations + LATENT + rope_columns, rotated, copies_rotated)
    tl.store(destinations + columns, tl.dot(nope, matrix), is_decode)


@triton.jit
def _attend_to_latents(
    absorbed: tl.tensor,
    pages: tl.tensor,
    block_tables: tl.tensor,
    split_words: tl.tensor,
    worker_offsets: tl.tensor,
    split_outputs: tl.tensor,
    log_sums: tl.tensor,
    score_scale: float,
    value_scale: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
) -> None:
    """A program takes one worker's splits, for BLOCK_HEADS heads.

    Heads are the columns of both products. Hopper's fast instruction needs 64 rows, and a model may have 16 heads.
    """
    DTYPE: tl.constexpr = absorbed.dtype.element_ty
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    is_head = heads < HEADS
    PIECES: tl.constexpr = LATENT // BLOCK_LATENT
    columns = tl.arange(0, BLOCK_LATENT)[:, None]
    offsets = tl.arange(0, BLOCK_KEYS)
    first_split = tl.load(worker_offsets + tl.program_id(1))
    end_split = tl.load(worker_offsets + tl.program_id(1) + 1)
    if first_split == end_split:
        await_inputs()

    for split in range(first_split, end_split):
        words = split_words + split * 4
        query_rows = absorbed + (tl.load(words) * HEADS + heads[None, :]) * (LATENT + ROPE)
        table = block_tables + tl.load(words + 1)
        start = tl.load(words + 2)
        end = tl.load(words + 3)
        # A tile's blocks are read one iteration early, so that the loads of its keys need not wait for them.
        next_blocks = tl.load(table + (start + offsets) // BLOCK_SIZE, start + offsets < end, 0)
        await_inputs()
        rotated_query = tl.load(query_rows + LATENT + tl.arange(0, ROPE)[:, None], is_head[None, :], 0.0)
        query = ()
        totals = ()
        for piece in tl.static_range(PIECES):
            query += (tl.load(query_rows + piece * BLOCK_LATENT + columns, is_head[None, :], 0.0),)
            totals += (tl.zeros([BLOCK_LATENT, BLOCK_HEADS], tl.float32),)
        max_scores = tl.full([BLOCK_HEADS], float("-inf"), tl.float32)
        weight_sums = tl.zeros([BLOCK_KEYS, BLOCK_HEADS], tl.float32)
        for tile in range(start, end, BLOCK_KEYS):
            positions = tile + offsets
            is_key = positions < end
            key_offsets = next_blocks.to(tl.int64) * BLOCK_STRIDE + positions % BLOCK_SIZE * (LATENT + ROPE)
            next_blocks = tl.load(table + (positions + BLOCK_KEYS) // BLOCK_SIZE, positions + BLOCK_KEYS < end, 0)
            rotated_keys = load_cached(pages, key_offsets + LATENT, is_key, ROPE, DTYPE)
            latents = ()
            for piece in tl.static_range(PIECES):
                latents += (load_cached(pages, key_offsets + piece * BLOCK_LATENT, is_key, BLOCK_LATENT, DTYPE),)
            dots = tl.dot(rotated_keys, rotated_query)
            for piece in tl.static_range(PIECES):
                dots = tl.dot(latents[piece], query[piece], dots)
            scores = tl.where(is_key[:, None], dots * score_scale, float("-inf"))
            new_max = tl.maximum(max_scores, tl.max(scores, 0))
            weights = tl.exp2(scores - new_max[None, :])
            rescale = tl.exp2(max_scores - new_max)[None, :]
            weight_sums = weight_sums * rescale + weights
            rounded_weights = weights.to(DTYPE)
            new_totals = ()
            for piece in tl.static_range(PIECES):
                new_totals += (tl.dot(tl.trans(latents[piece]), rounded_weights, totals[piece] * rescale),)
            totals = new_totals
            max_scores = new_max

        weight_sum = tl.sum(weight_sums, 0)
        split_heads = split * HEADS + heads
        for piece in tl.static_range(PIECES):
            total = totals[piece] * (value_scale / weight_sum[None, :])
            # The merge multiplies other decodes' splits by 0, which would not cancel a value that is not finite. A
            # latent is also a key, so the fault still shows in its own decode, through the sum of the weights.
            total = tl.where(tl.abs(total) < float("inf"), total, 0.0)
            destinations = split_outputs + split_heads[None, :] * LATENT + piece * BLOCK_LATENT + columns
            tl.store(destinations, total, is_head[None, :])
        tl.store(log_sums + split_heads, max_scores + tl.log2(weight_sum), is_head)


@triton.jit(do_not_specialize=["num_decodes"])
def _merge_and_project(
    split_outputs: tl.tensor,
    log_sums: tl.tensor,
    kv_up: tl.tensor,
    decode_words: tl.tensor,
    out: tl.tensor,
    num_decodes: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_DECODES: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """A program makes BLOCK_VALUES columns of one head. Its decodes attend to their splits as if those were keys."""
    head = tl.program_id(2)
    columns = tl.program_id(1) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    latent_columns = tl.arange(0, LATENT)
    matrix = tl.load(kv_up + (head * (NOPE + VALUE) + NOPE + columns) * LATENT + latent_columns[:, None])
    _, rows, first_splits, split_ends = _load_decodes(decode_words, num_decodes, BLOCK_DECODES)
    start = tl.load(decode_words + tl.program_id(0) * BLOCK_DECODES * 3 + 1)
    end = tl.max(split_ends)
    await_inputs()

    # The maximum starts finite, since a decode may have none of the first splits.
    max_logs = tl.full([BLOCK_DECODES], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_DECODES], tl.float32)
    total = tl.zeros([BLOCK_DECODES, LATENT], tl.float32)
    for tile in range(start, end, BLOCK_SPLITS):
        splits = tile + tl.arange(0, BLOCK_SPLITS)
        split_heads = splits * HEADS + head
        logs = tl.load(log_sums + split_heads, splits < end, 0.0)
        latents = tl.load(
            split_outputs + split_heads[:, None] * LATENT + latent_columns[None, :], splits[:, None] < end, 0.0
        )
        is_own = (splits[None, :] >= first_splits[:, None]) & (splits[None, :] < split_ends[:, None])
        own_logs = tl.where(is_own, logs[None, :], float("-inf"))
        new_max = tl.maximum(max_logs, tl.max(own_logs, 1))
        weights = tl.exp2(own_logs - new_max[:, None]).to(latents.dtype)
        rescale = tl.exp2(max_logs - new_max)
        total = tl.dot(weights, latents, total * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights.to(tl.float32), 1)
        max_logs = new_max
    is_decode = split_ends > 0
    merged = total / tl.where(is_decode, weight_sum, 1.0)[:, None]
    values = tl.dot(merged.to(matrix.dtype), matrix)
    tl.store(out + (rows[:, None] * HEADS + head) * VALUE + columns, values, is_decode[:, None])
