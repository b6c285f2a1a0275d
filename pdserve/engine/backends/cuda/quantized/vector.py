"""A single token's product with a packed matrix, or with its experts' parts of one. The token is never rounded."""

import triton
import triton.language as tl

from pdserve.engine.backends.cuda.linear import Norm, finish, load_sum, weight_rows
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.quantized import tilings
from pdserve.engine.backends.cuda.quantized.packed import Packed, load_scales, load_words, read_scales, unpack
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.models.decoder import Tensor


def matrix_vector(x: Tensor, matrix: Packed, bias: Tensor | None, norm: Norm | None, *, gated: bool) -> Tensor:
    out = x.new_empty(1, len(matrix.words) // (1 + gated))
    fused = (norm.residual, norm.weight, norm.eps, norm.total) if norm else (None, None, 0.0, None)
    _launch(x, matrix, out, (bias, *fused, None, None), gated)
    return out


def experts_vector(x: Tensor, matrix: Packed, count: int, routes: Routes, *, gated: bool) -> Tensor:
    """`x` has one row, or one for each choice. -> [choice, out], which is weighted unless it is gated."""
    out = x.new_empty(routes.experts.shape[1], len(matrix.words) // count // (1 + gated))
    _launch(x, matrix, out, (None, None, None, 0.0, None, routes.experts, None if gated else routes.weights), gated)
    return out


def _launch(x: Tensor, matrix: Packed, out: Tensor, options: tuple[object, ...], gated: bool) -> None:
    tiling = tilings.for_vector(matrix.form)
    (choices, outputs) = out.shape
    _packed_vector[(-(-outputs * (1 + gated) // tiling.rows), choices)](
        *matrix.arguments,
        x,
        out,
        *options,
        outputs,
        gated,
        len(x) > 1,
        tiling.rows,
        32 * tiling.warps * 128 // matrix.form.bits,
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )


@triton.jit
def _packed_vector(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    gain: tl.tensor | None,
    eps: float,
    total: tl.tensor | None,
    experts: tl.tensor | None,
    shares: tl.tensor | None,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
    OWN_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scales and zero points apply to the sum over a span, so a weight costs its decoding and one multiply-add."""
    IN: tl.constexpr = FORM.inputs
    CHUNK: tl.constexpr = 128 // FORM.bits
    SPAN: tl.constexpr = min(FORM.span, CHUNK)
    rows = weight_rows(OUT, ROWS, GATED)
    choice = tl.program_id(1)
    # In this shape, each thread is given the inputs of its own chunk. Flat, the weights would change threads instead.
    columns = tl.arange(0, BLOCK // CHUNK)[:, None, None] * CHUNK + tl.arange(0, CHUNK // 8)[:, None] * 8
    columns += tl.arange(0, 8)
    if experts is not None:
        await_inputs()
        expert = tl.load(experts + choice)
        if expert < 0:
            return
        rows += expert * (1 + GATED) * OUT
        x += choice * OWN_INPUT * IN
    tiles = ()
    for start in tl.static_range(0, IN, BLOCK):
        stored = load_scales(scales, rows, start, FORM, BLOCK, SPAN)
        tiles += ((load_words(words, rows, start, FORM, BLOCK), stored),)  # type: ignore[assignment]
    if experts is None:
        await_inputs()
    if total is not None and tl.program_id(0) == 0:
        for start in tl.static_range(0, IN, BLOCK):
            tl.store(total + start + columns, load_sum(x, residual, start + columns, IN), start + columns < IN)
    sums = tl.zeros([ROWS, BLOCK // SPAN], tl.float32)
    squares = tl.zeros([BLOCK // CHUNK], tl.float32)
    for number in tl.static_range(len(tiles)):
        at = number * BLOCK + columns
        vector = load_sum(x, residual, at, IN)
        if gain is not None:
            squares += tl.sum(tl.reshape(vector * vector, [BLOCK // CHUNK, CHUNK]), 1)
            vector *= tl.load(gain + at, at < IN, 0.0).to(tl.float32)
        vector = tl.reshape(vector, [1, BLOCK // SPAN, SPAN])
        numbers = tl.reshape(unpack(tiles[number][0], DECODE, FORM), [ROWS, BLOCK // SPAN, SPAN])
        scale, offset = read_scales(tiles[number][1], FORM)
        sums += tl.sum(numbers * vector, 2) * scale
        if FORM.zeros:
            sums += tl.sum(vector, 2) * offset
    products = tl.sum(sums, 1)
    if factors is not None:
        products *= tl.load(factors + rows)
    if gain is not None:
        products *= tl.rsqrt(tl.sum(squares) / IN + eps)
    if shares is not None:
        products *= tl.load(shares + choice)
    finish(products[None, :], bias, rows, out + choice * OUT, True, OUT, GATED)
