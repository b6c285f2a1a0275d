"""Converts KV to and from E4M3, which kernels see as integers: Triton has the type only from capability 8.9."""

import triton
import triton.language as tl

# Each takes two int16 in $2, and puts their low bytes' values in $0 and their high bytes' in $1.
_CONVERT = tl.constexpr("""{
    .reg .b32 sorted; .reg .b16 lows, highs;
    prmt.b32 sorted, $2, $2, 0x3120;
    mov.b32 {lows, highs}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, lows;
    cvt.rn.f16x2.e4m3x2 $1, highs;
}""")
# With its fields moved to those of FP16, a byte is a 256th of its value. A NaN comes out as 480.
_SHIFT = tl.constexpr("""{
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
    """From FP32, to the nearest and ties to even. What is too large saturates, so only a NaN becomes one."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Floats next to 2**14 are as far apart as E4M3's subnormals, so the sum does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def split_e4m3(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From int16 to the FP16 of its low bytes and of its high bytes. That type holds each exactly."""
    code: tl.constexpr = _CONVERT if tl.target_info.cuda_capability_geq(8, 9) else _SHIFT
    low, high = tl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2)
    return low, high
