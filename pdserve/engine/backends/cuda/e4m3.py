"""Converts KV to and from FP8 (E4M3).

Kernels handle E4M3 values as integers, because Triton has the type only from compute capability 8.9.
"""

import triton
import triton.language as tl

# Both PTX snippets take two int16 in $2. They put the low bytes' values in $0 and the high bytes' values in $1.
_CONVERT_NATIVELY = tl.constexpr("""{
    .reg .b32 sorted; .reg .b16 lows, highs;
    prmt.b32 sorted, $2, $2, 0x3120;
    mov.b32 {lows, highs}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, lows;
    cvt.rn.f16x2.e4m3x2 $1, highs;
}""")
# Shifting an E4M3's fields into those of an FP16 gives its value divided by 256. A NaN comes out as 480.
_CONVERT_BY_SHIFTS = tl.constexpr("""{
    .reg .b32 lows, highs, low_signs, high_signs, factor;
    shl.b32 low_signs, $2, 8;               and.b32 high_signs, $2, 0x80008000;
    and.b32 low_signs, low_signs, 0x80008000;
    shl.b32 lows, $2, 7;                    shr.b32 highs, $2, 1;
    and.b32 lows, lows, 0x3F803F80;         and.b32 highs, highs, 0x3F803F80;
    or.b32 lows, lows, low_signs;           or.b32 highs, highs, high_signs;
    mov.b32 factor, 0x5C005C00;
    mul.f16x2 $0, lows, factor;             mul.f16x2 $1, highs, factor;
}""")


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds FP32 to the nearest E4M3, ties to even. Large values saturate, so only a NaN becomes a NaN."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Round away the lowest 20 bits of the mantissa, and change the exponent's bias from 127 to 7.
    rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    normal = rounded - (120 << 3)
    # FP32 values near 2**14 are as far apart as E4M3's subnormals, so the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    is_number = x == x
    code = tl.where(is_number, tl.where(magnitude < 0.015625, subnormal, normal), 0x7F)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (code | sign).to(tl.uint8)


@triton.jit
def split_e4m3(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes int16 that each hold two E4M3. Returns the low and the high bytes' values in FP16, which is exact."""
    PTX: tl.constexpr = _CONVERT_NATIVELY if tl.target_info.cuda_capability_geq(8, 9) else _CONVERT_BY_SHIFTS
    low, high = tl.inline_asm_elementwise(PTX, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2)
    return low, high
