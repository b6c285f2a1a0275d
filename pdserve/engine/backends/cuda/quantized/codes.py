"""Decoders for each type of code. A decoder turns a 32-bit word of codes into two FP16 numbers, by shifts and masks.

Pair p of a word is the p-th code of its lower half together with the p-th code of its upper half. A decoder moves a
code's bits to where FP16 reads them as the code's value divided by a power of two. That power is the *unit*, and the
kernels multiply it into the scale. So a GPU needs no FP8 or FP4 type to decode these codes.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from pdserve.engine.quantization.matrix import INT4_MIDDLE, Kind


@triton.jit
def _decode_int4(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    return (words >> (4 * PAIR)) & 0x000F000F


@triton.jit
def _decode_int8(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    unsigned = words ^ 0x80808080
    return (unsigned >> (8 * PAIR)) & 0x00FF00FF


@triton.jit
def _decode_e2m1(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    aligned = words << (12 - 4 * PAIR)
    signs = aligned & 0x80008000
    magnitudes = (aligned >> 3) & 0x0E000E00
    return signs | magnitudes


@triton.jit
def _decode_e4m3(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    aligned = words << (8 - 8 * PAIR)
    signs = aligned & 0x80008000
    magnitudes = (aligned >> 1) & 0x3F803F80
    return signs | magnitudes


@dataclass(frozen=True, slots=True)
class CodeType:
    decode: Any
    bits: int
    unit: float
    # For an integer type, the decoded code that means 0 in a matrix without zero points.
    default_zero_point: int | None = None


CODES: dict[Kind, CodeType] = {
    "int4": CodeType(_decode_int4, bits=4, unit=2.0**24, default_zero_point=INT4_MIDDLE),
    "int8": CodeType(_decode_int8, bits=8, unit=2.0**24, default_zero_point=128),
    "fp4": CodeType(_decode_e2m1, bits=4, unit=2.0**14),
    "fp8": CodeType(_decode_e4m3, bits=8, unit=2.0**8),
}
