"""The decoder's Triton kernels. Each computes in FP32.

No argument varies from step to step except through the grid, so nothing compiles after warm-up.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.e4m3 import to_e4m3
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.models.decoder import Tensor


@cache
def shared_memory_bytes(device: torch.device) -> int | None:
    """The most that a program can have. Triton's interpreter has no limit."""
    if device.type == "cpu":
        return None
    return int(torch.cuda.get_device_properties(device).shared_memory_per_block_optin)


@cache
def num_sms(device: torch.device) -> int:
    if device.type == "cpu":
        return 8
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@triton.jit
def _embed(
    table: tl.tensor,
    tokens: tl.tensor,
    feeds: tl.tensor,
    samples: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    feed = tl.load(feeds + row)
    token = tl.load(samples + feed, feed >= 0, tl.load(tokens + row)).to(tl.int64)
    tl.store(out + row * WIDTH + columns, tl.load(table + token * WIDTH + columns, columns < WIDTH), columns < WIDTH)


def embed(table: Tensor, tokens: Tensor, feeds: Tensor, samples: Tensor) -> Tensor:
    """A row whose feed is not -1 takes that one of the `samples` as its token."""
    out = table.new_empty(len(tokens), table.shape[1])
    width = table.shape[1]
    _embed[(len(tokens),)](table, tokens, feeds, samples, out, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs()
    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, total, inside)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain, inside)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """-> the RMS norm of x + residual, and that sum. With a residual, they overwrite the two."""
    out, total = (torch.empty_like(x), x) if residual is None else (x, residual)
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _add_norm[(rows,)](
        x, residual, weight, out, eps, width, block, num_warps=8 if block > 2048 else 4, launch_pdl=overlaps()
    )
    return out, total


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, BLOCK)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs()
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    block = 1024
    out = gate_up.new_empty(rows, width)
    _silu_mul[(rows * ceil_div(width, block),)](gate_up, out, width, block, launch_pdl=overlaps())
    return out


@triton.jit
def _store_kv(at: tl.tensor, x: tl.tensor, factor: tl.tensor | None, inside: tl.tensor) -> None:
    if factor is None:
        tl.store(at, x, inside)
    else:
        tl.store(at, to_e4m3(x.to(tl.float32) * factor), inside)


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
    eps: float,
    key_factor: tl.tensor | None,
    value_factor: tl.tensor | None,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """A program takes TILE heads of one token: of q, or of k and v."""
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    is_query = tl.program_id(1) < tl.cdiv(HEADS, TILE)
    head = (tl.program_id(1) - tl.where(is_query, 0, tl.cdiv(HEADS, TILE))) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.broadcast_to(tl.arange(0, HALF)[None, :], TILE, HALF)  # One shape for all spares shuffles.
    angles = rope + tl.load(positions + token).to(tl.int64) * DIM + columns
    cos = tl.load(angles)
    sin = tl.load(angles + HALF)
    slot = tl.load(slots + token).to(tl.int64)
    if NORM:
        gain = tl.where(is_query, q_norm, k_norm) + columns
        low_gain = tl.load(gain).to(tl.float32)
        high_gain = tl.load(gain + HALF).to(tl.float32)
    await_inputs()
    is_key = ~is_query & (head < KV_HEADS) & (slot >= 0)
    inside = is_key | (is_query & (head < HEADS))
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + tl.where(is_query, 0, HEADS) + head) * DIM + columns
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    value_low = tl.load(source + KV_HEADS * DIM, is_key)
    value_high = tl.load(source + KV_HEADS * DIM + HALF, is_key)
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low = low * scale * low_gain
        high = high * scale * high_gain
    low, high = low * cos - high * sin, high * cos + low * sin
    if is_query:
        query = queries + (token * HEADS + head) * DIM + columns
        tl.store(query, low, inside)
        tl.store(query + HALF, high, inside)
    else:
        key = keys + (slot // BLOCK_SIZE * KV_HEADS + head) * HEAD_STRIDE + slot % BLOCK_SIZE * DIM + columns
        _store_kv(key, low, key_factor, inside)
        _store_kv(key + HALF, high, key_factor, inside)
        _store_kv(key + BLOCK_SIZE * DIM, value_low, value_factor, inside)
        _store_kv(key + BLOCK_SIZE * DIM + HALF, value_high, value_factor, inside)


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
) -> None:
    """Rotates q into `queries`, [token, head, dim]. Writes k and v for each slot but -1.

    `keys` is one layer's view of the pool, [block, kv_head, token, dim]; its values follow each run of tokens.
    With `scales` it is uint8, and takes keys and values in E4M3, divided by those.
    """
    _, kv_heads, block_size, dim = keys.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    tile = 8
    grid = (qkv.shape[0], ceil_div(heads, tile) + ceil_div(kv_heads, tile))
    shape = (heads, kv_heads, dim, block_size, keys.stride(1), tile)
    _rope_and_store[grid](
        qkv,
        positions,
        slots,
        rope,
        *norms,
        queries,
        keys,
        eps,
        *((1 / scales[0], 1 / scales[1]) if scales else (None, None)),
        *shape,
        norms[0] is not None,
        num_warps=2,
        launch_pdl=overlaps(),
    )
