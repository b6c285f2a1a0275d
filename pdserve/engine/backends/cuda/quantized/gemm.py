"""GEMMs with packed matrices on tensor cores: one with split-K for a linear layer, and a grouped one for experts.

The weights are the left operand of each dot, because on Hopper only that operand may come from registers, which is
where they are dequantized. With quantized inputs (W8A8) nothing is dequantized, and the scales apply to the sums.
"""

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.activation import activate_interleaved
from pdserve.engine.backends.cuda.experts import find_pairs, max_pair_tiles
from pdserve.engine.backends.cuda.kernels import num_sms, shared_memory_bytes
from pdserve.engine.backends.cuda.linear import num_outputs
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.backends.cuda.quantized import tilings
from pdserve.engine.backends.cuda.quantized.activations import QuantizedInput
from pdserve.engine.backends.cuda.quantized.packed import PackedMatrix, decode_scales, load_scales, load_weights
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import Tensor

_MAX_SPLITS = 8
_REDUCE_BLOCK = 1024


def gemm(
    x: Tensor | QuantizedInput, matrix: PackedMatrix, bias: Tensor | None, *, gated: bool, activation: Activation = SILU
) -> Tensor:
    x_values, x_scales = _values_and_scales(x)
    num_tokens = len(x_values)
    weight_rows = len(matrix.words)
    out_features = num_outputs(weight_rows, gated=gated)
    tiling = tilings.for_gemm(matrix, num_tokens)
    block_k = _block_k(tiling, matrix)
    num_tiles = ceil_div(num_tokens, tiling.tokens) * ceil_div(weight_rows, tiling.rows)

    # Split K to fill the SMs, but leave each split enough iterations to fill its pipeline.
    iterations = ceil_div(matrix.layout.in_features, block_k)
    splits_to_fill_sms = tiling.fill * num_sms(x_values.device) // num_tiles
    wanted_splits = max(min(splits_to_fill_sms, iterations // tiling.stages, _MAX_SPLITS), 1)
    iterations_per_split = ceil_div(iterations, wanted_splits)
    num_splits = ceil_div(iterations, iterations_per_split)

    out = x_values.new_empty(num_tokens, out_features, dtype=x.dtype)
    partial_sums = None
    if num_splits > 1:
        partial_sums = x_values.new_empty(num_splits, num_tokens, weight_rows, dtype=torch.float32)
    launch_pipelined(
        _packed_gemm,
        grid=(num_tiles, num_splits),
        stages=tiling.stages,
        limit_bytes=shared_memory_bytes(x_values.device),
        stages_keyword="STAGES",
        words=matrix.words,
        scales=matrix.scales,
        factors=matrix.factors,
        DECODE=matrix.decode,
        LAYOUT=matrix.layout,
        x=x_values,
        x_scales=x_scales,
        bias=bias,
        out=out,
        partial_sums=partial_sums,
        num_tokens=num_tokens,
        iterations_per_split=iterations_per_split,
        N=out_features,
        GATED=gated,
        ACTIVATION=activation,
        BLOCK_M=tiling.tokens,
        BLOCK_N=tiling.rows,
        BLOCK_K=block_k,
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )
    if partial_sums is not None:
        _reduce_splits[(num_tokens, ceil_div(weight_rows, _REDUCE_BLOCK))](
            partial_sums,
            bias,
            out,
            num_splits,
            N=out_features,
            GATED=gated,
            ACTIVATION=activation,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK_N=_REDUCE_BLOCK,
            launch_pdl=overlaps(),
        )
    return out


def experts_gemm(
    x: Tensor | QuantizedInput,
    matrix: PackedMatrix,
    bias: Tensor | None,
    routes: Routes,
    tokens_per_expert: float,
    *,
    gated: bool,
    activation: Activation,
) -> Tensor:
    """Returns [pair, out], multiplied by the routing weights unless `gated`. `x` has a row per token or per pair."""
    assert routes.counts is not None
    x_values, x_scales = _values_and_scales(x)
    num_tokens, top_k = routes.experts.shape
    num_pairs = num_tokens * top_k
    num_experts = len(routes.counts)
    weight_rows = len(matrix.words) // num_experts
    out_features = num_outputs(weight_rows, gated=gated)
    tiling = tilings.for_gemm(matrix, tokens_per_expert, experts=True)
    out = x_values.new_empty(num_pairs, out_features, dtype=x.dtype)
    launch_pipelined(
        _packed_experts,
        grid=(max_pair_tiles(routes, num_experts, tiling.tokens) * ceil_div(weight_rows, tiling.rows),),
        stages=tiling.stages,
        limit_bytes=shared_memory_bytes(x_values.device),
        stages_keyword="STAGES",
        words=matrix.words,
        scales=matrix.scales,
        factors=matrix.factors,
        DECODE=matrix.decode,
        LAYOUT=matrix.layout,
        x=x_values,
        x_scales=x_scales,
        bias=bias,
        out=out,
        counts=routes.counts,
        pairs=routes.pairs,
        routing_weights=routes.weights,
        num_tokens=num_tokens,
        pairs_per_x_row=num_pairs // len(x_values),
        EXPERTS=num_experts,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        N=out_features,
        GATED=gated,
        ACTIVATION=activation,
        BLOCK_M=tiling.tokens,
        BLOCK_N=tiling.rows,
        BLOCK_K=_block_k(tiling, matrix),
        num_warps=tiling.warps,
    )
    return out


def _values_and_scales(x: Tensor | QuantizedInput) -> tuple[Tensor, Tensor | None]:
    if isinstance(x, QuantizedInput):
        return x.codes, x.scales
    return x, None


def _block_k(tiling: tilings.Tiling, matrix: PackedMatrix) -> int:
    """With quantized inputs, an iteration must stay within one group of scales."""
    return min(tiling.columns, matrix.layout.span) if matrix.activations else tiling.columns


@triton.jit
def _tile_rows(tile_n: int, N: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Returns a tile's rows of the weights. Gate and up rows are interleaved, and rows past the end wrap around."""
    indices = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = (indices // 2) % N + (indices % 2) * N if GATED else indices % N
    return rows.to(tl.int64)


@triton.jit
def _mainloop(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    rows: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    tokens: tl.tensor,
    first_iteration: int,
    end_iteration: int,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Multiplies `tokens` of `x` by `rows` of the weights, over a range of iterations along K. Returns [token, row]."""
    K: tl.constexpr = LAYOUT.in_features
    INTEGER_SUMS: tl.constexpr = x.dtype.element_ty == tl.int8 and LAYOUT.num_groups == 1
    accumulator = tl.zeros([rows.shape[0], tokens.shape[0]], tl.int32 if INTEGER_SUMS else tl.float32)
    # The launch option num_stages would prefetch only the operands of the dot. Here it prefetches the scales too.
    for iteration in tl.range(first_iteration, end_iteration, num_stages=STAGES):
        start = iteration * BLOCK_K
        columns = start + tl.arange(0, BLOCK_K)
        mask_k = columns < K if K % BLOCK_K else tl.full([BLOCK_K], True, tl.int1)
        x_tile = tl.load(x + tokens[None, :] * K + columns[:, None], mask_k[:, None], other=0.0)
        if x_scales is None:
            weights = load_weights(words, scales, factors, DECODE, LAYOUT, rows, start, BLOCK_K)
            accumulator = wait_for_dot(tl.dot(weights.to(x_tile.dtype), x_tile, accumulator))
        else:
            code_ptrs = words.to(x.dtype) + rows[:, None] * (LAYOUT.row_words * 4) + columns[None, :]
            codes = tl.load(code_ptrs, mask_k[None, :], other=0.0)
            if LAYOUT.num_groups == 1:
                accumulator = tl.dot(codes, x_tile, accumulator, out_dtype=accumulator.dtype)
            else:
                group_sums = tl.dot(codes, x_tile)
                accumulator += group_sums * _w8a8_scales(scales, rows, x_scales, tokens, start, LAYOUT, BLOCK_K)
    if x_scales is not None and LAYOUT.num_groups == 1:
        accumulator *= _w8a8_scales(scales, rows, x_scales, tokens, 0, LAYOUT, BLOCK_K)
    return tl.trans(accumulator)


@triton.jit
def wait_for_dot(accumulator: tl.tensor) -> tl.tensor:
    """Passes the accumulator through empty inline assembly, which makes the compiler wait for the dot to finish.

    Triton 3.6 would otherwise decode the next weights into registers that Hopper's tensor cores are still reading
    (triton-lang/triton#9433).
    """
    if tl.target_info.cuda_capability_geq(9):
        accumulator = tl.inline_asm_elementwise("", "=r,0", [accumulator], tl.float32, is_pure=False, pack=1)
    return accumulator


@triton.jit
def _w8a8_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    x_scales: tl.tensor,
    tokens: tl.tensor,
    start: int,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns the weights' scales times the inputs' scales, as [row, token], for the group that has column `start`."""
    weight_scales, _ = decode_scales(load_scales(scales, rows, start, LAYOUT, BLOCK_K, BLOCK_K), LAYOUT)
    # These codes were not decoded, so the unit that `decode_scales` multiplies in is taken out again.
    weight_scales = weight_scales * (1 / LAYOUT.unit)
    return weight_scales * tl.trans(load_scales(x_scales, tokens, start, LAYOUT, BLOCK_K, BLOCK_K))


@triton.jit
def _store_tile(
    results: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    row_mask: tl.tensor,
    tile_n: int,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stores `results`, [token, weight row], after the activation if GATED."""
    if GATED:
        results = activate_interleaved(results, ACTIVATION)
    outputs = tile_n * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
    tl.store(out + out_rows[:, None] * N + outputs, results, row_mask[:, None] & (outputs < N))


@triton.jit(do_not_specialize=["num_tokens", "iterations_per_split"])
def _packed_gemm(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    partial_sums: tl.tensor | None,
    num_tokens: int,
    iterations_per_split: int,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Neighbouring programs multiply the same rows of the weights, so those are read from memory only once."""
    tiles_m = tl.cdiv(num_tokens, BLOCK_M)
    split = tl.program_id(1)
    tile_n = tl.program_id(0) // tiles_m
    tile_m = tl.program_id(0) % tiles_m
    tokens = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    rows = _tile_rows(tile_n, N, BLOCK_N, GATED)
    token_mask = tokens < num_tokens
    first = split * iterations_per_split
    end = tl.minimum(first + iterations_per_split, tl.cdiv(LAYOUT.in_features, BLOCK_K))
    await_inputs()

    x_rows = tokens * token_mask  # Tokens past the end read row 0, and their results are not stored.
    results = _mainloop(words, scales, factors, DECODE, LAYOUT, rows, x, x_scales, x_rows, first, end, BLOCK_K, STAGES)
    if partial_sums is not None:
        _store_tile(
            results, partial_sums, split * num_tokens + tokens, token_mask, tile_n, (1 + GATED) * N, False, None
        )
    else:
        if bias is not None:
            results += tl.load(bias + rows)[None, :]
        _store_tile(results, out, tokens, token_mask, tile_n, N, GATED, ACTIVATION)


@triton.jit(do_not_specialize=["num_splits"])
def _reduce_splits(
    partial_sums: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    num_splits: int,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Ends a split-K GEMM: sums `partial_sums`, [split, token, weight row], and applies the bias and activation."""
    WEIGHT_ROWS: tl.constexpr = (1 + GATED) * N
    token = tl.program_id(0) + tl.arange(0, 1)
    tile_n = tl.program_id(1)
    offsets = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([1, BLOCK_N], tl.float32)
    if bias is not None:
        total += tl.load(bias + _tile_rows(tile_n, N, BLOCK_N, GATED))[None, :]
    await_inputs()
    for split in tl.static_range(MAX_SPLITS):
        row = split * tl.num_programs(0) + tl.program_id(0)
        sum_ptrs = partial_sums + row * WEIGHT_ROWS + offsets
        total += tl.load(sum_ptrs, (split < num_splits) & (offsets < WEIGHT_ROWS), other=0.0)
    _store_tile(total, out, token, token >= 0, tile_n, N, GATED, ACTIVATION)


@triton.jit(do_not_specialize=["num_tokens", "pairs_per_x_row"])
def _packed_experts(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    routing_weights: tl.tensor,
    num_tokens: int,
    pairs_per_x_row: int,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A grouped GEMM. Each program multiplies BLOCK_M of one expert's pairs by BLOCK_N rows of its weights."""
    tiles_n = tl.cdiv((1 + GATED) * N, BLOCK_N)
    tile_m = tl.program_id(0) // tiles_n
    tile_n = tl.program_id(0) % tiles_n
    expert, pair_ids, pair_mask = find_pairs(
        counts, pairs, num_tokens, tile_m, EXPERTS, BLOCK_EXPERTS, BLOCK_M, CACHE=""
    )
    if expert >= 0:
        rows = expert * (1 + GATED) * N + _tile_rows(tile_n, N, BLOCK_N, GATED)
        x_rows = (pair_ids // pairs_per_x_row).to(tl.int64)
        end = tl.cdiv(LAYOUT.in_features, BLOCK_K)
        results = _mainloop(words, scales, factors, DECODE, LAYOUT, rows, x, x_scales, x_rows, 0, end, BLOCK_K, STAGES)
        if bias is not None:
            results += tl.load(bias + rows)[None, :]
        if not GATED:
            results *= tl.load(routing_weights + pair_ids)[:, None]
        _store_tile(results, out, pair_ids.to(tl.int64), pair_mask, tile_n, N, GATED, ACTIVATION)
