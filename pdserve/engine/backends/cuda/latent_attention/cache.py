"""Writes and reads the cache of latent attention.

`pages` is always one layer's view of the pool, [block, token, latent | rotated part]. If a `scale` is given, the pool
is uint8, and holds E4M3 values that were divided by that scale.
"""

import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.e4m3 import split_e4m3, to_e4m3
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.layers.ops import Tensor

_HEADS_PER_PROGRAM = 8


def norm_rope_and_store(
    q: Tensor,
    kv: Tensor,
    *,
    positions: Tensor,
    slots: Tensor,
    rope_table: Tensor,
    latent_dim: int,
    eps: float,
    queries: Tensor,
    pages: Tensor,
    scale: float | None,
) -> None:
    """Rotates `q` into `queries`, [token, head, dim]. Norms and rotates `kv`, and caches it unless its slot is -1.

    `q` and `kv` have a row for each token, and may be views of wider rows.
    """
    _, num_heads, key_dim = queries.shape
    rope_dim = kv.shape[1] - latent_dim
    _norm_rope_and_store[(len(q), 1 + ceil_div(num_heads, _HEADS_PER_PROGRAM))](
        q,
        kv,
        positions,
        slots,
        rope_table,
        queries,
        pages,
        eps,
        1 / scale if scale else None,
        Q_STRIDE=q.stride(0),
        KV_STRIDE=kv.stride(0),
        HEADS=num_heads,
        LATENT=latent_dim,
        ROPE=rope_dim,
        NOPE=key_dim - rope_dim,
        NOPE_BLOCK=triton.next_power_of_2(key_dim - rope_dim),
        BLOCK_SIZE=pages.shape[1],
        BLOCK_STRIDE=pages.stride(0),
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        num_warps=2,
        launch_pdl=overlaps(),
    )


@triton.jit
def _norm_rope_and_store(
    q: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope_table: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    eps: float,
    inverse_scale: tl.tensor | None,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    NOPE: tl.constexpr,
    NOPE_BLOCK: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """A token's first program writes its row of the cache. Each of its others takes BLOCK_HEADS of its queries."""
    token = tl.program_id(0).to(tl.int64)
    rope_columns = tl.arange(0, ROPE)
    # RoPE mixes each column with the one that lies half of the rotated part away.
    partners = (rope_columns + ROPE // 2) % ROPE
    angles = rope_table + tl.load(positions + token).to(tl.int64) * ROPE + rope_columns % (ROPE // 2)
    cos = tl.load(angles)
    signed_sin = tl.load(angles + ROPE // 2) * tl.where(rope_columns < ROPE // 2, -1.0, 1.0)
    slot = tl.load(slots + token).to(tl.int64)
    await_inputs()

    if tl.program_id(1) == 0:
        kv_row = kv + token * KV_STRIDE
        latent_columns = tl.arange(0, LATENT)
        latent = tl.load(kv_row + latent_columns).to(tl.float32)
        key = tl.load(kv_row + LATENT + rope_columns) * cos + tl.load(kv_row + LATENT + partners) * signed_sin
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps)
        cached_row = pages + slot // BLOCK_SIZE * BLOCK_STRIDE + slot % BLOCK_SIZE * (LATENT + ROPE)
        if inverse_scale is None:
            tl.store(cached_row + latent_columns, latent, slot >= 0)
            tl.store(cached_row + LATENT + rope_columns, key, slot >= 0)
        else:
            tl.store(cached_row + latent_columns, to_e4m3(latent * inverse_scale), slot >= 0)
            tl.store(cached_row + LATENT + rope_columns, to_e4m3(key * inverse_scale), slot >= 0)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        is_head = heads < HEADS
        sources = q + token * Q_STRIDE + heads * (ROPE + NOPE)
        nope_columns = ROPE + tl.arange(0, NOPE_BLOCK)[None, :]
        nope_mask = is_head & (nope_columns < ROPE + NOPE)
        nope = tl.load(sources + nope_columns, nope_mask)
        rotated = tl.load(sources + rope_columns[None, :], is_head) * cos[None, :]
        rotated += tl.load(sources + partners[None, :], is_head) * signed_sin[None, :]
        destinations = queries + (token * HEADS + heads) * (ROPE + NOPE)
        tl.store(destinations + rope_columns[None, :], rotated, is_head)
        tl.store(destinations + nope_columns, nope, nope_mask)


@triton.jit
def load_cached(
    pages: tl.tensor, offsets: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns [key, WIDTH] values from `offsets` on, as they are stored and so without their scale."""
    if pages.dtype.element_ty == tl.uint8:
        pair_offsets = tl.multiple_of(offsets // 2, 8)[:, None] + tl.arange(0, WIDTH // 2)[None, :]
        even, odd = split_e4m3(tl.load(pages.to(tl.pointer_type(tl.int16)) + pair_offsets, mask[:, None], 0))
        values = tl.interleave(even, odd).to(DTYPE)
    else:
        values = tl.load(pages + offsets[:, None] + tl.arange(0, WIDTH)[None, :], mask[:, None], 0.0)
    return values
