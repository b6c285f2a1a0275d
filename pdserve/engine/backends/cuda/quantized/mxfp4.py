"""Experts in MXFP4. One grouped GEMM serves steps of every size, and decodes the weights in registers.

The weights are the left operand of each dot, because on Hopper only that operand may come from registers. They are
stored in *fragments* of 16 rows and 64 columns, which is what a warp multiplies at a time. Each thread finds its 32
weights of a fragment in 16 neighbouring bytes, and their four exponents in one word:

| tensor    | axes after [band, fragment]            | row of the band | first column in the fragment       |
| words     | [row: 8, thread: 4, group: 2, half: 2] | 8 * half + row  | 32 * group + 8 * pair + 2 * thread |
| exponents | [row: 8, group: 2, half: 2], as bytes  | 8 * half + row  | 32 * group                         |

A *band* is 16 rows, and a word has four *pairs* of neighbouring columns. In a band of gate and up, the first half has
eight rows of the gate and the second half the same rows of up, so one thread has both values of an output.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.activation import activate
from pdserve.engine.backends.cuda.experts import dummy_routes, find_pairs, max_pair_tiles, sum_choices
from pdserve.engine.backends.cuda.kernels import shared_memory_bytes
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.backends.cuda.quantized.gemm import wait_for_dot
from pdserve.engine.backends.cuda.quantized.tilings import Tiling
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.layers.activation import Activation
from pdserve.engine.layers.ops import ExpertEpilogue, Tensor
from pdserve.engine.quantization.mxfp4 import EXPONENT_BIAS, Mxfp4

_BAND_ROWS = 16
_LARGEST_EXPONENT = 254
# A decoded code is its value divided by 2 ** 126.
_CODE_EXPONENT = -126
# For each pair of a word, the bits that hold its first code's mantissa, two exponent bits and sign. Those of its second
# code lie 16 further, round the end of the word. `_decode_words` moves them all to where BF16 has them: 6, 7, 8 and 15.
_PAIR_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))

_ONE_TOKEN_TILING = Tiling(tokens=16, rows=64, columns=256, warps=4, stages=4)
# Each tiling serves steps in which an expert has at most so many pairs on average. They were measured on an H100, with
# the shape of gpt-oss-20b.
_TILINGS = {
    10: Tiling(tokens=16, rows=128, columns=128, warps=4, stages=4),
    24: Tiling(tokens=32, rows=128, columns=128, warps=4, stages=4),
    96: Tiling(tokens=64, rows=128, columns=64, warps=4, stages=4),
    math.inf: Tiling(tokens=128, rows=128, columns=64, warps=4, stages=4),
}


@dataclass(frozen=True, slots=True)
class _Projection:
    """One matrix of each expert."""

    words: Tensor  # uint32 [expert, band, fragment * 128]
    exponents: Tensor  # uint32 [expert, band, fragment * 8]
    factors: Tensor  # FP32 [expert, row], with the rows in the order of the bands
    bias: Tensor | None  # [expert, row], in that order too
    activation: Activation | None  # It is set for gate and up.

    def apply(self, x: Tensor, routes: Routes, tiling: Tiling) -> Tensor:
        """Returns [pair, out]. The row of a pair that has no expert is not written."""
        num_tokens, top_k = routes.experts.shape
        num_experts, weight_rows = self.factors.shape
        out = x.new_empty(num_tokens * top_k, weight_rows // 2 if self.activation else weight_rows)
        launch_pipelined(
            _mxfp4_experts,
            grid=(max_pair_tiles(routes, num_experts, tiling.tokens) * ceil_div(weight_rows, tiling.rows),),
            stages=tiling.stages,
            limit_bytes=shared_memory_bytes(x.device),
            stages_keyword="STAGES",
            words=self.words,
            exponents=self.exponents,
            factors=self.factors,
            bias=self.bias,
            x=x,
            out=out,
            experts=routes.experts,
            counts=routes.counts,
            pairs=routes.pairs,
            routing_weights=routes.weights,
            num_tokens=num_tokens,
            top_k=top_k,
            EXPERTS=num_experts,
            ROWS=weight_rows,
            K=x.shape[1],
            ACTIVATION=self.activation,
            BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
            BLOCK_M=tiling.tokens,
            BLOCK_N=tiling.rows,
            BLOCK_K=tiling.columns,
            num_warps=tiling.warps,
            launch_pdl=overlaps(),
        )
        return out


@dataclass(frozen=True, slots=True)
class Mxfp4Experts:
    gate_up: _Projection
    down: _Projection

    def mix(self, x: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        """Returns the weighted sum of each token's experts, plus `shared`, the output of the shared experts."""
        tiling = _ONE_TOKEN_TILING
        if routes.counts is not None:
            pairs_per_expert = routes.experts.numel() / len(routes.counts)
            tiling = next(tiling for max_pairs, tiling in _TILINGS.items() if pairs_per_expert <= max_pairs)
        return sum_choices(self.run(x, routes, tiling), routes, shared)

    def run(self, x: Tensor, routes: Routes, tiling: Tiling) -> Tensor:
        """Returns the weighted outputs, [pair, hidden]."""
        return self.down.apply(self.gate_up.apply(x, routes, tiling), routes, tiling)


def make_mxfp4_experts(
    gate_ups: list[Mxfp4], downs: list[Mxfp4], epilogue: ExpertEpilogue, dtype: torch.dtype
) -> Mxfp4Experts:
    experts = Mxfp4Experts(
        gate_up=_stack(gate_ups, epilogue.gate_up_bias, epilogue.activation),
        down=_stack(downs, epilogue.down_bias, activation=None),
    )
    # No warm-up step is sure to use every tiling, so each is compiled here, with a token that goes to no expert.
    dummy_token = downs[0].codes.new_zeros(1, len(downs[0].codes), dtype=dtype)
    for tiling in _TILINGS.values():
        experts.run(dummy_token, dummy_routes(dummy_token, len(downs)), tiling)
    return experts


def _stack(matrices: list[Mxfp4], bias: Tensor | None, activation: Activation | None) -> _Projection:
    rows = torch.arange(len(matrices[0].codes), device=matrices[0].codes.device)
    if activation:
        rows = rows.view(2, -1, _BAND_ROWS // 2).transpose(0, 1).flatten()
    # Each row's exponents are raised until the largest is BF16's largest. One multiplication then both undoes a
    # decoded code's tiny unit and applies its scale, exactly. The row's factor takes back the difference.
    exponents = torch.stack([matrix.exponents for matrix in matrices])[:, rows]
    shifts = _LARGEST_EXPONENT - exponents.amax(-1, keepdim=True)
    factor_exponents = (EXPONENT_BIAS - _CODE_EXPONENT - shifts.squeeze(-1).int()).clamp(min=0)
    return _Projection(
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
def _decode_words(words: tl.tensor) -> tl.tensor:
    """Turns [band, fragment * 128] into the BF16 bits of the codes, as [row, column]."""
    BANDS: tl.constexpr = words.shape[0]
    FRAGMENTS: tl.constexpr = words.shape[1] // 128
    pair_0 = words & 0x81C081C0
    pair_1 = ((words >> 3) | (words << 29)) & 0x81C081C0
    pair_2 = ((words >> 6) | (words << 26)) & 0x81C081C0
    # No rotation fits the bits that are left. This product shifts them by 2, 7 and 12 at once, and nothing carries.
    pair_3 = ((words & 0x001B001B) * 0x1084) & 0x81C081C0
    even_pairs = tl.join(_split_halves(pair_0), _split_halves(pair_2))
    odd_pairs = tl.join(_split_halves(pair_1), _split_halves(pair_3))
    # The axes are [band, fragment, row, thread, group, half, column of the pair, pair].
    bits = tl.reshape(tl.join(even_pairs, odd_pairs), [BANDS, FRAGMENTS, 8, 4, 2, 2, 2, 4])
    return tl.reshape(tl.permute(bits, 0, 5, 2, 1, 4, 7, 3, 6), [BANDS * 16, FRAGMENTS * 64])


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
def _dequantize(words: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes = _decode_words(words)
    scales = _decode_exponents(exponents)
    if tl.bfloat16 == DTYPE:
        # Triton would multiply one number at a time. Before Hopper, only an FMA takes two, so this adds minus zero.
        multiply: tl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
        weights = tl.inline_asm_elementwise(multiply, "=r,r,r", [codes, scales], tl.bfloat16, is_pure=True, pack=2)
    else:
        wide_codes = (codes.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        wide_scales = (scales.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        weights = (wide_codes * wide_scales).to(DTYPE)
    return weights


@triton.jit
def _load_fragments(
    stored: tl.tensor, bands: tl.tensor, start: int, SIZE: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Loads the SIZE words of each fragment in BLOCK_K columns from column `start`. Past the end, it gives zeros."""
    BAND_WORDS: tl.constexpr = (K + 63) // 64 * SIZE
    TILE_WORDS: tl.constexpr = BLOCK_K // 64 * SIZE
    offsets = start // BLOCK_K * TILE_WORDS + tl.arange(0, TILE_WORDS)[None, :]
    mask = offsets < BAND_WORDS if BAND_WORDS % TILE_WORDS else True
    return tl.load(stored + bands[:, None] * BAND_WORDS + offsets, mask=mask, other=0)


@triton.jit(do_not_specialize=["num_tokens", "top_k"])
def _mxfp4_experts(
    words: tl.tensor,
    exponents: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor | None,
    x: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    counts: tl.tensor | None,
    pairs: tl.tensor | None,
    routing_weights: tl.tensor,
    num_tokens: int,
    top_k: int,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program multiplies BLOCK_M of one expert's pairs by BLOCK_N rows of its weights.

    With an ACTIVATION, `x` has a row for each token. Without one, it has a row for each pair, and the result is
    multiplied by the pair's routing weight.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    tile_m = tl.program_id(0) // tl.cdiv(ROWS, BLOCK_N)
    tile_n = tl.program_id(0) % tl.cdiv(ROWS, BLOCK_N)
    await_inputs()
    if counts is None:
        # A step of one token has a tile for each choice.
        expert = tl.load(experts + tile_m)
        pair_ids = tile_m + tl.zeros([BLOCK_M], tl.int32)
        pair_mask = tl.arange(0, BLOCK_M) == 0
    else:
        expert, pair_ids, pair_mask = find_pairs(counts, pairs, num_tokens, tile_m, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert < 0:
        return

    # Rows past the end wrap around, and their results are not stored.
    bands = (tile_n * (BLOCK_N // 16) + tl.arange(0, BLOCK_N // 16)) % (ROWS // 16)
    first_band = expert.to(tl.int64) * (ROWS // 16)
    words += first_band * (tl.cdiv(K, 64) * 128)
    exponents += first_band * (tl.cdiv(K, 64) * 8)
    x_rows = pair_ids // top_k if GATED else pair_ids
    offsets_k = tl.arange(0, BLOCK_K)[:, None]
    x_ptrs = x + x_rows.to(tl.int64)[None, :] * K + offsets_k
    accumulator = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    # The launch option num_stages would prefetch only the operands of the dot. Here it prefetches the exponents too.
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        # If BLOCK_K divides K, the mask is constant and the compiler removes it.
        mask_k = offsets_k < (K - start if K % BLOCK_K else BLOCK_K)
        # Large tiles are nearly full, and it takes fewer instructions to let their missing pairs read row 0.
        x_tile = tl.load(x_ptrs + start, mask_k & pair_mask[None, :] if BLOCK_M < 128 else mask_k, other=0.0)
        word_tile = _load_fragments(words, bands, start, 128, K, BLOCK_K)
        exponent_tile = _load_fragments(exponents, bands, start, 8, K, BLOCK_K)
        weights = _dequantize(word_tile, exponent_tile, x_tile.dtype)
        accumulator = wait_for_dot(tl.dot(weights, x_tile, accumulator))

    rows = expert * ROWS + (tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]) % ROWS
    results = accumulator * tl.load(factors + rows)
    if bias is not None:
        results += tl.load(bias + rows)
    if GATED:
        halves = tl.permute(tl.reshape(results, [BLOCK_N // 16, 2, 8, BLOCK_M]), 0, 2, 3, 1)
        gate, up = tl.split(tl.reshape(halves, [BLOCK_N // 2, BLOCK_M, 2]))
        results = activate(gate, up, ACTIVATION)
    else:
        results *= tl.load(routing_weights + pair_ids)[None, :]
    N: tl.constexpr = ROWS // (1 + GATED)
    outputs = tile_n * results.shape[0] + tl.arange(0, results.shape[0])[:, None]
    tl.store(out + pair_ids.to(tl.int64)[None, :] * N + outputs, results, pair_mask[None, :] & (outputs < N))
