"""Attention for rows of one query each, straight from the pool.

A row's keys are cut into *parts*, so that a few long rows still occupy the whole GPU. The cut is data and not a
launch argument, so one graph serves every length.
"""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from pdserve.engine.backends.cuda.fp8_attention import sum_fp8
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.models.decoder import Tensor

# A part is these 32-bit words: its row, where the row's blocks start, its first key, the end of its keys, the row's
# first part, and the row's number of parts. A part of zeros does nothing.
PART_WORDS = 6
_PROGRAMS = 512  # what the cut aims at
_GRAIN = 64  # keys


def most_parts(rows: int, kv_heads: int) -> int:
    return rows + _PROGRAMS // kv_heads


def cut(lengths: NDArray[np.int32], block_offsets: NDArray[np.int32], kv_heads: int) -> NDArray[np.int64]:
    """-> [part, word], for rows with these numbers of keys."""
    grains = (lengths.astype(np.int64) + _GRAIN - 1) // _GRAIN
    counts = np.minimum(np.maximum(grains * (_PROGRAMS // kv_heads) // max(1, grains.sum()), 1), grains)
    rows = np.repeat(np.arange(len(lengths)), counts)
    firsts = (counts.cumsum() - counts)[rows]
    counts = counts[rows]
    grains = grains[rows]
    numbers = np.arange(len(rows)) - firsts
    starts = grains * numbers // counts * _GRAIN
    ends = grains * (numbers + 1) // counts * _GRAIN
    return np.array([rows, block_offsets[rows], starts, np.minimum(ends, lengths[rows]), firsts, counts]).T


@dataclass(frozen=True, slots=True)
class Scratch:
    outputs: Tensor  # [part, head, dim]
    masses: Tensor  # [part, head]: the base-2 logarithm of the sum of the part's weights
    arrivals: Tensor  # [row, kv_head]: how many parts are done. Zero between launches.


def make_scratch(rows: int, heads: int, kv_heads: int, dim: int, device: torch.device) -> Scratch:
    outputs = torch.empty(most_parts(rows, kv_heads), heads, dim, dtype=torch.float32, device=device)
    return Scratch(outputs, torch.empty_like(outputs[..., 0]), outputs.new_zeros(rows, kv_heads, dtype=torch.int32))


def attend(
    q: Tensor,
    keys: Tensor,
    blocks: Tensor,
    parts: Tensor,
    scratch: Scratch,
    out: Tensor,
    scales: tuple[float, float] | None = None,
) -> None:
    """`q` and `out` are [row, head, dim], `keys` and `scales` are as in `rope_and_store`, and `parts` is flat."""
    heads = q.shape[1]
    (_, kv_heads, block_size, dim) = keys.shape
    _attend[(len(parts) // PART_WORDS * kv_heads,)](
        q,
        keys,
        blocks,
        parts,
        scratch.outputs,
        scratch.masses,
        scratch.arrivals,
        out,
        *(scales or (None, None)),
        kv_heads,
        heads // kv_heads,
        triton.next_power_of_2(heads // kv_heads),
        dim,
        dim**-0.5 / np.log(2).item(),
        block_size,
        keys.stride(1),
        min(_GRAIN, 8192 // dim),
        num_warps=2,
        num_stages=3 if scales else 2,  # Tiles of half the size need one more to keep as many bytes on their way.
        launch_pdl=overlaps(),
    )


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    blocks: tl.tensor,
    parts: tl.tensor,
    outputs: tl.tensor,
    masses: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    key_scale: tl.tensor | None,
    value_scale: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one part, for the GROUP of query heads that share a KV head. The last one of a row merges."""
    part = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    words = parts + part * 6
    row = tl.load(words)
    table = blocks + tl.load(words + 1)
    start = tl.load(words + 2)
    end = tl.load(words + 3)
    first = tl.load(words + 4)
    count = tl.load(words + 5)
    offsets = tl.arange(0, TILE)
    ahead = tl.load(table + (start + offsets) // BLOCK_SIZE, start + offsets < end, 0)
    await_inputs()
    if count > 0:
        HEADS: tl.constexpr = KV_HEADS * GROUP
        PADDED: tl.constexpr = max(16, GROUP_BLOCK)  # the least that tensor cores take
        members = tl.arange(0, PADDED)
        columns = tl.arange(0, DIM)[None, :]
        heads = kv_head * GROUP + members
        real = members < GROUP
        query = tl.load(q + (row * HEADS + heads[:, None]) * DIM + columns, real[:, None], 0.0)
        if key_scale is not None:
            total, top, mass = sum_fp8(
                query,
                SCALE * key_scale,
                keys + kv_head * HEAD_STRIDE,
                table,
                ahead,
                start,
                end,
                KV_HEADS * HEAD_STRIDE,
                BLOCK_SIZE,
            )
            total *= value_scale
        else:
            top = tl.full([PADDED], float("-inf"), tl.float32)
            mass = tl.zeros([PADDED], tl.float32)
            total = tl.zeros([PADDED, DIM], tl.float32)
            for tile in range(start, end, TILE):
                positions = tile + offsets
                inside = positions < end
                block = ahead.to(tl.int64)  # Read a pass early, so that the keys' loads need not wait for it.
                ahead = tl.load(table + (positions + TILE) // BLOCK_SIZE, positions + TILE < end, 0)
                places = (block * KV_HEADS + kv_head) * HEAD_STRIDE + positions % BLOCK_SIZE * DIM
                at = keys + places[:, None] + columns
                key = tl.load(at, inside[:, None], 0.0)
                value = tl.load(at + BLOCK_SIZE * DIM, inside[:, None], 0.0)
                scores = tl.where(inside[None, :], tl.dot(query, tl.trans(key)) * SCALE, float("-inf"))
                higher = tl.maximum(top, tl.max(scores, 1))
                weights = tl.exp2(scores - higher[:, None])
                fade = tl.exp2(top - higher)
                total = tl.dot(weights.to(value.dtype), value, total * fade[:, None])
                top = higher
                mass = mass * fade + tl.sum(weights, 1)
        total /= mass[:, None]
        if count == 1:
            tl.store(out + (row * HEADS + heads[:, None]) * DIM + columns, total, real[:, None])
        else:
            tl.store(outputs + (part * HEADS + heads[:, None]) * DIM + columns, total, real[:, None])
            tl.store(masses + part * HEADS + heads, top + tl.log2(mass), real)
            tl.debug_barrier()  # Every thread's stores come before the one thread's announcement.
            if tl.atomic_add(arrivals + row * KV_HEADS + kv_head, 1, sem="acq_rel") == count - 1:
                tl.store(arrivals + row * KV_HEADS + kv_head, 0)
                at_head = first * HEADS + kv_head * GROUP
                merged = out + (row * HEADS + kv_head * GROUP) * DIM
                _merge(outputs + at_head * DIM, masses + at_head, count, merged, HEADS, GROUP, GROUP_BLOCK, DIM)


@triton.jit
def _merge(
    outputs: tl.tensor,
    masses: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = max(1, 8192 // (GROUP_BLOCK * DIM))
    members = tl.arange(0, GROUP_BLOCK)[:, None]
    columns = tl.arange(0, DIM)[None, :]
    top = tl.full([GROUP_BLOCK, 1], float("-inf"), tl.float32)
    mass = tl.zeros([GROUP_BLOCK, 1], tl.float32)
    total = tl.zeros([GROUP_BLOCK, DIM], tl.float32)
    for start in range(0, count, PARTS):
        numbers = start + tl.arange(0, PARTS)[:, None, None]
        at = numbers * HEADS + members[None] % GROUP
        logs = tl.load(masses + at, numbers < count, float("-inf"), cache_modifier=".cg")
        values = tl.load(outputs + at * DIM + columns[None], numbers < count, 0.0, cache_modifier=".cg")
        higher = tl.maximum(top, tl.max(logs, 0))
        weights = tl.exp2(logs - higher[None])
        fade = tl.exp2(top - higher)
        total = total * fade + tl.sum(weights * values, 0)
        top = higher
        mass = mass * fade + tl.sum(weights, 0)
    tl.store(out + members * DIM + columns, total / mass, members < GROUP)
