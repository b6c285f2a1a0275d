"""How a quantized matrix lies on the GPU, and how a kernel reads it.

A row is a run of *chunks* of four 32-bit words, which is what a thread loads at once. Pair p of a chunk's word w holds
its columns 8p + 2w and 8p + 2w + 1: the ones that a tensor core wants from the thread that has this word, so decoded
weights never change threads. A matrix whose codes go into tensor cores as they are keeps them in their plain order.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from pdserve.engine.backends.cuda.quantized.codes import CODES
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.quantization.matrix import Activations, Quantized

_CHUNK_BITS = 128
_ROUNDED_GROUPS = (32, 64, 128)  # A product of 8-bit inputs takes a group in each step.


@dataclass(frozen=True, slots=True)
class Form:
    """What a kernel knows of a matrix when it is compiled."""

    inputs: int
    bits: int
    unit: float
    words: int  # of a row
    groups: int  # of a row
    span: int  # the largest power of two that divides a group
    zeros: bool  # whether a scale's lowest byte is a zero point, so that one load of 32 bits brings both
    plain: bool


@dataclass(frozen=True, slots=True)
class Packed:
    words: Tensor  # [row, word]
    scales: Tensor  # [row, group]: FP32, or E4M3 bits that `factors` multiply
    factors: Tensor | None  # [row], times the units of both the codes and those scales
    decode: Any
    form: Form
    activations: Activations | None  # set only if this GPU multiplies such codes as they are

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Every kernel begins with these."""
        return self.words, self.scales, self.factors, self.decode, self.form


def multiplies_fp8() -> bool:
    return bool(tl.target_info.cuda_capability_geq(8, 9))


def pack(matrix: Quantized) -> Packed:
    code = CODES[matrix.kind]
    (rows, inputs) = matrix.shape
    groups = matrix.scales.shape[1]
    plain = (
        matrix.activations == matrix.kind
        and matrix.zeros is None
        and matrix.order is None
        and (groups == 1 or matrix.group in _ROUNDED_GROUPS)
        and (matrix.kind != "fp8" or multiplies_fp8())
    )
    codes = torch.nn.functional.pad(matrix.codes.view(torch.uint8), (0, -inputs % (_CHUNK_BITS // code.bits)))
    if not plain:
        codes = codes.reshape(rows, -1, 16 // code.bits, 4, 2).permute(0, 1, 3, 4, 2)  # [row, chunk, word, half, pair]
    if code.bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    words = codes.reshape(rows, -1).contiguous().view(torch.uint32)
    scales = matrix.scales.contiguous()
    if code.middle is not None:
        zeros = code.middle if matrix.zeros is None else matrix.zeros.int() + code.middle * matrix.zeros.is_signed()
        scales = (scales.view(torch.int32) + 0x80 & ~0xFF | zeros).view(torch.float32)  # 16 significant bits remain.
    span = 1 << 30 if groups == 1 else matrix.group & -matrix.group
    form = Form(inputs, code.bits, code.unit, words.shape[1], groups, span, code.middle is not None, plain)
    factors = None if matrix.factors is None else matrix.factors * (code.unit * CODES["fp8"].unit)
    return Packed(words, scales, factors, code.decode, form, matrix.activations if plain else None)


@triton.jit
def load_words(words: tl.tensor, rows: tl.tensor, start: int, FORM: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """-> [row, word], for so many columns from `start`, which is a multiple of them."""
    COUNT: tl.constexpr = COLUMNS * FORM.bits // 32
    at = start // COLUMNS * COUNT + tl.arange(0, COUNT)[None, :]
    inside = at < FORM.words if FORM.words % COUNT else True
    return tl.load(words + rows[:, None] * FORM.words + at, inside, 0, eviction_policy="evict_first")


@triton.jit
def load_scales(
    scales: tl.tensor, rows: tl.tensor, start: int, FORM: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """-> [row, span], as they are stored. No SPAN of the columns may cross groups."""
    COUNT: tl.constexpr = COLUMNS // SPAN
    if FORM.groups == 1:
        stored = tl.load(scales + rows)[:, None]
    else:
        at = (start // COLUMNS * COUNT + tl.arange(0, COUNT)[:, None]) // (FORM.inputs // FORM.groups // SPAN)
        inside = at < FORM.groups if FORM.inputs % COLUMNS else True
        # Loaded this way round, neighbouring spans go to neighbouring threads, as their words do.
        stored = tl.trans(tl.load(scales + rows[None, :] * FORM.groups + at, inside, 0))
    return stored


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def read_scales(stored: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """-> what multiplies a decoded number, and what is added to that"""
    if FORM.zeros:
        bits = stored.to(tl.int32, bitcast=True)
        scales = (bits & -256).to(tl.float32, bitcast=True) * FORM.unit
        zeros = _half(bits & 255)
    elif stored.dtype == tl.uint8:
        scales = _half(stored.to(tl.uint16) << 7)
        zeros = 0.0
    else:
        scales = stored * FORM.unit
        zeros = 0.0
    return scales, -scales * zeros


@triton.jit
def _pair(words: tl.tensor, DECODE: tl.constexpr, PAIR: tl.constexpr) -> tl.tensor:
    bits = DECODE(words, PAIR)
    return tl.join(_half(bits), _half(bits >> 16))


@triton.jit
def unpack(words: tl.tensor, DECODE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """[row, word] -> [row, column], in FP32 and over the unit."""
    ROWS: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[1] // 4
    if FORM.bits == 8:
        numbers = tl.join(_pair(words, DECODE, 0), _pair(words, DECODE, 1))
    else:
        even = tl.join(_pair(words, DECODE, 0), _pair(words, DECODE, 2))
        numbers = tl.join(even, tl.join(_pair(words, DECODE, 1), _pair(words, DECODE, 3)))
    if not FORM.plain:
        numbers = tl.permute(tl.reshape(numbers, [ROWS, CHUNKS, 8, 16 // FORM.bits]), 0, 1, 3, 2)
    return tl.reshape(numbers, [ROWS, CHUNKS * 128 // FORM.bits])


@triton.jit
def load_weights(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    rows: tl.tensor,
    start: int,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """-> [row, column], in FP32. Those past a row's end are finite."""
    SPAN: tl.constexpr = min(FORM.span, COLUMNS)
    numbers = unpack(load_words(words, rows, start, FORM, COLUMNS), DECODE, FORM)
    scale, offset = read_scales(load_scales(scales, rows, start, FORM, COLUMNS, SPAN), FORM)
    if factors is not None:
        scale *= tl.load(factors + rows)[:, None]
    weights = tl.reshape(numbers, [rows.shape[0], COLUMNS // SPAN, SPAN]) * scale[:, :, None]
    if FORM.zeros:
        weights += offset[:, :, None]
    return tl.reshape(weights, numbers.shape)
