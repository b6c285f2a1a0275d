"""The layout of a quantized matrix on the GPU, and the Triton functions that read it.

A row consists of *chunks* of four 32-bit words, which is what a thread loads at once. The codes in a chunk are
interleaved: pair p of word w holds the chunk's columns 8p + 2w and 8p + 2w + 1. Those are the columns that a tensor
core expects from the thread that has this word, so decoded weights never move between threads.

A matrix whose codes go into tensor cores without decoding (W8A8) is not interleaved.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from pdserve.engine.backends.cuda.quantized.codes import CODES
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.matrix import Activations, Quantized

CHUNK_BITS = 128
CHUNK_WORDS = 4
# A W8A8 GEMM multiplies one group of scales in each iteration over K, so a group must be a possible BLOCK_K.
_W8A8_GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True, slots=True)
class Layout:
    """What a kernel knows about a matrix at compile time."""

    in_features: int
    bits: int  # the size of one code
    unit: float  # See codes.py.
    row_words: int
    num_groups: int  # the number of scales in a row
    # An aligned run of so many columns has one scale. It is the largest power of two that divides the group size.
    span: int
    # If set, a scale's lowest byte holds its zero point, so that one 32-bit load fetches both.
    has_zero_points: bool
    interleaved: bool


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    words: Tensor  # [row, word]
    scales: Tensor  # [row, group]: FP32, or E4M3 bits that are multiplied by `factors`
    factors: Tensor | None  # [row], already multiplied by the units of the codes and of the E4M3 scales
    decode: Any
    layout: Layout
    # The type that inputs are quantized to. It is set only if this GPU multiplies the codes without decoding them.
    activations: Activations | None


def has_fp8_tensor_cores() -> bool:
    return bool(tl.target_info.cuda_capability_geq(8, 9))


def pack(matrix: Quantized) -> PackedMatrix:
    code_type = CODES[matrix.kind]
    num_groups = matrix.scales.shape[1]
    is_w8a8 = _runs_as_w8a8(matrix)
    words = _pack_codes(matrix, code_type.bits, interleave=not is_w8a8)
    scales = matrix.scales.contiguous()
    if code_type.default_zero_point is not None:
        scales = _embed_zero_points(scales, matrix.zeros, code_type.default_zero_point)
    factors = None
    if matrix.factors is not None:
        factors = matrix.factors * (code_type.unit * CODES["fp8"].unit)
    lowest_set_bit = matrix.group & -matrix.group
    layout = Layout(
        in_features=matrix.shape[1],
        bits=code_type.bits,
        unit=code_type.unit,
        row_words=words.shape[1],
        num_groups=num_groups,
        span=1 << 30 if num_groups == 1 else lowest_set_bit,
        has_zero_points=code_type.default_zero_point is not None,
        interleaved=not is_w8a8,
    )
    return PackedMatrix(
        words=words,
        scales=scales,
        factors=factors,
        decode=code_type.decode,
        layout=layout,
        activations=matrix.activations if is_w8a8 else None,
    )


def _runs_as_w8a8(matrix: Quantized) -> bool:
    """Whether this GPU's tensor cores can multiply the codes as they are, by inputs of the same 8-bit type."""
    return (
        matrix.activations == matrix.kind
        and matrix.zeros is None
        and matrix.order is None
        and (matrix.scales.shape[1] == 1 or matrix.group in _W8A8_GROUP_SIZES)
        and (matrix.kind != "fp8" or has_fp8_tensor_cores())
    )


def _pack_codes(matrix: Quantized, bits: int, *, interleave: bool) -> Tensor:
    """Returns uint32 [row, word], with each row padded to whole chunks."""
    num_rows, num_columns = matrix.shape
    padding = -num_columns % (CHUNK_BITS // bits)
    codes = matrix.codes.view(torch.uint8)
    # Even an empty padding would make a copy, and one layer of DeepSeek-V3's experts has 11 GB of codes.
    if padding:
        codes = torch.nn.functional.pad(codes, (0, padding))
    if interleave:
        pairs_per_word = 16 // bits
        codes = codes.reshape(num_rows, -1, pairs_per_word, CHUNK_WORDS, 2)  # [row, chunk, pair, word, half]
        codes = codes.permute(0, 1, 3, 4, 2)  # [row, chunk, word, half, pair]
    if bits == 4:
        codes = codes[..., ::2] | (codes[..., 1::2] << 4)
    return codes.reshape(num_rows, -1).contiguous().view(torch.uint32)


def _embed_zero_points(scales: Tensor, zeros: Tensor | None, default_zero_point: int) -> Tensor:
    """Rounds each FP32 scale to 16 significant bits, and stores its zero point in the lowest byte."""
    zero_points: Tensor | int = default_zero_point
    if zeros is not None:
        # Signed codes decode to unsigned numbers, so their zero points move by the same amount.
        zero_points = zeros.int() + (default_zero_point if zeros.is_signed() else 0)
    rounded = (scales.view(torch.int32) + 0x80) & ~0xFF
    return (rounded | zero_points).view(torch.float32)


@triton.jit
def load_words(words: tl.tensor, rows: tl.tensor, start: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Loads [row, word] for BLOCK_K columns from column `start`, which must be a multiple of BLOCK_K."""
    NUM_WORDS: tl.constexpr = BLOCK_K * LAYOUT.bits // 32
    offsets = start // BLOCK_K * NUM_WORDS + tl.arange(0, NUM_WORDS)[None, :]
    mask = offsets < LAYOUT.row_words if LAYOUT.row_words % NUM_WORDS else True
    word_ptrs = words + rows[:, None] * LAYOUT.row_words + offsets
    return tl.load(word_ptrs, mask=mask, other=0, eviction_policy="evict_first")


@triton.jit
def load_scales(
    scales: tl.tensor, rows: tl.tensor, start: int, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Loads one stored scale for each SPAN columns, as [row, span]. A span must not cross from one group to another."""
    NUM_SPANS: tl.constexpr = BLOCK_K // SPAN
    if LAYOUT.num_groups == 1:
        stored = tl.load(scales + rows)[:, None]
    else:
        spans = start // BLOCK_K * NUM_SPANS + tl.arange(0, NUM_SPANS)[:, None]
        groups = spans // (LAYOUT.in_features // LAYOUT.num_groups // SPAN)
        mask = groups < LAYOUT.num_groups if LAYOUT.in_features % BLOCK_K else True
        # Loading the transpose sends neighbouring spans to neighbouring threads, which is where their words go.
        stored = tl.trans(tl.load(scales + rows[None, :] * LAYOUT.num_groups + groups, mask=mask, other=0))
    return stored


@triton.jit
def _fp16_bits_to_fp32(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_scales(stored: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scale and the offset for which a weight is its decoded code * scale + offset."""
    if LAYOUT.has_zero_points:
        bits = stored.to(tl.int32, bitcast=True)
        scales = (bits & -256).to(tl.float32, bitcast=True) * LAYOUT.unit
        zero_points = _fp16_bits_to_fp32(bits & 255)
    elif stored.dtype == tl.uint8:
        # These scales are E4M3. The matrix's factors include their unit.
        scales = _fp16_bits_to_fp32(stored.to(tl.uint16) << 7)
        zero_points = 0.0
    else:
        scales = stored * LAYOUT.unit
        zero_points = 0.0
    return scales, -scales * zero_points


@triton.jit
def _decode_pair(words: tl.tensor, DECODE: tl.constexpr, PAIR: tl.constexpr) -> tl.tensor:
    bits = DECODE(words, PAIR)
    return tl.join(_fp16_bits_to_fp32(bits), _fp16_bits_to_fp32(bits >> 16))


@triton.jit
def decode_words(words: tl.tensor, DECODE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Turns [row, word] into FP32 [row, column], where each number is a code's value divided by the unit."""
    NUM_ROWS: tl.constexpr = words.shape[0]
    NUM_CHUNKS: tl.constexpr = words.shape[1] // 4
    if LAYOUT.bits == 8:
        decoded = tl.join(_decode_pair(words, DECODE, 0), _decode_pair(words, DECODE, 1))
    else:
        even_pairs = tl.join(_decode_pair(words, DECODE, 0), _decode_pair(words, DECODE, 2))
        odd_pairs = tl.join(_decode_pair(words, DECODE, 1), _decode_pair(words, DECODE, 3))
        decoded = tl.join(even_pairs, odd_pairs)
    if LAYOUT.interleaved:
        decoded = tl.permute(tl.reshape(decoded, [NUM_ROWS, NUM_CHUNKS, 8, 16 // LAYOUT.bits]), 0, 1, 3, 2)
    return tl.reshape(decoded, [NUM_ROWS, NUM_CHUNKS * 128 // LAYOUT.bits])


@triton.jit
def load_weights(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    rows: tl.tensor,
    start: int,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantizes a tile, as FP32 [row, column]. Columns past the end of a row get finite values."""
    SPAN: tl.constexpr = min(LAYOUT.span, BLOCK_K)
    decoded = decode_words(load_words(words, rows, start, LAYOUT, BLOCK_K), DECODE, LAYOUT)
    scale, offset = decode_scales(load_scales(scales, rows, start, LAYOUT, BLOCK_K, SPAN), LAYOUT)
    if factors is not None:
        scale *= tl.load(factors + rows)[:, None]
    weights = tl.reshape(decoded, [rows.shape[0], BLOCK_K // SPAN, SPAN]) * scale[:, :, None]
    if LAYOUT.has_zero_points:
        weights += offset[:, :, None]
    return tl.reshape(weights, decoded.shape)
