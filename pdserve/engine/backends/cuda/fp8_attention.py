"""The loop of decode attention over FP8 KV.

Tensor cores take a tile from shared memory 16 bits at a time, and a tile of bytes would cost a load for each value. So
the pool is read as pairs of bytes, and a head's even and odd columns go through products of their own, in FP16.
"""

import triton
import triton.language as tl

from pdserve.engine.backends.cuda.e4m3 import split_e4m3


@triton.jit
def sum_fp8(
    query: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    table: tl.tensor,
    ahead: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`keys` is at the KV head, and `ahead` has the first tile's blocks.

    -> for each row of `query`: the weighted sum of the values as stored, the top score, and the sum of the weights
    """
    ROWS: tl.constexpr = query.shape[0]
    PAIRS: tl.constexpr = query.shape[1] // 2
    TILE: tl.constexpr = ahead.shape[0]
    # A power of two brings the query into FP16's range without rounding it.
    wide = query.to(tl.float32)
    exponent = tl.maximum(tl.max(tl.abs(wide)), 1e-30).to(tl.int32, bitcast=True) & 0x7F800000
    power = (exponent - (12 << 23)).to(tl.float32, bitcast=True)
    even_query, odd_query = tl.split(tl.reshape((wide / power).to(tl.float16), [ROWS, PAIRS, 2]))
    scale *= power

    pairs = keys.to(tl.pointer_type(tl.int16)) + tl.arange(0, PAIRS)[None, :]
    offsets = tl.arange(0, TILE)
    top = tl.full([ROWS], float("-inf"), tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    evens = tl.zeros([ROWS, PAIRS], tl.float32)
    odds = tl.zeros([ROWS, PAIRS], tl.float32)
    for tile in range(start, end, TILE):
        positions = tile + offsets
        inside = positions < end
        block = ahead.to(tl.int64)
        ahead = tl.load(table + (positions + TILE) // BLOCK_SIZE, positions + TILE < end, 0)
        at = pairs + (block * (BLOCK_STRIDE // 2) + positions % BLOCK_SIZE * PAIRS)[:, None]
        key = tl.load(at, inside[:, None], 0)
        value = tl.load(at + BLOCK_SIZE * PAIRS, inside[:, None], 0)
        even, odd = split_e4m3(tl.trans(key))
        scores = tl.where(inside[None, :], tl.dot(odd_query, odd, tl.dot(even_query, even)) * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(top - higher)
        even, odd = split_e4m3(value)
        evens = tl.dot(weights.to(tl.float16), even, evens * fade[:, None])
        odds = tl.dot(weights.to(tl.float16), odd, odds * fade[:, None])
        top = higher
        mass = mass * fade + tl.sum(weights, 1)
    return tl.interleave(evens, odds), top, mass
