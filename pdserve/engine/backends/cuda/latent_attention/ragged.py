"""Attention over keys and values that lie end to end, for GPUs and head sizes that FlashInfer's fa3 does not take.

Every head has its own keys and values. A *log-sum* is the base-2 logarithm of the sum of a query's softmax weights
before they are normalized, as FlashInfer returns it too.
"""

import math

import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.layers.ops import Tensor

_MERGED_HEADS = 8


def attend_ragged(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_queries: int,
    first_dim: int,
    softmax_scale: float,
    is_causal: bool,
    out: Tensor,
    log_sums: Tensor,
) -> None:
    """The tensors are [token, head, dim]. Keys and values are views with equal strides, and the rest is contiguous.

    If `is_causal`, a sequence's queries are its last tokens. A key is read as two parts, of which the first has
    `first_dim` values, so that a size such as 192 needs no padding.
    """
    _, num_heads, key_dim = queries.shape
    value_dim = values.shape[2]
    is_wide = value_dim > 128 or key_dim > 192
    block_queries = 64 if is_wide else 128
    launch_pipelined(
        _attend_ragged,
        grid=(ceil_div(max_queries, block_queries), num_heads, len(query_offsets) - 1),
        stages=3,
        limit_bytes=kernels.shared_memory_bytes(queries.device),
        queries=queries,
        keys=keys,
        values=values,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        out=out,
        log_sums=log_sums,
        score_scale=softmax_scale / math.log(2),
        is_causal=int(is_causal),
        HEADS=num_heads,
        KV_HEAD_STRIDE=keys.stride(1),
        FIRST=first_dim,
        SECOND=key_dim - first_dim,
        SECOND_BLOCK=triton.next_power_of_2(key_dim - first_dim),
        VALUE=value_dim,
        VALUE_BLOCK=triton.next_power_of_2(value_dim),
        BLOCK_QUERIES=block_queries,
        BLOCK_KEYS=32 if is_wide else 64,
        num_warps=block_queries // 16,
    )


@triton.jit(do_not_specialize=["is_causal"])
def _attend_ragged(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    score_scale: float,
    is_causal: int,
    HEADS: tl.constexpr,
    KV_HEAD_STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    SECOND_BLOCK: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    first_row = tl.load(query_offsets + sequence)
    num_queries = tl.load(query_offsets + sequence + 1) - first_row
    first_key = tl.load(key_offsets + sequence)
    num_keys = tl.load(key_offsets + sequence + 1) - first_key
    # The last queries have the most keys, so they start first.
    indices = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    is_query = indices < num_queries
    key_ends = tl.where(is_causal != 0, num_keys - num_queries + indices + 1, num_keys)
    end = tl.max(tl.where(is_query, key_ends, 0))

    first_columns = tl.arange(0, FIRST)[None, :]
    second_columns = FIRST + tl.arange(0, SECOND_BLOCK)[None, :]
    in_key = second_columns < FIRST + SECOND
    value_columns = tl.arange(0, VALUE_BLOCK)[None, :]
    query_heads = (first_row + indices).to(tl.int64) * HEADS + head
    query_rows = queries + query_heads[:, None] * (FIRST + SECOND)
    first_query = tl.load(query_rows + first_columns, is_query[:, None], 0.0)
    second_query = tl.load(query_rows + second_columns, is_query[:, None] & in_key, 0.0)

    max_scores = tl.full([BLOCK_QUERIES], float("-inf"), tl.float32)
    weight_sum = tl.zeros([BLOCK_QUERIES], tl.float32)
    total = tl.zeros([BLOCK_QUERIES, VALUE_BLOCK], tl.float32)
    for tile in range(0, end, BLOCK_KEYS):
        positions = tile + tl.arange(0, BLOCK_KEYS)
        is_key = positions[:, None] < end
        kv_rows = ((first_key + positions[:, None]).to(tl.int64) * HEADS + head) * KV_HEAD_STRIDE
        first_part = tl.load(keys + kv_rows + first_columns, is_key, 0.0)
        second_part = tl.load(keys + kv_rows + second_columns, is_key & in_key, 0.0)
        value = tl.load(values + kv_rows + value_columns, is_key & (value_columns < VALUE), 0.0)
        dots = tl.dot(second_query, tl.trans(second_part), tl.dot(first_query, tl.trans(first_part)))
        scores = tl.where(positions[None, :] < key_ends[:, None], dots * score_scale, float("-inf"))
        new_max = tl.maximum(max_scores, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(max_scores - new_max)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_scores = new_max
    if end > 0:
        out_mask = is_query[:, None] & (value_columns < VALUE)
        tl.store(out + query_heads[:, None] * VALUE + value_columns, total / weight_sum[:, None], out_mask)
        tl.store(log_sums + query_heads, max_scores + tl.log2(weight_sum), is_query)


def merge_attention(out: Tensor, log_sums: Tensor, *, other: Tensor, other_log_sums: Tensor) -> None:
    """Updates `out` and `log_sums` with the result for other keys. All but `out` may have spare rows."""
    num_rows, num_heads, value_dim = out.shape
    _merge_attention[(num_rows, ceil_div(num_heads, _MERGED_HEADS))](
        out,
        log_sums,
        other,
        other_log_sums,
        HEADS=num_heads,
        VALUE=value_dim,
        VALUE_BLOCK=triton.next_power_of_2(value_dim),
        BLOCK_HEADS=_MERGED_HEADS,
    )


@triton.jit
def _merge_attention(
    out: tl.tensor,
    log_sums: tl.tensor,
    other: tl.tensor,
    other_log_sums: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    rows = tl.program_id(0).to(tl.int64) * HEADS + heads
    columns = tl.arange(0, VALUE_BLOCK)[None, :]
    mask = (heads < HEADS) & (columns < VALUE)
    own_log = tl.load(log_sums + rows, heads < HEADS, 0.0)
    other_log = tl.load(other_log_sums + rows, heads < HEADS, 0.0)
    max_log = tl.maximum(own_log, other_log)
    own_weight = tl.exp2(own_log - max_log)
    other_weight = tl.exp2(other_log - max_log)
    total = own_weight * tl.load(out + rows * VALUE + columns, mask)
    total += other_weight * tl.load(other + rows * VALUE + columns, mask)
    tl.store(out + rows * VALUE + columns, total / (own_weight + other_weight), mask)
    tl.debug_barrier()  # Every thread must have read a log-sum before one thread replaces it.
    tl.store(log_sums + rows, max_log + tl.log2(own_weight + other_weight), heads < HEADS)
