"""Prepares the input of a packed matrix: quantizes it to 8 bits, or permutes it into the matrix's column order."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.activation import activate
from pdserve.engine.backends.cuda.linear import FusedNorm, PendingGate
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.quantized.packed import PackedMatrix
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import LARGEST

_CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_PERMUTE_BLOCK = 1024


@dataclass(frozen=True, slots=True)
class QuantizedInput:
    codes: Tensor  # [token, column]
    scales: Tensor  # [token, group]
    dtype: torch.dtype  # the type that the input had before it was quantized


def quantize_input(x: Tensor | PendingGate, matrix: PackedMatrix, norm: FusedNorm | None = None) -> QuantizedInput:
    """The kernel also applies a pending activation or the norm, so that their results are never stored in 16 bits."""
    assert matrix.activations
    values = x.gate_up if isinstance(x, PendingGate) else x
    num_tokens = len(values)
    layout = matrix.layout
    codes = values.new_empty(num_tokens, layout.in_features, dtype=_CODE_DTYPES[matrix.activations])
    scales = values.new_empty(num_tokens, layout.num_groups, dtype=torch.float32)
    block = triton.next_power_of_2(layout.in_features)
    _quantize[(num_tokens,)](
        values,
        codes,
        scales,
        residual=norm.residual if norm else None,
        norm_weight=norm.weight if norm else None,
        eps=norm.eps if norm else 0.0,
        new_residual=norm.new_residual if norm else None,
        MAX_CODE=LARGEST[matrix.activations],
        WIDTH=layout.in_features,
        GROUPS=layout.num_groups,
        ACTIVATION=x.activation if isinstance(x, PendingGate) else None,
        BLOCK=block,
        GROUP_SIZE=min(layout.span, block),
        num_warps=min(max(block // 512, 1), 16),
        launch_pdl=overlaps(),
    )
    return QuantizedInput(codes=codes, scales=scales, dtype=values.dtype)


@triton.jit
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor | None,
    norm_weight: tl.tensor | None,
    eps: float,
    new_residual: tl.tensor | None,
    MAX_CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """Each program quantizes one token. With an ACTIVATION, a row of `x` holds gate and then up."""
    GATED: tl.constexpr = ACTIVATION is not None
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK // GROUP_SIZE)[:, None]
    columns = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    mask = columns < WIDTH
    offsets = row * WIDTH + columns
    await_inputs()

    values = tl.load(x + offsets + GATED * row * WIDTH, mask=mask, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(x + offsets + (row + 1) * WIDTH, mask=mask, other=0.0).to(tl.float32)
        values = activate(values, up, ACTIVATION)
    if residual is not None:
        values += tl.load(residual + offsets, mask=mask, other=0.0).to(tl.float32)
    if norm_weight is not None:
        tl.store(new_residual + offsets, values, mask=mask)
        inverse_rms = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        values *= inverse_rms * tl.load(norm_weight + columns, mask=mask, other=0.0).to(tl.float32)

    absmax = tl.max(tl.abs(values), axis=1, keep_dims=True)
    scale = tl.where(absmax > 1e-30, absmax / MAX_CODE, 1.0)
    values *= 1 / scale
    if codes.dtype.element_ty == tl.int8:
        # A cast would truncate. Adding 1.5 * 2**23 rounds to even, and leaves the integer in the lowest bits.
        values = (values + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(codes + offsets, values.to(codes.dtype.element_ty), mask=mask)
    tl.store(scales + row * GROUPS + groups, scale, groups < GROUPS)


def permute_columns(x: Tensor, orders: Tensor, experts: Tensor | None = None) -> Tensor:
    """Gathers the columns of `x` in the order that a matrix stores them. `orders` is [expert, column].

    With `experts`, [token, choice], the result has a row for each pair, in the order of that pair's expert.
    """
    num_rows = len(x) if experts is None else experts.numel()
    out_width = orders.shape[1]
    out = x.new_empty(num_rows, out_width)
    _permute_columns[(num_rows, ceil_div(out_width, _PERMUTE_BLOCK))](
        x,
        orders,
        experts,
        out,
        pairs_per_x_row=num_rows // len(x),
        IN_WIDTH=x.shape[1],
        OUT_WIDTH=out_width,
        BLOCK=_PERMUTE_BLOCK,
        launch_pdl=overlaps(),
    )
    return out


@triton.jit(do_not_specialize=["pairs_per_x_row"])
def _permute_columns(
    x: tl.tensor,
    orders: tl.tensor,
    experts: tl.tensor | None,
    out: tl.tensor,
    pairs_per_x_row: int,
    IN_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    if experts is not None:
        expert = tl.maximum(tl.load(experts + row), 0)
        orders += expert * OUT_WIDTH
    x_columns = tl.load(orders + columns, columns < OUT_WIDTH, other=0)
    out_ptrs = out + row * OUT_WIDTH + columns
    values = tl.load(x + row // pairs_per_x_row * IN_WIDTH + x_columns)
    tl.store(out_ptrs, values, columns < OUT_WIDTH)
