"""Products of packed matrices on tensor cores, for a linear layer and for experts.

The weights are the left operand, which alone may come from registers on Hopper: they are decoded there, on their way
in. With rounded inputs nothing is decoded, and the scales apply to the sums.
"""

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.experts import find_expert, most_tiles
from pdserve.engine.backends.cuda.kernels import num_sms, shared_memory_bytes
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.backends.cuda.quantized import tilings
from pdserve.engine.backends.cuda.quantized.packed import Packed, load_scales, load_weights, read_scales
from pdserve.engine.backends.cuda.quantized.rounding import Rounded
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.models.decoder import Tensor

_MOST_PARTS = 8


def product(x: Tensor | Rounded, matrix: Packed, bias: Tensor | None, *, gated: bool) -> Tensor:
    (values, x_scales, dtype) = _operand(x)
    count = len(matrix.words)
    tokens = len(values)
    outputs = count // (1 + gated)
    tiling = tilings.for_product(matrix, len(values))
    step = _step_columns(tiling, matrix)
    tiles = ceil_div(tokens, tiling.tokens) * ceil_div(count, tiling.rows)
    steps = ceil_div(matrix.form.inputs, step)
    wanted = min(tiling.fill * num_sms(values.device) // tiles, steps // tiling.stages, _MOST_PARTS)
    part_steps = ceil_div(steps, max(wanted, 1))
    parts = ceil_div(steps, part_steps)
    out = values.new_empty(tokens, outputs, dtype=dtype)
    sums = values.new_empty(parts, tokens, count, dtype=torch.float32) if parts > 1 else None
    launch_pipelined(
        _packed_product,
        (tiles, parts),
        *matrix.arguments,
        values,
        x_scales,
        bias,
        out,
        sums,
        tokens,
        part_steps,
        outputs,
        gated,
        tiling.tokens,
        tiling.rows,
        step,
        stages=tiling.stages,
        limit_bytes=shared_memory_bytes(values.device),
        stages_keyword="STAGES",
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )
    if sums is not None:
        block = 1024
        _add_parts[(tokens, ceil_div(count, block))](
            sums, bias, out, parts, outputs, gated, _MOST_PARTS, block, launch_pdl=overlaps()
        )
    return out


def experts_product(x: Tensor | Rounded, matrix: Packed, routes: Routes, load: float, *, gated: bool) -> Tensor:
    """`x` has a row for each token, or for each pair. -> [pair, out], which is weighted unless it is gated."""
    assert routes.counts is not None
    (values, x_scales, dtype) = _operand(x)
    (tokens, top_k) = routes.experts.shape
    count = len(routes.counts)
    rows = len(matrix.words) // count
    tiling = tilings.for_product(matrix, load, experts=True)
    out = values.new_empty(tokens * top_k, rows // (1 + gated), dtype=dtype)
    launch_pipelined(
        _packed_experts,
        (most_tiles(routes, count, tiling.tokens) * triton.cdiv(rows, tiling.rows),),
        *matrix.arguments,
        values,
        x_scales,
        out,
        routes.counts,
        routes.pairs,
        routes.weights,
        tokens,
        len(out) // len(values),
        count,
        triton.next_power_of_2(count),
        out.shape[1],
        gated,
        tiling.tokens,
        tiling.rows,
        _step_columns(tiling, matrix),
        stages=tiling.stages,
        limit_bytes=shared_memory_bytes(values.device),
        stages_keyword="STAGES",
        num_warps=tiling.warps,
    )
    return out


def _operand(x: Tensor | Rounded) -> tuple[Tensor, Tensor | None, torch.dtype]:
    return (x.codes, x.scales, x.dtype) if isinstance(x, Rounded) else (x, None, x.dtype)


def _step_columns(tiling: tilings.Tiling, matrix: Packed) -> int:
    """With rounded inputs, a step stays within one group of scales."""
    return min(tiling.step, matrix.form.span) if matrix.activations else tiling.step


@triton.jit
def _rows(block: int, OUT: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Rows of gate and up alternate. Those past the end wrap."""
    rows = block * ROWS + tl.arange(0, ROWS)
    return (rows // 2 % OUT + rows % 2 * OUT if GATED else rows % OUT).to(tl.int64)


@triton.jit
def _multiply(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    rows: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    token: tl.tensor,
    first: int,
    end: int,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """-> [token, row], over the steps from `first` to `end`."""
    IN: tl.constexpr = FORM.inputs
    EXACT: tl.constexpr = x.dtype.element_ty == tl.int8 and FORM.groups == 1
    total = tl.zeros([rows.shape[0], token.shape[0]], tl.int32 if EXACT else tl.float32)
    # As an option of the launch, stages would fetch ahead only what a product takes, and not the scales of its sums.
    for step in tl.range(first, end, num_stages=STAGES):
        start = step * STEP
        columns = start + tl.arange(0, STEP)
        inside = columns < IN if IN % STEP else tl.full([STEP], True, tl.int1)
        some = tl.load(x + token[None, :] * IN + columns[:, None], inside[:, None], 0.0)
        if x_scales is None:
            weights = load_weights(words, scales, factors, DECODE, FORM, rows, start, STEP)
            total = _completed(tl.dot(weights.to(some.dtype), some, total))
        else:
            at = words.to(x.dtype) + rows[:, None] * (FORM.words * 4) + columns[None, :]
            codes = tl.load(at, inside[None, :], 0.0)
            if FORM.groups == 1:
                total = tl.dot(codes, some, total, out_dtype=total.dtype)
            else:
                total += tl.dot(codes, some) * _both_scales(scales, rows, x_scales, token, start, FORM, STEP)
    if x_scales is not None and FORM.groups == 1:
        total *= _both_scales(scales, rows, x_scales, token, 0, FORM, STEP)
    return tl.trans(total)


@triton.jit
def _completed(total: tl.tensor) -> tl.tensor:
    """Does nothing with the sums, which makes the compiler wait for them.

    Triton 3.6 would otherwise decode the next weights into registers that Hopper's tensor cores are still reading
    (triton-lang/triton#9433).
    """
    if tl.target_info.cuda_capability_geq(9):
        total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=False, pack=1)
    return total


@triton.jit
def _both_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    x_scales: tl.tensor,
    token: tl.tensor,
    start: int,
    FORM: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    scale, _ = read_scales(load_scales(scales, rows, start, FORM, STEP, STEP), FORM)
    return scale * (1 / FORM.unit) * tl.trans(load_scales(x_scales, token, start, FORM, STEP, STEP))


@triton.jit
def _store(
    products: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    block: int,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    if GATED:
        gate, up = tl.split(tl.reshape(products, [products.shape[0], products.shape[1] // 2, 2]))
        products = gate * tl.sigmoid(gate) * up
    columns = block * products.shape[1] + tl.arange(0, products.shape[1])[None, :]
    tl.store(out + token[:, None] * OUT + columns, products, live[:, None] & (columns < OUT))


@triton.jit(do_not_specialize=["tokens", "part_steps"])
def _packed_product(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    sums: tl.tensor | None,
    tokens: int,
    part_steps: int,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Neighbouring programs take the same rows, so the weights are read from memory once."""
    tiles = tl.cdiv(tokens, TOKENS)
    part = tl.program_id(1)
    block = tl.program_id(0) // tiles
    token = (tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    rows = _rows(block, OUT, ROWS, GATED)
    live = token < tokens
    first = part * part_steps
    end = tl.minimum(first + part_steps, tl.cdiv(FORM.inputs, STEP))
    await_inputs()
    products = _multiply(
        words, scales, factors, DECODE, FORM, rows, x, x_scales, token * live, first, end, STEP, STAGES
    )
    if sums is not None:
        _store(products, sums, part * tokens + token, live, block, (1 + GATED) * OUT, False)
    else:
        if bias is not None:
            products += tl.load(bias + rows)[None, :]
        _store(products, out, token, live, block, OUT, GATED)


@triton.jit(do_not_specialize=["parts"])
def _add_parts(
    sums: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    parts: int,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
    MOST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = (1 + GATED) * OUT
    token = tl.program_id(0) + tl.arange(0, 1)
    block = tl.program_id(1)
    at = block * ROWS + tl.arange(0, ROWS)[None, :]
    total = tl.zeros([1, ROWS], tl.float32)
    if bias is not None:
        total += tl.load(bias + _rows(block, OUT, ROWS, GATED))[None, :]
    await_inputs()
    for part in tl.static_range(MOST):
        row = part * tl.num_programs(0) + tl.program_id(0)
        total += tl.load(sums + row * COUNT + at, (part < parts) & (at < COUNT), 0.0)
    _store(total, out, token, token >= 0, block, OUT, GATED)


@triton.jit(do_not_specialize=["tokens", "sharers"])
def _packed_experts(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    shares: tl.tensor,
    tokens: int,
    sharers: int,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes PAIRS of one expert's pairs through ROWS of its matrix. `sharers` pairs read one row of `x`."""
    blocks = tl.cdiv((1 + GATED) * OUT, ROWS)
    tile = tl.program_id(0) // blocks
    block = tl.program_id(0) % blocks
    expert, tiles, before = find_expert(counts, tile, EXPERTS, EXPERT_BLOCK, PAIRS)
    if expert < EXPERTS:
        places = (tile - tl.sum(tl.where(before, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
        listed = places < tl.load(counts + expert)
        pair = tl.load(pairs + expert * tokens + places, listed, 0)
        rows = expert * (1 + GATED) * OUT + _rows(block, OUT, ROWS, GATED)
        token = (pair // sharers).to(tl.int64)
        end = tl.cdiv(FORM.inputs, STEP)
        products = _multiply(words, scales, factors, DECODE, FORM, rows, x, x_scales, token, 0, end, STEP, STAGES)
        if not GATED:
            products *= tl.load(shares + pair)[:, None]
        _store(products, out, pair.to(tl.int64), listed, block, OUT, GATED)
