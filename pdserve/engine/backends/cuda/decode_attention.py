"""Attention for decodes, which have one query each, straight from the pool.

It uses split-KV: a decode's keys are cut into splits, so that a few long decodes still occupy the whole GPU. The splits
are data and not a launch argument, so one CUDA graph serves every length.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.fp8_attention import attend_fp8_split
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.ops import Tensor

# A split is described by six 32-bit words: its decode, where that decode's block table begins, its first key, the end
# of its keys, the decode's first split, and the decode's number of splits. A split of all zeros does nothing.
SPLIT_WORDS = 6
SPLIT_END_WORD = 3
_TARGET_PROGRAMS = 512
_KEYS_PER_UNIT = 64  # Splits are made of whole units.
_MAX_UNSPLIT_WINDOW = 128  # For so few keys, merging the splits would take longer than they save.
_LOG2_E = tl.constexpr(math.log2(math.e))


def max_kv_splits(num_decodes: int, num_kv_heads: int, *, window: int | None = None) -> int:
    max_splits = num_decodes + _TARGET_PROGRAMS // num_kv_heads
    return min(max_splits, num_decodes * _max_splits_in(window)) if window else max_splits


def _max_splits_in(window: int) -> int:
    return 1 if window <= _MAX_UNSPLIT_WINDOW else ceil_div(window, _KEYS_PER_UNIT)


def plan_kv_splits(
    lengths: NDArray[np.int32], table_offsets: NDArray[np.int32], num_kv_heads: int, *, window: int | None = None
) -> NDArray[np.int64]:
    """Returns [split, word] for decodes with these numbers of keys. Each gets splits in proportion to its length.

    With a window, the splits cover only that many of the last keys.
    """
    num_keys = np.minimum(lengths, window) if window else lengths
    units = (num_keys.astype(np.int64) + _KEYS_PER_UNIT - 1) // _KEYS_PER_UNIT
    fair_shares = units * (_TARGET_PROGRAMS // num_kv_heads) // max(1, units.sum())
    splits_per_decode = np.minimum(np.maximum(fair_shares, 1), units)
    if window:
        splits_per_decode = np.minimum(splits_per_decode, _max_splits_in(window))

    # From here on, each array has an element for each split.
    decodes = np.repeat(np.arange(len(lengths)), splits_per_decode)
    first_splits = (splits_per_decode.cumsum() - splits_per_decode)[decodes]
    num_splits = splits_per_decode[decodes]
    num_units = units[decodes]
    numbers = np.arange(len(decodes)) - first_splits
    starts = num_units * numbers // num_splits * _KEYS_PER_UNIT
    ends = np.minimum(num_units * (numbers + 1) // num_splits * _KEYS_PER_UNIT, num_keys[decodes])
    if window:
        first_keys = (lengths - num_keys)[decodes]
        starts += first_keys
        ends += first_keys
    return np.array([decodes, table_offsets[decodes], starts, ends, first_splits, num_splits]).T


@dataclass(frozen=True, slots=True)
class Scratch:
    """Holds the splits' results until they are merged."""

    outputs: Tensor  # [split, head, dim]
    log_sums: Tensor  # [split, head]: the base-2 logarithm of the sum of the split's weights.
    finished_splits: Tensor  # [decode, kv_head]: a count, which is zero between launches.


def make_scratch(
    *, max_decodes: int, num_heads: int, num_kv_heads: int, head_dim: int, device: torch.device
) -> Scratch:
    max_splits = max_kv_splits(max_decodes, num_kv_heads)
    return Scratch(
        outputs=torch.empty(max_splits, num_heads, head_dim, dtype=torch.float32, device=device),
        log_sums=torch.empty(max_splits, num_heads, dtype=torch.float32, device=device),
        finished_splits=torch.zeros(max_decodes, num_kv_heads, dtype=torch.int32, device=device),
    )


def attend(
    queries: Tensor,
    *,
    keys: Tensor,
    block_tables: Tensor,
    kv_splits: Tensor,
    num_splits: int,
    scratch: Scratch,
    out: Tensor,
    scales: tuple[float, float] | None = None,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> None:
    """`queries`, `gates` and `out` are [decode, head, dim]. `keys` and `scales` are as in `rope_and_store`."""
    _, num_kv_heads, block_size, head_dim = keys.shape
    group_size = queries.shape[1] // num_kv_heads
    key_scale, value_scale = scales or (None, None)
    _attend[(num_splits * num_kv_heads,)](
        queries,
        keys,
        block_tables,
        kv_splits,
        scratch.outputs,
        scratch.log_sums,
        scratch.finished_splits,
        out,
        key_scale,
        value_scale,
        sinks,
        gates,
        KV_HEADS=num_kv_heads,
        GROUP=group_size,
        GROUP_BLOCK=triton.next_power_of_2(group_size),
        DIM=head_dim,
        SCALE=(softmax_scale or head_dim**-0.5) / math.log(2),
        BLOCK_SIZE=block_size,
        HEAD_STRIDE=keys.stride(1),
        TILE=min(_KEYS_PER_UNIT, 8192 // head_dim),
        num_warps=2,
        # FP8 tiles have half the bytes, so they need one more stage to keep as many bytes in flight.
        num_stages=3 if scales else 2,
        launch_pdl=overlaps(),
    )


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    block_tables: tl.tensor,
    kv_splits: tl.tensor,
    split_outputs: tl.tensor,
    log_sums: tl.tensor,
    finished_splits: tl.tensor,
    out: tl.tensor,
    key_scale: tl.tensor | None,
    value_scale: tl.tensor | None,
    sinks: tl.tensor | None,
    gates: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one split, for the GROUP query heads that share a KV head. A decode's last to finish merges."""
    split = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    words = kv_splits + split * 6
    decode = tl.load(words)
    table = block_tables + tl.load(words + 1)
    start = tl.load(words + 2)
    end = tl.load(words + 3)
    first_split = tl.load(words + 4)
    num_splits = tl.load(words + 5)
    offsets = tl.arange(0, TILE)
    # A tile's blocks are read one iteration early, so that the loads of its keys need not wait for them.
    next_blocks = tl.load(table + (start + offsets) // BLOCK_SIZE, start + offsets < end, 0)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    ROWS: tl.constexpr = max(16, GROUP_BLOCK)  # Tensor cores take no fewer than 16 rows.
    members = tl.arange(0, ROWS)
    heads = kv_head * GROUP + members
    is_head = members < GROUP
    if sinks is not None:
        # Only a decode's first split counts the sink.
        sink = tl.load(sinks + heads, is_head & (split == first_split), float("-inf")).to(tl.float32) * _LOG2_E
    await_inputs()
    if num_splits > 0:
        columns = tl.arange(0, DIM)[None, :]
        query_offsets = (decode * HEADS + heads[:, None]) * DIM + columns
        query = tl.load(queries + query_offsets, is_head[:, None], 0.0)
        if key_scale is not None:
            total, max_score, weight_sum = attend_fp8_split(
                query,
                SCALE * key_scale,
                keys + kv_head * HEAD_STRIDE,
                table,
                next_blocks,
                start,
                end,
                KV_HEADS * HEAD_STRIDE,
                BLOCK_SIZE,
            )
            total *= value_scale
        else:
            max_score = tl.full([ROWS], float("-inf"), tl.float32)
            weight_sum = tl.zeros([ROWS], tl.float32)
            total = tl.zeros([ROWS, DIM], tl.float32)
            for tile in range(start, end, TILE):
                positions = tile + offsets
                is_key = positions < end
                blocks = next_blocks.to(tl.int64)
                next_blocks = tl.load(table + (positions + TILE) // BLOCK_SIZE, positions + TILE < end, 0)
                key_offsets = (blocks * KV_HEADS + kv_head) * HEAD_STRIDE + positions % BLOCK_SIZE * DIM
                key_pointers = keys + key_offsets[:, None] + columns
                key = tl.load(key_pointers, is_key[:, None], 0.0)
                value = tl.load(key_pointers + BLOCK_SIZE * DIM, is_key[:, None], 0.0)
                scores = tl.where(is_key[None, :], tl.dot(query, tl.trans(key)) * SCALE, float("-inf"))
                new_max = tl.maximum(max_score, tl.max(scores, 1))
                weights = tl.exp2(scores - new_max[:, None])
                rescale = tl.exp2(max_score - new_max)
                total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
                max_score = new_max
                weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        if sinks is not None:
            top_score = tl.maximum(max_score, sink)
            keys_share = tl.exp2(max_score - top_score)
            total *= keys_share[:, None]
            weight_sum = weight_sum * keys_share + tl.exp2(sink - top_score)
            max_score = top_score
        total /= weight_sum[:, None]
        if gates is not None:
            # Merging is linear, so each split can apply the gate.
            total *= tl.sigmoid(tl.load(gates + query_offsets, is_head[:, None], 0.0).to(tl.float32))
        if num_splits == 1:
            tl.store(out + query_offsets, total, is_head[:, None])
        else:
            tl.store(split_outputs + (split * HEADS + heads[:, None]) * DIM + columns, total, is_head[:, None])
            tl.store(log_sums + split * HEADS + heads, max_score + tl.log2(weight_sum), is_head)
            tl.debug_barrier()  # Every thread's stores must be done before one thread counts the split as finished.
            counter = finished_splits + decode * KV_HEADS + kv_head
            if tl.atomic_add(counter, 1, sem="acq_rel") == num_splits - 1:
                tl.store(counter, 0)
                first_head = first_split * HEADS + kv_head * GROUP
                merged = out + (decode * HEADS + kv_head * GROUP) * DIM
                _merge_splits(
                    split_outputs + first_head * DIM,
                    log_sums + first_head,
                    num_splits,
                    merged,
                    HEADS,
                    GROUP,
                    GROUP_BLOCK,
                    DIM,
                )


@triton.jit
def _merge_splits(
    split_outputs: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    SPLITS_AT_ONCE: tl.constexpr = max(1, 8192 // (GROUP_BLOCK * DIM))
    members = tl.arange(0, GROUP_BLOCK)[:, None]
    columns = tl.arange(0, DIM)[None, :]
    max_log_sum = tl.full([GROUP_BLOCK, 1], float("-inf"), tl.float32)
    weight_sum = tl.zeros([GROUP_BLOCK, 1], tl.float32)
    total = tl.zeros([GROUP_BLOCK, DIM], tl.float32)
    for start in range(0, num_splits, SPLITS_AT_ONCE):
        splits = start + tl.arange(0, SPLITS_AT_ONCE)[:, None, None]
        rows = splits * HEADS + members[None] % GROUP
        logs = tl.load(log_sums + rows, splits < num_splits, float("-inf"), cache_modifier=".cg")
        values = tl.load(split_outputs + rows * DIM + columns[None], splits < num_splits, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(max_log_sum, tl.max(logs, 0))
        weights = tl.exp2(logs - new_max[None])
        rescale = tl.exp2(max_log_sum - new_max)
        total = total * rescale + tl.sum(weights * values, 0)
        max_log_sum = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 0)
    tl.store(out + members * DIM + columns, total / weight_sum, members < GROUP)
