"""The inner loop of decode attention over FP8 KV.

Tensor cores take a tile from shared memory 16 bits at a time, and a tile of bytes would cost a load for each value. So
the pool is read as pairs of bytes, and a head's even and odd columns go through separate dot products, in FP16.
"""

import triton
import triton.language as tl

from pdserve.engine.backends.cuda.e4m3 import split_e4m3


@triton.jit
def attend_fp8_split(
    query: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    table: tl.tensor,
    next_blocks: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`keys` points at the KV head, and `next_blocks` holds the blocks of the first tile.

    For each row of `query`, it returns the weighted sum of the values as they are stored, the highest score, and the
    sum of the weights.
    """
    ROWS: tl.constexpr = query.shape[0]
    PAIRS: tl.constexpr = query.shape[1] // 2
    TILE: tl.constexpr = next_blocks.shape[0]
    # Dividing by a power of two brings the query into FP16's range without rounding it.
    query_fp32 = query.to(tl.float32)
    exponent_bits = tl.maximum(tl.max(tl.abs(query_fp32)), 1e-30).to(tl.int32, bitcast=True) & 0x7F800000
    power = (exponent_bits - (12 << 23)).to(tl.float32, bitcast=True)
    even_query, odd_query = tl.split(tl.reshape((query_fp32 / power).to(tl.float16), [ROWS, PAIRS, 2]))
    scale *= power

    pairs = keys.to(tl.pointer_type(tl.int16)) + tl.arange(0, PAIRS)[None, :]
    offsets = tl.arange(0, TILE)
    max_score = tl.full([ROWS], float("-inf"), tl.float32)
    weight_sum = tl.zeros([ROWS], tl.float32)
    even_total = tl.zeros([ROWS, PAIRS], tl.float32)
    odd_total = tl.zeros([ROWS, PAIRS], tl.float32)
    for tile in range(start, end, TILE):
        positions = tile + offsets
        is_key = positions < end
        blocks = next_blocks.to(tl.int64)
        next_blocks = tl.load(table + (positions + TILE) // BLOCK_SIZE, positions + TILE < end, 0)
        key_pointers = pairs + (blocks * (BLOCK_STRIDE // 2) + positions % BLOCK_SIZE * PAIRS)[:, None]
        key = tl.load(key_pointers, is_key[:, None], 0)
        value = tl.load(key_pointers + BLOCK_SIZE * PAIRS, is_key[:, None], 0)
        even_key, odd_key = split_e4m3(tl.trans(key))
        dots = tl.dot(odd_query, odd_key, tl.dot(even_query, even_key))
        scores = tl.where(is_key[None, :], dots * scale, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        even_value, odd_value = split_e4m3(value)
        even_total = tl.dot(weights.to(tl.float16), even_value, even_total * rescale[:, None])
        odd_total = tl.dot(weights.to(tl.float16), odd_value, odd_total * rescale[:, None])
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
    return tl.interleave(even_total, odd_total), max_score, weight_sum
