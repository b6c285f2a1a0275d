"""The types of codes. A decoder turns a 32-bit word of them into two FP16 numbers at a time, by shifts and masks.

Pair p of a word is the p-th code of its lower half and that of its upper half. The bits land where FP16 reads them as
the code's value over a power of two, the *unit*, which joins the scale. No GPU needs FP8 or FP4 types for that.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from pdserve.engine.quantization.matrix import INT4_MIDDLE, Kind


@triton.jit
def _int4(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    return words >> 4 * PAIR & 0x000F000F


@triton.jit
def _int8(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    return (words ^ 0x80808080) >> 8 * PAIR & 0x00FF00FF


@triton.jit
def _e2m1(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    top = words << 12 - 4 * PAIR
    return top & 0x80008000 | top >> 3 & 0x0E000E00


@triton.jit
def _e4m3(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    top = words << 8 - 8 * PAIR
    return top & 0x80008000 | top >> 1 & 0x3F803F80


@dataclass(frozen=True, slots=True)
class Code:
    decode: Any
    bits: int
    unit: float
    middle: int | None = None  # for integers, what stands for 0 once decoded if there are no zero points


CODES: dict[Kind, Code] = {
    "int4": Code(_int4, 4, 2.0**24, INT4_MIDDLE),
    "int8": Code(_int8, 8, 2.0**24, 128),
    "fp4": Code(_e2m1, 4, 2.0**14),
    "fp8": Code(_e4m3, 8, 2.0**8),
}
