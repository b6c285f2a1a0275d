"""The layout of MXFP4 experts on the GPU, and the Triton functions that decode it.

The weights are the left operand of each dot, because on Hopper only that operand may come from registers. They are
stored in *fragments* of 16 rows and 64 columns, which is what a warp multiplies at a time. Each thread finds its 32
weights of a fragment in 16 neighbouring bytes, and their four exponents in one word:

| tensor    | axes after [band, fragment]            | row of the band | first column in the fragment       |
| words     | [row: 8, thread: 4, group: 2, half: 2] | 8 * half + row  | 32 * group + 8 * pair + 2 * thread |
| exponents | [row: 8, group: 2, half: 2], as bytes  | 8 * half + row  | 32 * group                         |

A *band* is 16 rows, and a word has four *pairs* of neighbouring columns. In a band of gate and up, the first half has
eight rows of the gate and the second half the same rows of up, so one thread has both values of an output.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from pdserve.engine.backends.cuda.activation import activate
from pdserve.engine.backends.cuda.linear import num_outputs
from pdserve.engine.layers.activation import Activation
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.quantization.mxfp4 import EXPONENT_BIAS, Mxfp4

_BAND_ROWS = 16
_LARGEST_EXPONENT = 254
# A decoded code is its value divided by 2 ** 126.
_CODE_EXPONENT = -126
# For each pair of a word, the bits that hold its first code's mantissa, two exponent bits and sign. Those of its second
# code lie 16 further, round the end of the word. `decode_words` moves them all to where BF16 has them: 6, 7, 8 and 15.
_PAIR_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))


@dataclass(frozen=True, slots=True)
class StackedMxfp4:
    """One matrix of each expert."""

    words: Tensor  # uint32 [expert, band, fragment * 128]
    exponents: Tensor  # uint32 [expert, band, fragment * 8]
    factors: Tensor  # FP32 [expert, row], with the rows in the order of the bands
    bias: Tensor | None  # [expert, row], in that order too
    activation: Activation | None  # It is set for gate and up.

    @property
    def num_outputs(self) -> int:
        return num_outputs(self.factors.shape[1], gated=self.activation is not None)


def stack(matrices: list[Mxfp4], bias: Tensor | None, activation: Activation | None) -> StackedMxfp4:
    rows = torch.arange(len(matrices[0].codes), device=matrices[0].codes.device)
    if activation:
        rows = rows.view(2, -1, _BAND_ROWS // 2).transpose(0, 1).flatten()
    # Each row's exponents are raised until the largest is BF16's largest. One multiplication then both undoes a
    # decoded code's tiny unit and applies its scale, exactly. The row's factor takes back the difference.
    exponents = torch.stack([matrix.exponents for matrix in matrices])[:, rows]
    shifts = _LARGEST_EXPONENT - exponents.amax(-1, keepdim=True)
    factor_exponents = (EXPONENT_BIAS - _CODE_EXPONENT - shifts.squeeze(-1).int()).clamp(min=0)
    return StackedMxfp4(
        words=torch.stack([_pack_codes(matrix.codes[rows]) for matrix in matrices]).view(torch.uint32),
        exponents=_pack_exponents(exponents + shifts),
        factors=(factor_exponents << 23).view(torch.float32),
        bias=None if bias is None else bias[:, rows].contiguous(),
        activation=activation,
    )


def _pack_codes(codes: Tensor) -> Tensor:
    """Turns uint8 [row, column / 2] into int32 [band, fragment * 128]. The last fragment is padded with zeros."""
    num_bands = len(codes) // _BAND_ROWS
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 32))
    codes = codes.view(num_bands, 2, 8, -1, 2, 4, 4)  # [band, half, row, fragment, group, pair, thread]
    codes = codes.permute(5, 0, 3, 2, 6, 4, 1).reshape(4, num_bands, -1)
    bits = _bits_of_bytes(codes.device)
    return bits[0][codes[0].int()] | bits[1][codes[1].int()] | bits[2][codes[2].int()] | bits[3][codes[3].int()]


@cache
def _bits_of_bytes(device: torch.device) -> Tensor:
    """Returns int32 [pair, byte]: the bits that a byte of two codes sets in a word, as that pair of the word."""
    positions = torch.tensor(_PAIR_BITS)
    positions = torch.cat([positions, (positions + 16) % 32], dim=1)  # [pair, bit of the byte]
    is_set = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    return (is_set << positions[:, None]).sum(-1).to(torch.int32).to(device)


def _pack_exponents(exponents: Tensor) -> Tensor:
    """Turns uint8 [expert, row, group] into uint32 [expert, band, fragment * 8]."""
    num_experts, num_rows, num_groups = exponents.shape
    exponents = torch.nn.functional.pad(exponents, (0, num_groups % 2))
    exponents = exponents.view(num_experts, num_rows // _BAND_ROWS, 2, 8, -1, 2)  # [.., half, row, fragment, group]
    return exponents.permute(0, 1, 4, 3, 5, 2).flatten(2).contiguous().view(torch.uint32)


@triton.jit
def _split_halves(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def in_matrix_order(values: tl.tensor, BANDS: tl.constexpr, FRAGMENTS: tl.constexpr) -> tl.tensor:
    """Turns [band, fragment, row, thread, group, half, column of the pair, pair] into [row, column]."""
    values = tl.reshape(values, [BANDS, FRAGMENTS, 8, 4, 2, 2, 2, 4])
    return tl.reshape(tl.permute(values, 0, 5, 2, 1, 4, 7, 3, 6), [BANDS * 16, FRAGMENTS * 64])


@triton.jit
def decode_words(words: tl.tensor) -> tl.tensor:
    """Turns [band, fragment * 128] into the BF16 bits of the codes, as [row, column]."""
    pair_0 = words & 0x81C081C0
    pair_1 = ((words >> 3) | (words << 29)) & 0x81C081C0
    pair_2 = ((words >> 6) | (words << 26)) & 0x81C081C0
    # No rotation fits the bits that are left. This product shifts them by 2, 7 and 12 at once, and nothing carries.
    pair_3 = ((words & 0x001B001B) * 0x1084) & 0x81C081C0
    even_pairs = tl.join(_split_halves(pair_0), _split_halves(pair_2))
    odd_pairs = tl.join(_split_halves(pair_1), _split_halves(pair_3))
    return in_matrix_order(tl.join(even_pairs, odd_pairs), words.shape[0], words.shape[1] // 128)


@triton.jit
def _decode_exponents(exponents: tl.tensor) -> tl.tensor:
    """Turns [band, fragment * 8] into the BF16 bits of each weight's scale, as [row, column]."""
    BANDS: tl.constexpr = exponents.shape[0]
    FRAGMENTS: tl.constexpr = exponents.shape[1] // 8
    first_half = _split_halves((exponents << 7) & 0x7F807F80)
    second_half = _split_halves((exponents >> 1) & 0x7F807F80)
    # The axes are [band, fragment, row, group, half].
    bits = tl.reshape(tl.join(first_half, second_half), [BANDS, FRAGMENTS, 8, 2, 2])
    bits = tl.reshape(tl.permute(bits, 0, 4, 2, 1, 3), [BANDS * 16, FRAGMENTS * 2])
    bits = tl.broadcast_to(bits[:, :, None], [BANDS * 16, FRAGMENTS * 2, 32])
    return tl.reshape(bits, [BANDS * 16, FRAGMENTS * 64])


@triton.jit
def multiply_bf16(first_bits: tl.tensor, second_bits: tl.tensor) -> tl.tensor:
    """Triton would multiply one number at a time. Before Hopper, only an FMA takes two, so this adds minus zero."""
    ASM: tl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [first_bits, second_bits], tl.bfloat16, is_pure=True, pack=2)


@triton.jit
def dequantize(words: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes = decode_words(words)
    scales = _decode_exponents(exponents)
    if tl.bfloat16 == DTYPE:
        weights = multiply_bf16(codes, scales)
    else:
        wide_codes = (codes.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        wide_scales = (scales.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        weights = (wide_codes * wide_scales).to(DTYPE)
    return weights


@triton.jit
def activate_bands(gate_up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Turns [row, pair], with the rows in the order of the bands, into [output, pair]."""
    ROWS: tl.constexpr = gate_up.shape[0]
    PAIRS: tl.constexpr = gate_up.shape[1]
    halves = tl.permute(tl.reshape(gate_up, [ROWS // 16, 2, 8, PAIRS]), 0, 2, 3, 1)
    gate, up = tl.split(tl.reshape(halves, [ROWS // 2, PAIRS, 2]))
    return activate(gate, up, ACTIVATION)
