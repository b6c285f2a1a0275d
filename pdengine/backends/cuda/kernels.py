"""The decoder's Triton kernels. Each computes in FP32.

No argument varies from step to step except through the grid, so nothing compiles after warm-up.
"""

import torch
import triton
import triton.language as tl

from pdengine.model.decoder import Tensor


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    if ADD:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    tl.store(x + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain, inside)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """In place: `residual` becomes x + residual, and `x` the RMS norm of that."""
    total = torch.empty_like(x) if residual is None else residual
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _add_norm[(rows,)](x, total, weight, eps, width, block, residual is not None, num_warps=8 if block > 2048 else 4)
    return x, total


@triton.jit
def _matrix_vector(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, OUT: tl.constexpr, IN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * 2 + tl.arange(0, 2)
    total = tl.zeros([2, BLOCK], tl.float32)
    for start in range(0, IN, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        tile = tl.load(weight + rows[:, None] * IN + columns, (rows[:, None] < OUT) & (columns < IN), 0.0)
        total += tile.to(tl.float32) * tl.load(x + columns, columns < IN, 0.0).to(tl.float32)
    tl.store(out + rows, tl.sum(total, 1), rows < OUT)


def matrix_vector(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """[1, in] times [out, in]. For a single row this reads the weights faster than cuBLAS does."""
    outputs, inputs = weight.shape
    out, block = x.new_empty(1, outputs, dtype=dtype), min(2048, triton.next_power_of_2(inputs))
    _matrix_vector[(-(-outputs // 2),)](x, weight, out, outputs, inputs, block, num_warps=max(1, block // 256))
    return out


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, BLOCK)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    rows, width, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(rows, width)
    _silu_mul[(rows * -(-width // block),)](gate_up, out, width, block)
    return out


@triton.jit
def _rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    cos_sin: tl.tensor,
    norm: tl.tensor,
    eps: float,
    HALF: tl.constexpr,
    NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`heads` points at the first halves, [head, HALF]. Returns both halves."""
    columns = tl.arange(0, HALF)[None, :]
    low = tl.load(heads, inside, 0.0).to(tl.float32)
    high = tl.load(heads + HALF, inside, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(norm + columns).to(tl.float32)
        high *= scale * tl.load(norm + HALF + columns).to(tl.float32)
    cos, sin = tl.load(cos_sin + columns), tl.load(cos_sin + HALF + columns)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    keys: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """A program takes TILE heads of one token: of q, or of k and v."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, DIM // 2)[None, :]
    row = qkv + token * (HEADS + 2 * KV_HEADS) * DIM + columns
    cos_sin = rope + tl.load(positions + token).to(tl.int64) * DIM
    if tl.program_id(1) < tl.cdiv(HEADS, TILE):
        head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
        inside = head < HEADS
        low, high = _rotate(row + head * DIM, inside, cos_sin, q_norm, eps, DIM // 2, NORM)
        tl.store(row + head * DIM, low, inside)
        tl.store(row + head * DIM + DIM // 2, high, inside)
    else:
        head = (tl.program_id(1) - tl.cdiv(HEADS, TILE)) * TILE + tl.arange(0, TILE)[:, None]
        slot = tl.load(slots + token).to(tl.int64)
        inside = (head < KV_HEADS) & (slot >= 0)
        low, high = _rotate(row + (HEADS + head) * DIM, inside, cos_sin, k_norm, eps, DIM // 2, NORM)
        key = keys + (slot // BLOCK_SIZE * KV_HEADS + head) * HEAD_STRIDE + slot % BLOCK_SIZE * DIM + columns
        tl.store(key, low, inside)
        tl.store(key + DIM // 2, high, inside)
        value = row + (HEADS + KV_HEADS + head) * DIM
        tl.store(key + BLOCK_SIZE * DIM, tl.load(value, inside), inside)
        tl.store(key + BLOCK_SIZE * DIM + DIM // 2, tl.load(value + DIM // 2, inside), inside)


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    rope: Tensor,
    norms: tuple[Tensor | None, Tensor | None],
    keys: Tensor,
    eps: float,
) -> Tensor:
    """Rotates q in place and returns it as [token, head, dim]. Writes k and v for each slot but -1.

    `keys` is one layer's view of the pool, [block, kv_head, token, dim]; its values follow each run of tokens.
    """
    _, kv_heads, block_size, dim = keys.shape
    heads, tile = qkv.shape[1] // dim - 2 * kv_heads, 8
    grid = (qkv.shape[0], -(-heads // tile) + -(-kv_heads // tile))
    shape = (heads, kv_heads, dim, block_size, keys.stride(1), tile)
    _rope_and_store[grid](qkv, positions, slots, rope, *norms, keys, eps, *shape, norms[0] is not None, num_warps=2)
    return qkv.view(qkv.shape[0], -1, dim)[:, :heads]
