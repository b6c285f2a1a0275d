"""The GEMV of a single token with a packed matrix, or with its chosen experts. The token is never quantized."""

import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.linear import FusedNorm, epilogue, load_with_residual, num_outputs, program_rows
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.quantized import tilings
from pdserve.engine.backends.cuda.quantized.packed import (
    CHUNK_BITS,
    PackedMatrix,
    decode_scales,
    decode_words,
    load_scales,
    load_words,
)
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.layers.activation import SILU, Activation
from pdserve.engine.layers.ops import Tensor


def gemv(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    *,
    gated: bool,
    activation: Activation = SILU,
    norm: FusedNorm | None = None,
) -> Tensor:
    out = x.new_empty(1, num_outputs(len(matrix.words), gated=gated))
    _launch(x, matrix, out, gated=gated, activation=activation, bias=bias, norm=norm)
    return out


def experts_gemv(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    num_experts: int,
    routes: Routes,
    *,
    gated: bool,
    activation: Activation,
) -> Tensor:
    """Returns [choice, out], multiplied by the routing weights unless `gated`. `x` has one row, or one per choice."""
    top_k = routes.experts.shape[1]
    out = x.new_empty(top_k, num_outputs(len(matrix.words) // num_experts, gated=gated))
    _launch(
        x,
        matrix,
        out,
        gated=gated,
        activation=activation,
        bias=bias,
        experts=routes.experts,
        routing_weights=None if gated else routes.weights,
    )
    return out


def _launch(
    x: Tensor,
    matrix: PackedMatrix,
    out: Tensor,
    *,
    gated: bool,
    activation: Activation,
    bias: Tensor | None,
    norm: FusedNorm | None = None,
    experts: Tensor | None = None,
    routing_weights: Tensor | None = None,
) -> None:
    tiling = tilings.for_gemv(matrix.layout)
    num_choices, out_features = out.shape
    weight_rows = 2 * out_features if gated else out_features
    num_threads = tilings.WARP_SIZE * tiling.warps
    _packed_gemv[(ceil_div(weight_rows, tiling.rows), num_choices)](
        words=matrix.words,
        scales=matrix.scales,
        factors=matrix.factors,
        DECODE=matrix.decode,
        LAYOUT=matrix.layout,
        x=x,
        out=out,
        bias=bias,
        residual=norm.residual if norm else None,
        norm_weight=norm.weight if norm else None,
        eps=norm.eps if norm else 0.0,
        new_residual=norm.new_residual if norm else None,
        experts=experts,
        routing_weights=routing_weights,
        N=out_features,
        GATED=gated,
        ACTIVATION=activation,
        X_PER_CHOICE=len(x) > 1,
        BLOCK_N=tiling.rows,
        BLOCK_K=num_threads * CHUNK_BITS // matrix.layout.bits,
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )


@triton.jit
def _packed_gemv(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    norm_weight: tl.tensor | None,
    eps: float,
    new_residual: tl.tensor | None,
    experts: tl.tensor | None,
    routing_weights: tl.tensor | None,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    X_PER_CHOICE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Scales and zero points are applied to the sum over a span, so a weight costs only its decoding and one FMA."""
    K: tl.constexpr = LAYOUT.in_features
    CHUNK: tl.constexpr = 128 // LAYOUT.bits
    SPAN: tl.constexpr = min(LAYOUT.span, CHUNK)
    rows = program_rows(N, BLOCK_N, GATED)
    choice = tl.program_id(1)
    # In three dimensions, each thread gets the inputs of its own chunk. In one, the weights would move between threads.
    offsets_k = tl.arange(0, BLOCK_K // CHUNK)[:, None, None] * CHUNK + tl.arange(0, CHUNK // 8)[:, None] * 8
    offsets_k += tl.arange(0, 8)

    # An expert's weights can be loaded only once the routing is known. Other weights are loaded before the wait.
    if experts is not None:
        await_inputs()
        expert = tl.load(experts + choice)
        if expert < 0:
            return
        rows += expert * (1 + GATED) * N
        x += choice * X_PER_CHOICE * K
    weight_tiles = ()
    for start in tl.static_range(0, K, BLOCK_K):
        tile_scales = load_scales(scales, rows, start, LAYOUT, BLOCK_K, SPAN)
        tile_words = load_words(words, rows, start, LAYOUT, BLOCK_K)
        weight_tiles += ((tile_words, tile_scales),)  # type: ignore[assignment]
    if experts is None:
        await_inputs()

    if new_residual is not None and tl.program_id(0) == 0:
        for start in tl.static_range(0, K, BLOCK_K):
            residual_ptrs = new_residual + start + offsets_k
            summed = load_with_residual(x, residual, start + offsets_k, K)
            tl.store(residual_ptrs, summed, start + offsets_k < K)

    accumulator = tl.zeros([BLOCK_N, BLOCK_K // SPAN], tl.float32)
    squares = tl.zeros([BLOCK_K // CHUNK], tl.float32)
    for tile in tl.static_range(len(weight_tiles)):
        columns = tile * BLOCK_K + offsets_k
        x_tile = load_with_residual(x, residual, columns, K)
        if norm_weight is not None:
            squares += tl.sum(tl.reshape(x_tile * x_tile, [BLOCK_K // CHUNK, CHUNK]), axis=1)
            x_tile *= tl.load(norm_weight + columns, columns < K, other=0.0).to(tl.float32)
        x_tile = tl.reshape(x_tile, [1, BLOCK_K // SPAN, SPAN])
        decoded = tl.reshape(decode_words(weight_tiles[tile][0], DECODE, LAYOUT), [BLOCK_N, BLOCK_K // SPAN, SPAN])
        scale, offset = decode_scales(weight_tiles[tile][1], LAYOUT)
        accumulator += tl.sum(decoded * x_tile, axis=2) * scale
        if LAYOUT.has_zero_points:
            accumulator += tl.sum(x_tile, axis=2) * offset

    results = tl.sum(accumulator, axis=1)
    if factors is not None:
        results *= tl.load(factors + rows)
    if norm_weight is not None:
        results *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        results += tl.load(bias + rows)
    if routing_weights is not None:
        results *= tl.load(routing_weights + choice)
    epilogue(results[None, :], None, rows, out + choice * N, token_mask=True, N=N, GATED=GATED, ACTIVATION=ACTIVATION)
