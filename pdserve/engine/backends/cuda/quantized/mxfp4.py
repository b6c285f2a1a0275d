"""Experts in MXFP4. One grouped GEMM serves steps of every size, and decodes the weights in registers.

On Hopper, long steps in BF16 go to the kernel of `mxfp4_hopper.py` instead.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.experts import dummy_routes, find_pairs, max_pair_tiles, sum_choices
from pdserve.engine.backends.cuda.gated_gemm import is_hopper
from pdserve.engine.backends.cuda.kernels import shared_memory_bytes
from pdserve.engine.backends.cuda.overlap import (
    await_count,
    await_inputs,
    await_inputs_first,
    count_program,
    let_next_kernel_start,
    overlaps,
)
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.backends.cuda.quantized import mxfp4_hopper
from pdserve.engine.backends.cuda.quantized.gemm import wait_for_dot
from pdserve.engine.backends.cuda.quantized.mxfp4_layout import StackedMxfp4, activate_bands, dequantize, stack
from pdserve.engine.backends.cuda.quantized.tilings import Tiling
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.layers.ops import ExpertEpilogue, Tensor
from pdserve.engine.quantization.mxfp4 import Mxfp4

_ONE_TOKEN_TILING = Tiling(tokens=16, rows=64, columns=256, warps=4, stages=4)
_LONG_STEP_TILING = Tiling(tokens=128, rows=128, columns=64, warps=4, stages=4)
# Each tiling serves steps in which an expert has at most so many pairs on average. They were measured on an H100, with
# the shape of gpt-oss-20b.
_TILINGS = {
    10: Tiling(tokens=16, rows=64, columns=128, warps=4, stages=4),
    24: Tiling(tokens=32, rows=128, columns=128, warps=4, stages=4),
    160: Tiling(tokens=64, rows=128, columns=64, warps=4, stages=4),
    math.inf: _LONG_STEP_TILING,
}


@dataclass(frozen=True, slots=True)
class Mxfp4Experts:
    gate_up: StackedMxfp4
    down: StackedMxfp4
    # [expert]: how many programs have stored their part of gate and up. With it, the down projection of the first
    # experts runs while the last programs of gate and up leave most SMs idle. It holds zeros between steps, and is
    # None on a GPU whose kernels cannot overlap.
    finished: Tensor | None

    def mix(self, x: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        """Returns the weighted sum of each token's experts, plus `shared`, the output of the shared experts."""
        tiling = _ONE_TOKEN_TILING
        if routes.counts is not None:
            pairs_per_expert = routes.experts.numel() / len(routes.counts)
            tiling = next(tiling for max_pairs, tiling in _TILINGS.items() if pairs_per_expert <= max_pairs)
        return sum_choices(self.run(x, routes, tiling), routes, shared, counters=self.finished)

    def run(self, x: Tensor, routes: Routes, tiling: Tiling) -> Tensor:
        """Returns the weighted outputs, [pair, hidden]. The row of a pair that has no expert is not written."""
        if tiling == _LONG_STEP_TILING and x.dtype == torch.bfloat16 and is_hopper(x.device):
            intermediate = mxfp4_hopper.grouped_gemm(x, self.gate_up, routes)
            return mxfp4_hopper.grouped_gemm(intermediate, self.down, routes)
        intermediate = self._grouped_gemm(x, self.gate_up, routes, tiling)
        return self._grouped_gemm(intermediate, self.down, routes, tiling)

    def _grouped_gemm(self, x: Tensor, matrices: StackedMxfp4, routes: Routes, tiling: Tiling) -> Tensor:
        num_tokens, top_k = routes.experts.shape
        num_experts, weight_rows = matrices.factors.shape
        out = x.new_empty(num_tokens * top_k, matrices.num_outputs)
        launch_pipelined(
            _mxfp4_experts,
            grid=(max_pair_tiles(routes, num_experts, tiling.tokens) * ceil_div(weight_rows, tiling.rows),),
            stages=tiling.stages,
            limit_bytes=shared_memory_bytes(x.device),
            stages_keyword="STAGES",
            words=matrices.words,
            exponents=matrices.exponents,
            factors=matrices.factors,
            bias=matrices.bias,
            x=x,
            out=out,
            experts=routes.experts,
            counts=routes.counts,
            pairs=routes.pairs,
            routing_weights=routes.weights,
            # A single token's programs all run at once, so none of them finishes early.
            finished=None if routes.counts is None else self.finished,
            num_tokens=num_tokens,
            top_k=top_k,
            EXPERTS=num_experts,
            ROWS=weight_rows,
            K=x.shape[1],
            ACTIVATION=matrices.activation,
            BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
            BLOCK_M=tiling.tokens,
            BLOCK_N=tiling.rows,
            BLOCK_K=tiling.columns,
            num_warps=tiling.warps,
            launch_pdl=overlaps(),
        )
        return out


def make_mxfp4_experts(
    gate_ups: list[Mxfp4], downs: list[Mxfp4], epilogue: ExpertEpilogue, dtype: torch.dtype
) -> Mxfp4Experts:
    codes = downs[0].codes
    experts = Mxfp4Experts(
        gate_up=stack(gate_ups, epilogue.gate_up_bias, epilogue.activation),
        down=stack(downs, epilogue.down_bias, activation=None),
        finished=codes.new_zeros(len(downs), dtype=torch.int32) if overlaps() else None,
    )
    # No warm-up step is sure to use every tiling, so each is compiled here, with a token that goes to no expert.
    dummy_token = codes.new_zeros(1, len(codes), dtype=dtype)
    for tiling in _TILINGS.values():
        experts.run(dummy_token, dummy_routes(dummy_token, len(downs)), tiling)
    return experts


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
    finished: tl.tensor | None,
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
    if finished is None:
        await_inputs()
    elif GATED:
        await_inputs_first()
    elif tl.program_id(0) == tl.num_programs(0) - 1:
        # The next kernel waits only for this one, which must therefore not end before that of gate and up.
        await_inputs()
    else:
        let_next_kernel_start()
    if counts is None:
        # A step of one token has a tile for each choice.
        expert = tl.load(experts + tile_m)
        pair_ids = tile_m + tl.zeros([BLOCK_M], tl.int32)
        pair_mask = tl.arange(0, BLOCK_M) == 0
    else:
        # A program that has not called `await_inputs` must read the routes past the L1 cache.
        expert, pair_ids, pair_mask = find_pairs(
            counts, pairs, num_tokens, tile_m, EXPERTS, BLOCK_EXPERTS, BLOCK_M, CACHE=".cg"
        )
    if expert < 0:
        return
    if finished is not None and not GATED:
        tiles_m = tl.cdiv(tl.load(counts + expert, cache_modifier=".cg"), BLOCK_M)
        await_count(finished + expert, tiles_m * tl.cdiv(2 * K, BLOCK_N))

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
        x_tile = tl.load(x_ptrs + start, mask_k & pair_mask[None, :], other=0.0)
        word_tile = _load_fragments(words, bands, start, 128, K, BLOCK_K)
        exponent_tile = _load_fragments(exponents, bands, start, 8, K, BLOCK_K)
        weights = dequantize(word_tile, exponent_tile, x_tile.dtype)
        accumulator = wait_for_dot(tl.dot(weights, x_tile, accumulator))

    rows = expert * ROWS + (tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]) % ROWS
    results = accumulator * tl.load(factors + rows)
    if bias is not None:
        results += tl.load(bias + rows)
    if GATED:
        results = activate_bands(results, ACTIVATION)
    else:
        results *= tl.load(routing_weights + pair_ids)[None, :]
    N: tl.constexpr = ROWS // (1 + GATED)
    outputs = tile_n * results.shape[0] + tl.arange(0, results.shape[0])[:, None]
    tl.store(out + pair_ids.to(tl.int64)[None, :] * N + outputs, results, pair_mask[None, :] & (outputs < N))
    if finished is not None and GATED:
        count_program(finished + expert)
