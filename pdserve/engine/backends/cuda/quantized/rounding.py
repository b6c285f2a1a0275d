"""Prepares the inputs of packed matrices: rounds them to 8 bits, or puts them in a matrix's order."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.linear import Norm, Ungated
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.quantized.packed import Packed
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import LARGEST

_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


@dataclass(frozen=True, slots=True)
class Rounded:
    codes: Tensor  # [token, column]
    scales: Tensor  # [token, group]
    dtype: torch.dtype  # of what was rounded


def round_inputs(x: Tensor | Ungated, matrix: Packed, norm: Norm | None = None) -> Rounded:
    """Applies the gate or the norm on the way, so that their results never reach memory in 16 bits."""
    assert matrix.activations
    values = x.halves if isinstance(x, Ungated) else x
    width = matrix.form.inputs
    groups = matrix.form.groups
    codes = values.new_empty(len(values), width, dtype=_TYPES[matrix.activations])
    scales = values.new_empty(len(values), groups, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _round[(len(values),)](
        values,
        codes,
        scales,
        *((norm.residual, norm.weight, norm.eps, norm.total) if norm else (None, None, 0.0, None)),
        LARGEST[matrix.activations],
        width,
        groups,
        isinstance(x, Ungated),
        block,
        min(matrix.form.span, block),
        num_warps=min(max(block // 512, 1), 16),
        launch_pdl=overlaps(),
    )
    return Rounded(codes, scales, values.dtype)


@triton.jit
def _round(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor | None,
    gain: tl.tensor | None,
    eps: float,
    total: tl.tensor | None,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK // SPAN)[:, None]
    columns = groups * SPAN + tl.arange(0, SPAN)[None, :]
    inside = columns < WIDTH
    at = row * WIDTH + columns
    await_inputs()
    values = tl.load(x + at + GATED * row * WIDTH, inside, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(x + at + (row + 1) * WIDTH, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0).to(tl.float32)
    if gain is not None:
        tl.store(total + at, values, inside)
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(gain + columns, inside, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(values), 1, keep_dims=True)
    scale = tl.where(largest > 1e-30, largest / LARGEST, 1.0)
    values *= 1 / scale
    if codes.dtype.element_ty == tl.int8:
        # A cast would truncate. Adding 1.5 * 2**23 rounds to even, and leaves the integer in the lowest bits.
        values = (values + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(codes + at, values.to(codes.dtype.element_ty), inside)
    tl.store(scales + row * GROUPS + groups, scale, groups < GROUPS)


def reorder(x: Tensor, orders: Tensor, experts: Tensor | None = None) -> Tensor:
    """`orders` is [expert, column]. With [token, choice] `experts`, the result has a row for each pair."""
    count = len(x) if experts is None else experts.numel()
    width = orders.shape[1]
    block = 1024
    out = x.new_empty(count, width)
    _reorder[(count, ceil_div(width, block))](
        x, orders, experts, out, count // len(x), x.shape[1], width, block, launch_pdl=overlaps()
    )
    return out


@triton.jit(do_not_specialize=["sharers"])
def _reorder(
    x: tl.tensor,
    orders: tl.tensor,
    experts: tl.tensor | None,
    out: tl.tensor,
    sharers: int,
    IN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    if experts is not None:
        orders += tl.maximum(tl.load(experts + row), 0) * WIDTH
    order = tl.load(orders + columns, columns < WIDTH, 0)
    tl.store(out + row * WIDTH + columns, tl.load(x + row // sharers * IN + order), columns < WIDTH)
