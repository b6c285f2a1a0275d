"""Triton kernels for embedding, RMSNorm and RoPE, and the GPU properties that launches depend on.

Each kernel computes in FP32. Only a kernel's grid varies from step to step, so nothing compiles after warm-up.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.e4m3 import to_e4m3
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.ops import Tensor


@cache
def shared_memory_bytes(device: torch.device) -> int | None:
    """The most shared memory that one program can have. It is None in Triton's interpreter, which has no limit."""
    if device.type == "cpu":
        return None
    return int(torch.cuda.get_device_properties(device).shared_memory_per_block_optin)


@cache
def num_sms(device: torch.device) -> int:
    if device.type == "cpu":
        return 8
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def embed(table: Tensor, tokens: Tensor, feeds: Tensor, samples: Tensor) -> Tensor:
    """Looks up an embedding for each row. A row's token is `samples[feed]` if its feed is not -1."""
    hidden = table.shape[1]
    out = table.new_empty(len(tokens), hidden)
    _embed[(len(tokens),)](table, tokens, feeds, samples, out, HIDDEN=hidden, BLOCK=triton.next_power_of_2(hidden))
    return out


@triton.jit
def _embed(
    table: tl.tensor,
    tokens: tl.tensor,
    feeds: tl.tensor,
    samples: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    feed = tl.load(feeds + row)
    token = tl.load(samples + feed, feed >= 0, tl.load(tokens + row)).to(tl.int64)
    out_ptrs = out + row * HIDDEN + columns
    embedding = tl.load(table + token * HIDDEN + columns, columns < HIDDEN)
    tl.store(out_ptrs, embedding, columns < HIDDEN)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of x + residual, or with a bias its LayerNorm, and that sum as the new residual.

    If there is a residual, the two results overwrite `x` and `residual`.
    """
    if residual is None:
        out = torch.empty_like(x)
        new_residual = x
    else:
        out = x
        new_residual = residual
    num_tokens, hidden = x.shape
    block = triton.next_power_of_2(hidden)
    _add_norm[(num_tokens,)](
        x,
        residual,
        weight,
        bias,
        out,
        eps,
        HIDDEN=hidden,
        BLOCK=block,
        num_warps=8 if block > 2048 else 4,
        launch_pdl=overlaps(),
    )
    return out, new_residual


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    norm_weight = tl.load(weight + columns, mask=mask).to(tl.float32)
    await_inputs()
    values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(residual + offsets, values, mask=mask)
    out_ptrs = out + offsets
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values) / HIDDEN, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(values * values) / HIDDEN + eps)
    normed = values * inverse_rms * norm_weight
    if bias is not None:
        normed += tl.load(bias + columns, mask=mask).to(tl.float32)
    tl.store(out_ptrs, normed, mask=mask)


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    rope: Tensor,
    norms: tuple[Tensor | None, Tensor | None],
    queries: Tensor,
    keys: Tensor,
    eps: float,
    scales: tuple[float, float] | None = None,
    *,
    gates: Tensor | None = None,
    tables: tuple[Tensor, Tensor] | None = None,
    mrope: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Applies RoPE to q and k. Writes q to `queries`, [token, head, dim], and k and v to the KV cache.

    `keys` is one layer's view of the KV pool, [block, kv_head, token, dim]. In memory, a head's values in a block come
    right after its keys. A token whose slot is -1 writes no KV.

    With `scales`, the pool is uint8, and holds the keys and values in E4M3, divided by their scale.

    With `gates`, each query head in `qkv` is followed by its gate, which is copied there.

    `tables` are block tables, and where each token's own begins. With them, a token's KV goes to its position in that
    table, and its slot only says whether it is padding.

    `mrope` has the positions that M-RoPE rotates by, as [token, axis], and the axis of each pair of a head.
    """
    _, num_kv_heads, block_size, head_dim = keys.shape
    num_heads = queries.shape[1]
    block_tables, table_offsets = tables or (None, None)
    rope_positions, rope_axes = mrope or (None, None)
    q_norm, k_norm = norms
    # With fewer than 1,024 values for each program, a long step would not reach the memory's bandwidth.
    block_heads = max(8, 1024 // head_dim)
    head_tiles = ceil_div(num_heads, block_heads) + ceil_div(num_kv_heads, block_heads)
    _rope_and_store[(qkv.shape[0], head_tiles)](
        qkv,
        positions,
        slots,
        rope,
        q_norm,
        k_norm,
        queries,
        keys,
        gates,
        block_tables,
        table_offsets,
        rope_positions,
        rope_axes,
        eps,
        inverse_key_scale=1 / scales[0] if scales else None,
        inverse_value_scale=1 / scales[1] if scales else None,
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        KV_BLOCK_SIZE=block_size,
        HEAD_STRIDE=keys.stride(1),
        BLOCK_HEADS=block_heads,
        QK_NORM=q_norm is not None,
        num_warps=2,
        launch_pdl=overlaps(),
    )


@triton.jit
def _store_kv(pointers: tl.tensor, values: tl.tensor, inverse_scale: tl.tensor | None, mask: tl.tensor) -> None:
    if inverse_scale is None:
        tl.store(pointers, values, mask=mask)
    else:
        tl.store(pointers, to_e4m3(values.to(tl.float32) * inverse_scale), mask=mask)


@triton.jit
def _load_rotation(
    rope: tl.tensor, position: tl.tensor, pairs: tl.tensor, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    cos_ptrs = rope + position.to(tl.int64) * HEAD_DIM + pairs
    return tl.load(cos_ptrs), tl.load(cos_ptrs + HEAD_DIM // 2)


@triton.jit
def _load_mrope_rotation(
    rope: tl.tensor, token_positions: tl.tensor, axes: tl.tensor, pairs: tl.tensor, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Text has one position on all three axes, and reads no more of the table than without M-RoPE."""
    time = tl.load(token_positions)
    row = tl.load(token_positions + 1)
    column = tl.load(token_positions + 2)
    cos, sin = _load_rotation(rope, time, pairs, HEAD_DIM)
    if (row != time) | (column != time):
        axis = tl.load(axes + pairs)
        row_cos, row_sin = _load_rotation(rope, row, pairs, HEAD_DIM)
        column_cos, column_sin = _load_rotation(rope, column, pairs, HEAD_DIM)
        cos = tl.where(axis == 0, cos, tl.where(axis == 1, row_cos, column_cos))
        sin = tl.where(axis == 0, sin, tl.where(axis == 1, row_sin, column_sin))
    return cos, sin


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor | None,
    block_tables: tl.tensor | None,
    table_offsets: tl.tensor | None,
    rope_positions: tl.tensor | None,
    rope_axes: tl.tensor | None,
    eps: float,
    inverse_key_scale: tl.tensor | None,
    inverse_value_scale: tl.tensor | None,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    QK_NORM: tl.constexpr,
) -> None:
    """Each program handles BLOCK_HEADS heads of one token: either query heads, or key and value heads.

    `low` and `high` are the two halves of a head, which RoPE rotates into each other.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    is_query = tl.program_id(1) < tl.cdiv(HEADS, BLOCK_HEADS)
    head_tile = tl.program_id(1) - tl.where(is_query, 0, tl.cdiv(HEADS, BLOCK_HEADS))
    heads = head_tile * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    # Giving every tensor the same shape avoids shuffles between threads.
    columns = tl.broadcast_to(tl.arange(0, HALF)[None, :], BLOCK_HEADS, HALF)
    position = tl.load(positions + token)
    if rope_positions is None:
        cos, sin = _load_rotation(rope, position, columns, HEAD_DIM)
    else:
        cos, sin = _load_mrope_rotation(rope, rope_positions + 3 * token, rope_axes, columns, HEAD_DIM)
    slot = tl.load(slots + token).to(tl.int64)
    if block_tables is not None:
        block = tl.load(block_tables + tl.load(table_offsets + token) + position // KV_BLOCK_SIZE, slot >= 0, 0)
        slot = tl.where(slot >= 0, block.to(tl.int64) * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE, -1)
    if QK_NORM:
        norm_ptrs = tl.where(is_query, q_norm, k_norm) + columns
        norm_low = tl.load(norm_ptrs).to(tl.float32)
        norm_high = tl.load(norm_ptrs + HALF).to(tl.float32)
    await_inputs()

    kv_mask = ~is_query & (heads < KV_HEADS) & (slot >= 0)
    mask = kv_mask | (is_query & (heads < HEADS))
    QUERY_STRIDE: tl.constexpr = 1 if gates is None else 2
    first_key_head = QUERY_STRIDE * HEADS
    qkv_heads = token * (first_key_head + 2 * KV_HEADS) + tl.where(
        is_query, QUERY_STRIDE * heads, first_key_head + heads
    )
    qk_ptrs = qkv + qkv_heads * HEAD_DIM + columns
    low = tl.load(qk_ptrs, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(qk_ptrs + HALF, mask=mask, other=0.0).to(tl.float32)
    value_low = tl.load(qk_ptrs + KV_HEADS * HEAD_DIM, mask=kv_mask)
    value_high = tl.load(qk_ptrs + KV_HEADS * HEAD_DIM + HALF, mask=kv_mask)
    if gates is not None:
        gate_low = tl.load(qk_ptrs + HEAD_DIM, mask=mask & is_query)
        gate_high = tl.load(qk_ptrs + HEAD_DIM + HALF, mask=mask & is_query)
    if QK_NORM:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        low = low * inverse_rms * norm_low
        high = high * inverse_rms * norm_high
    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin

    if is_query:
        query_offsets = (token * HEADS + heads) * HEAD_DIM + columns
        tl.store(queries + query_offsets, rotated_low, mask=mask)
        tl.store(queries + query_offsets + HALF, rotated_high, mask=mask)
        if gates is not None:
            tl.store(gates + query_offsets, gate_low, mask=mask)
            tl.store(gates + query_offsets + HALF, gate_high, mask=mask)
    else:
        head_ptrs = keys + (slot // KV_BLOCK_SIZE * KV_HEADS + heads) * HEAD_STRIDE
        key_ptrs = head_ptrs + slot % KV_BLOCK_SIZE * HEAD_DIM + columns
        _store_kv(key_ptrs, rotated_low, inverse_key_scale, mask)
        _store_kv(key_ptrs + HALF, rotated_high, inverse_key_scale, mask)
        _store_kv(key_ptrs + KV_BLOCK_SIZE * HEAD_DIM, value_low, inverse_value_scale, mask)
        _store_kv(key_ptrs + KV_BLOCK_SIZE * HEAD_DIM + HALF, value_high, inverse_value_scale, mask)
