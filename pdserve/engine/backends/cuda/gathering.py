"""Copies the contexts of a step's chunks out of the pool, end to end and in 16 bits.

Hopper's attention kernel is faster on contiguous KV than on blocks, and it reads no FP8 KV for 16-bit queries.
"""

import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.e4m3 import split_e4m3
from pdserve.engine.layers.ops import Tensor

_TILE_KEYS = 16


def gather(
    keys: Tensor,
    *,
    block_tables: Tensor,
    table_offsets: Tensor,
    key_offsets: Tensor,
    num_sequences: int,
    max_length: int,
    out: Tensor,
    scales: tuple[float, float] | None = None,
) -> None:
    """`keys` and `scales` are as in `rope_and_store`.

    `out` is [k|v, key, kv_head, dim], and sequence i goes to its keys from `key_offsets[i]` to `key_offsets[i + 1]`.
    """
    _, num_kv_heads, block_size, head_dim = keys.shape
    key_scale, value_scale = scales or (None, None)
    _gather[(ceil_div(max_length, _TILE_KEYS) * num_kv_heads, num_sequences)](
        keys,
        block_tables,
        table_offsets,
        key_offsets,
        out[0],
        out[1],
        key_scale,
        value_scale,
        KV_HEADS=num_kv_heads,
        DIM=head_dim,
        BLOCK_SIZE=block_size,
        HEAD_STRIDE=keys.stride(1),
        TILE=_TILE_KEYS,
    )


@triton.jit
def load_rows(pool: tl.tensor, rows: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Returns keys or values in 16 bits. Those of an FP8 pool have yet to be multiplied by their scale."""
    if pool.dtype.element_ty == tl.uint8:
        pairs = pool.to(tl.pointer_type(tl.int16)) + rows * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
        even, odd = split_e4m3(tl.load(pairs, mask, 0))
        values = tl.interleave(even, odd)
    else:
        values = tl.load(pool + rows * DIM + tl.arange(0, DIM)[None, :], mask, 0.0)
    return values


@triton.jit
def _gather(
    keys: tl.tensor,
    block_tables: tl.tensor,
    table_offsets: tl.tensor,
    key_offsets: tl.tensor,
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
    sequence = tl.program_id(1)
    kv_head = tl.program_id(0) % KV_HEADS
    positions = tl.program_id(0) // KV_HEADS * TILE + tl.arange(0, TILE)
    first_key = tl.load(key_offsets + sequence)
    is_key = positions < tl.load(key_offsets + sequence + 1) - first_key
    table = block_tables + tl.load(table_offsets + sequence)
    blocks = tl.load(table + positions // BLOCK_SIZE, is_key, 0).to(tl.int64)
    key_rows = ((blocks * KV_HEADS + kv_head) * (HEAD_STRIDE // DIM) + positions % BLOCK_SIZE)[:, None]
    mask = is_key[:, None]
    key = load_rows(keys, key_rows, mask, DIM).to(tl.float32)
    value = load_rows(keys, key_rows + BLOCK_SIZE, mask, DIM).to(tl.float32)
    if key_scale is not None:
        key *= key_scale
        value *= value_scale
    value = value.to(out_values.dtype.element_ty)
    out_offsets = ((first_key + positions[:, None]) * KV_HEADS + kv_head) * DIM + tl.arange(0, DIM)[None, :]
    # Attention reads on into the next sequence with weights of 0, which would not cancel a value that is not finite.
    # So the fault is moved from the value to its key, where it spoils only its own sequence.
    is_finite = tl.abs(value) < float("inf")
    tl.store(out_keys + out_offsets, tl.where(is_finite, key, float("nan")), mask)
    tl.store(out_values + out_offsets, tl.where(is_finite, value, 0.0), mask)
