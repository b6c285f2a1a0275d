"""Copies the contexts of a step's chunks out of the pool, end to end and in 16 bits.

Hopper's attention kernel is faster on such runs than on blocks, and reads no FP8 KV for queries in 16 bits.
"""

import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.e4m3 import split_e4m3
from pdserve.engine.models.decoder import Tensor

_TILE = 16  # keys


def gather(
    keys: Tensor,
    blocks: Tensor,
    block_offsets: Tensor,
    key_offsets: Tensor,
    items: range,
    longest: int,
    out: Tensor,
    scales: tuple[float, float] | None = None,
) -> None:
    """`keys` and `scales` are as in `rope_and_store`, and `out` is [k|v, key, kv_head, dim]."""
    _, kv_heads, block_size, dim = keys.shape
    _gather[(ceil_div(longest, _TILE) * kv_heads, len(items))](
        keys,
        blocks,
        block_offsets,
        key_offsets,
        items.start,
        out[0],
        out[1],
        *(scales or (None, None)),
        kv_heads,
        dim,
        block_size,
        keys.stride(1),
        _TILE,
    )


@triton.jit
def _load(
    keys: tl.tensor, places: tl.tensor, inside: tl.tensor, scale: tl.tensor | None, DIM: tl.constexpr
) -> tl.tensor:
    if scale is not None:
        pairs = keys.to(tl.pointer_type(tl.int16)) + places * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
        even, odd = split_e4m3(tl.load(pairs, inside, 0))
        rows = tl.interleave(even, odd).to(tl.float32) * scale
    else:
        rows = tl.load(keys + places * DIM + tl.arange(0, DIM)[None, :], inside, 0.0).to(tl.float32)
    return rows


@triton.jit(do_not_specialize=["first_item"])
def _gather(
    keys: tl.tensor,
    blocks: tl.tensor,
    block_offsets: tl.tensor,
    key_offsets: tl.tensor,
    first_item: int,
    out_keys: tl.tensor,
    out_values: tl.tensor,
    key_scale: tl.tensor | None,
    value_scale: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    item = first_item + tl.program_id(1)
    kv_head = tl.program_id(0) % KV_HEADS
    positions = tl.program_id(0) // KV_HEADS * TILE + tl.arange(0, TILE)
    start = tl.load(key_offsets + item)
    inside = positions < tl.load(key_offsets + item + 1) - start
    block = tl.load(blocks + tl.load(block_offsets + item) + positions // BLOCK_SIZE, inside, 0).to(tl.int64)
    places = ((block * KV_HEADS + kv_head) * (HEAD_STRIDE // DIM) + positions % BLOCK_SIZE)[:, None]
    inside = inside[:, None]
    key = _load(keys, places, inside, key_scale, DIM)
    value = _load(keys, places + BLOCK_SIZE, inside, value_scale, DIM).to(out_values.dtype.element_ty)
    at = ((start + positions[:, None]) * KV_HEADS + kv_head) * DIM + tl.arange(0, DIM)[None, :]
    # Attention reads on into the next sequence with weights of 0, which would not cancel a value that overflowed.
    # The key takes the fault over, and so spoils only its own sequence.
    finite = tl.abs(value) < float("inf")
    tl.store(out_keys + at, tl.where(finite, key, float("nan")), inside)
    tl.store(out_values + at, tl.where(finite, value, 0.0), inside)
