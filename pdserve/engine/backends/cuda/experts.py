"""The MoE experts' kernels in 16 bits: a grouped GEMM for many tokens, and two GEMVs for a single token.

A kernel's grid depends only on the number of tokens, so the host never has to learn the routes.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.activation import activate, activate_interleaved
from pdserve.engine.backends.cuda.kernels import shared_memory_bytes
from pdserve.engine.backends.cuda.linear import num_outputs
from pdserve.engine.backends.cuda.overlap import await_inputs, await_inputs_first, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.layers.ops import PLAIN_EXPERTS, ExpertEpilogue, Tensor


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Tensor  # [expert, 2 * width, hidden], with the gate's rows first
    down: Tensor  # [expert, hidden, width]
    epilogue: ExpertEpilogue


@dataclass(frozen=True, slots=True)
class _Tiling:
    pairs: int
    rows: int  # Gate rows and up rows both count.
    columns: int
    warps: int
    stages: int


# Each tiling serves steps in which an expert has at most so many pairs on average. They were measured on an H100, with
# the shapes of Qwen3-30B-A3B and ERNIE-21B.
_TILINGS = {
    12: _Tiling(pairs=16, rows=64, columns=256, warps=4, stages=3),
    64: _Tiling(pairs=64, rows=128, columns=64, warps=4, stages=4),
    math.inf: _Tiling(pairs=128, rows=256, columns=64, warps=8, stages=4),
}
_SUM_BLOCK = 512


def make_experts(
    gates: list[Tensor], ups: list[Tensor], downs: list[Tensor], epilogue: ExpertEpilogue = PLAIN_EXPERTS
) -> Experts:
    num_experts = len(gates)
    gate_up = torch.cat([matrix for gate_and_up in zip(gates, ups, strict=True) for matrix in gate_and_up])
    experts = Experts(gate_up=gate_up.unflatten(0, (num_experts, -1)), down=torch.stack(downs), epilogue=epilogue)
    # No warm-up step is sure to use every tiling, so each is compiled here, with a token that goes to no expert.
    dummy_token = gate_up[:1]
    for tiling in _TILINGS.values():
        _run_experts(dummy_token, dummy_routes(dummy_token, num_experts), experts, tiling)
    return experts


def dummy_routes(like: Tensor, num_experts: int) -> Routes:
    """Returns routes for one token, on the device of `like`, in which no expert has a pair."""
    zeros = like.new_zeros(num_experts, dtype=torch.int32)
    weights = like.new_zeros(1, 1, dtype=torch.float32)
    return Routes(experts=zeros[:1, None], weights=weights, counts=zeros, pairs=zeros[:, None])


def mix(x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
    """Returns the weighted sum of each token's experts, plus `shared`, the output of the shared experts."""
    if routes.counts is None:
        return _mix_one_token(x, routes, experts, shared)
    pairs_per_expert = routes.experts.numel() / len(experts.down)
    tiling = next(tiling for max_pairs, tiling in _TILINGS.items() if pairs_per_expert <= max_pairs)
    return sum_choices(_run_experts(x, routes, experts, tiling), routes, shared)


def sum_choices(pair_outputs: Tensor, routes: Routes, shared: Tensor | None, counters: Tensor | None = None) -> Tensor:
    """Sums `pair_outputs`, [pair, hidden], over each token's choices, and adds `shared`. Returns [token, hidden].

    It also zeroes `counters`, which saves the experts' kernels a launch.
    """
    num_tokens, top_k = routes.experts.shape
    hidden = pair_outputs.shape[1]
    out = pair_outputs.new_empty(num_tokens, hidden)
    grid = (num_tokens, ceil_div(hidden, _SUM_BLOCK))
    _sum_choices[grid](
        pair_outputs,
        routes.experts,
        shared,
        out,
        counters,
        COUNTERS=0 if counters is None else len(counters),
        HIDDEN=hidden,
        TOP_K=top_k,
        BLOCK=_SUM_BLOCK,
        num_warps=2,
        launch_pdl=overlaps(),
    )
    return out


def max_pair_tiles(routes: Routes, num_experts: int, tile_pairs: int) -> int:
    """An upper bound on the tiles of `tile_pairs` pairs that the experts need, however the tokens were routed."""
    num_tokens = len(routes.experts)
    num_pairs = int(routes.experts.numel())
    with_a_partial_tile_each = num_pairs // tile_pairs + num_experts
    with_every_token_each = num_experts * ceil_div(num_tokens, tile_pairs)
    return min(with_a_partial_tile_each, with_every_token_each, num_pairs)


def _run_experts(x: Tensor, routes: Routes, experts: Experts, tiling: _Tiling) -> Tensor:
    """Returns the weighted outputs, [pair, hidden]. The row of a pair that has no expert is not written."""
    intermediate = _grouped_gemm(x, experts, routes, tiling, gated=True)
    return _grouped_gemm(intermediate, experts, routes, tiling, gated=False)


def _grouped_gemm(x: Tensor, experts: Experts, routes: Routes, tiling: _Tiling, *, gated: bool) -> Tensor:
    weight = experts.gate_up if gated else experts.down
    num_tokens, top_k = routes.experts.shape
    num_experts, weight_rows, in_features = weight.shape
    out_features = num_outputs(weight_rows, gated=gated)
    out = x.new_empty(num_tokens * top_k, out_features)
    launch_pipelined(
        _grouped_gemm_kernel,
        grid=(max_pair_tiles(routes, num_experts, tiling.pairs) * ceil_div(weight_rows, tiling.rows),),
        stages=tiling.stages,
        limit_bytes=shared_memory_bytes(x.device),
        x=x,
        weight=weight,
        bias=experts.epilogue.gate_up_bias if gated else experts.epilogue.down_bias,
        out=out,
        counts=routes.counts,
        pairs=routes.pairs,
        routing_weights=routes.weights,
        num_tokens=num_tokens,
        top_k=top_k,
        EXPERTS=num_experts,
        N=out_features,
        K=in_features,
        GATED=gated,
        ACTIVATION=experts.epilogue.activation,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        BLOCK_M=tiling.pairs,
        BLOCK_N=tiling.rows,
        BLOCK_K=tiling.columns,
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )
    return out


@triton.jit
def find_pairs(
    counts: tl.tensor,
    pairs: tl.tensor,
    num_tokens: int,
    tile_m: int,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's expert, its BLOCK_M pairs, and which of those exist. Past the last tile, the expert is -1.

    CACHE is the cache modifier of the loads.
    """
    expert_ids = tl.arange(0, BLOCK_EXPERTS)
    pairs_per_expert = tl.load(counts + expert_ids, expert_ids < EXPERTS, other=0, cache_modifier=CACHE)
    tiles_per_expert = tl.cdiv(pairs_per_expert, BLOCK_M)
    is_earlier = tl.cumsum(tiles_per_expert, axis=0) <= tile_m
    expert = tl.sum(is_earlier.to(tl.int32))
    tile_in_expert = tile_m - tl.sum(tl.where(is_earlier, tiles_per_expert, 0))
    list_indices = tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M)
    pair_mask = list_indices < tl.load(counts + expert, expert < EXPERTS, other=0, cache_modifier=CACHE)
    pair_ids = tl.load(pairs + expert * num_tokens + list_indices, mask=pair_mask, other=0, cache_modifier=CACHE)
    return tl.where(expert < EXPERTS, expert, -1), pair_ids, pair_mask


@triton.jit(do_not_specialize=["num_tokens", "top_k"])
def _grouped_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    routing_weights: tl.tensor,
    num_tokens: int,
    top_k: int,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program multiplies BLOCK_M of one expert's pairs by BLOCK_N rows of its weights.

    Programs past the last tile end at once. If GATED, `x` has a row for each token, and the activation is applied.
    If not, `x` has a row for each pair, and the result is multiplied by the pair's routing weight.
    """
    BLOCK_OUTPUTS: tl.constexpr = BLOCK_N // (1 + GATED)
    tile_m = tl.program_id(0) // tl.cdiv(N, BLOCK_OUTPUTS)
    tile_n = tl.program_id(0) % tl.cdiv(N, BLOCK_OUTPUTS)
    first_output = tile_n * BLOCK_OUTPUTS
    await_inputs()
    expert, pair_ids, pair_mask = find_pairs(
        counts, pairs, num_tokens, tile_m, EXPERTS, BLOCK_EXPERTS, BLOCK_M, CACHE=""
    )
    if expert >= 0:
        offsets_k = tl.arange(0, BLOCK_K)
        offsets_n = tl.arange(0, BLOCK_N)
        # Gate and up rows are interleaved, so that one dot computes both and one thread has both values of an output.
        rows = (first_output + offsets_n // 2) % N + (offsets_n % 2) * N if GATED else (first_output + offsets_n) % N
        x_rows = pair_ids // top_k if GATED else pair_ids
        x_ptrs = x + x_rows.to(tl.int64)[:, None] * K + offsets_k[None, :]
        expert_weight = weight + expert.to(tl.int64) * (1 + GATED) * N * K
        weight_ptrs = expert_weight + rows[None, :] * K + offsets_k[:, None]

        accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            # If BLOCK_K divides K, the mask is constant and the compiler removes it.
            mask_k = offsets_k < (K - start if K % BLOCK_K else BLOCK_K)
            x_tile = tl.load(x_ptrs + start, pair_mask[:, None] & mask_k[None, :], other=0.0)
            weight_tile = tl.load(weight_ptrs + start, mask_k[:, None], other=0.0)
            accumulator = tl.dot(x_tile, weight_tile, accumulator)

        if bias is not None:
            accumulator += tl.load(bias + expert * (1 + GATED) * N + rows)[None, :]
        if GATED:
            results = activate_interleaved(accumulator, ACTIVATION)
        else:
            results = accumulator * tl.load(routing_weights + pair_ids)[:, None]
        outputs = first_output + tl.arange(0, BLOCK_OUTPUTS)[None, :]
        tl.store(out + pair_ids.to(tl.int64)[:, None] * N + outputs, results, pair_mask[:, None] & (outputs < N))


@triton.jit
def _sum_choices(
    pair_outputs: tl.tensor,
    experts: tl.tensor,
    shared: tl.tensor | None,
    out: tl.tensor,
    counters: tl.tensor | None,
    COUNTERS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    await_inputs()
    if counters is not None and token + tl.program_id(1) == 0:
        for start in tl.static_range(0, COUNTERS, BLOCK):
            tl.store(counters + start + columns, 0, start + columns < COUNTERS)
    total = tl.zeros([BLOCK], tl.float32)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + columns, mask=mask, other=0.0)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        pair_ptrs = pair_outputs + pair * HIDDEN + columns
        has_expert = tl.load(experts + pair) >= 0
        total += tl.load(pair_ptrs, mask & has_expert, other=0.0)
    tl.store(out + token * HIDDEN + columns, total, mask=mask)


def _mix_one_token(x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
    """Runs two GEMV kernels. Each has many small programs, so that it uses the whole memory bandwidth."""
    top_k = routes.experts.shape[1]
    _, hidden, width = experts.down.shape
    intermediate = x.new_empty(top_k, width)
    out = torch.empty_like(x)
    _gate_up_gemv[(width, top_k)](
        x,
        experts.gate_up,
        experts.epilogue.gate_up_bias,
        routes.experts,
        intermediate,
        HIDDEN=hidden,
        WIDTH=width,
        ACTIVATION=experts.epilogue.activation,
        BLOCK_K=2048,
        num_warps=8,
        launch_pdl=overlaps(),
    )
    _down_gemv[(hidden,)](
        intermediate,
        experts.down,
        experts.epilogue.down_bias,
        routes.experts,
        routes.weights,
        shared,
        out,
        HIDDEN=hidden,
        WIDTH=width,
        TOP_K=top_k,
        BLOCK_CHOICES=triton.next_power_of_2(top_k),
        BLOCK_K=256,
        num_warps=8,
        launch_pdl=overlaps(),
    )
    return out


@triton.jit
def _gate_up_gemv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    experts: tl.tensor,
    intermediate: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes one activation of one chosen expert."""
    await_inputs_first()
    row = tl.program_id(0)
    choice = tl.program_id(1)
    expert = tl.load(experts + choice).to(tl.int64)
    gate_row = weight + (expert * 2 * WIDTH + row) * HIDDEN
    gate_sums = tl.zeros([BLOCK_K], tl.float32)
    up_sums = tl.zeros([BLOCK_K], tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        mask = (columns < HIDDEN) & (expert >= 0)
        x_tile = tl.load(x + columns, columns < HIDDEN, other=0.0).to(tl.float32)
        gate_sums += tl.load(gate_row + columns, mask=mask, other=0.0).to(tl.float32) * x_tile
        up_sums += tl.load(gate_row + WIDTH * HIDDEN + columns, mask=mask, other=0.0).to(tl.float32) * x_tile
    gate = tl.sum(gate_sums)
    up = tl.sum(up_sums)
    if bias is not None:
        gate += tl.load(bias + expert * 2 * WIDTH + row, expert >= 0, other=0.0)
        up += tl.load(bias + (expert * 2 + 1) * WIDTH + row, expert >= 0, other=0.0)
    tl.store(intermediate + choice * WIDTH + row, activate(gate, up, ACTIVATION))


@triton.jit
def _down_gemv(
    intermediate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    experts: tl.tensor,
    routing_weights: tl.tensor,
    shared: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program multiplies the same row of all the chosen experts, so it also computes their weighted sum.

    The routes are complete before this kernel starts, so it loads its weights while `_gate_up_gemv` is still running.
    """
    row = tl.program_id(0)
    choices = tl.arange(0, BLOCK_CHOICES)[:, None]
    offsets_k = tl.arange(0, BLOCK_K)[None, :]
    top_ids = tl.load(experts + choices, choices < TOP_K, other=-1, cache_modifier=".cg").to(tl.int64)
    weight_rows = top_ids * HIDDEN + row
    weight_tiles = ()
    for start in tl.static_range(0, WIDTH, BLOCK_K):
        mask = (top_ids >= 0) & (start + offsets_k < WIDTH)
        weight_tile = tl.load(weight + weight_rows * WIDTH + start + offsets_k, mask=mask, other=0.0)
        weight_tiles += (weight_tile,)  # type: ignore[assignment]
    await_inputs()

    top_weights = tl.load(routing_weights + choices, choices < TOP_K, other=0.0)
    accumulator = tl.zeros([BLOCK_CHOICES, BLOCK_K], tl.float32)
    for tile in tl.static_range(len(weight_tiles)):
        columns = tile * BLOCK_K + offsets_k
        x_tile = tl.load(intermediate + choices * WIDTH + columns, (top_ids >= 0) & (columns < WIDTH), other=0.0)
        accumulator += weight_tiles[tile].to(tl.float32) * x_tile.to(tl.float32)
    if bias is not None:
        accumulator += tl.where(offsets_k == 0, tl.load(bias + weight_rows, top_ids >= 0, other=0.0), 0.0)
    total = tl.sum(accumulator * top_weights)
    if shared is not None:
        total += tl.load(shared + row)
    tl.store(out + row, total)
