"""The experts' products. A grid depends only on the number of tokens, so the host never learns the routes."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.kernels import shared_memory_bytes
from pdserve.engine.backends.cuda.overlap import await_inputs, overlaps
from pdserve.engine.backends.cuda.pipelining import launch_pipelined
from pdserve.engine.backends.cuda.routing import Routes
from pdserve.engine.models.decoder import Tensor


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Tensor  # [expert, gate|up * width, hidden]
    down: Tensor  # [expert, hidden, width]


@dataclass(frozen=True, slots=True)
class Tiling:
    pairs: int
    outputs: int  # with those of gate and up counted apart
    inputs: int
    warps: int
    stages: int


# By the most pairs that an expert gets on average. Measured on an H100, with Qwen3-30B-A3B's and ERNIE-21B's shapes.
_TILINGS = {12: Tiling(16, 64, 256, 4, 3), 64: Tiling(64, 128, 64, 4, 4), math.inf: Tiling(128, 256, 64, 8, 4)}


def make_experts(gates: list[Tensor], ups: list[Tensor], downs: list[Tensor]) -> Experts:
    gate_up = torch.cat([half for halves in zip(gates, ups, strict=True) for half in halves])
    experts = Experts(gate_up.unflatten(0, (len(gates), -1)), torch.stack(downs))
    # No warm-up step is sure to meet every tiling, so each is compiled here, on a token that takes no expert.
    for tiling in _TILINGS.values():
        _products(gate_up[:1], idle_routes(gate_up, len(gates)), experts, tiling)
    return experts


def idle_routes(like: Tensor, count: int) -> Routes:
    counts = like.new_zeros(count, dtype=torch.int32)
    return Routes(counts[:1, None], like.new_zeros(1, 1, dtype=torch.float32), counts, counts[:, None])


def mix(x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
    if routes.counts is None:
        return _mix_one(x, routes, experts, shared)
    tiling = next(tiling for most, tiling in _TILINGS.items() if routes.experts.numel() <= most * len(experts.down))
    return sum_choices(_products(x, routes, experts, tiling), routes, shared)


def sum_choices(products: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
    """[pair, hidden] -> [token, hidden]"""
    (tokens, top_k) = routes.experts.shape
    hidden = products.shape[1]
    block = 512
    out = products.new_empty(tokens, hidden)
    _sum_choices[(tokens, ceil_div(hidden, block))](
        products, routes.experts, shared, out, hidden, top_k, block, num_warps=2
    )
    return out


def _products(x: Tensor, routes: Routes, experts: Experts, tiling: Tiling) -> Tensor:
    """-> [pair, hidden], weighted. The row of a pair without an expert is not written."""
    inner = _grouped(x, experts.gate_up, routes, tiling, gated=True)
    return _grouped(inner, experts.down, routes, tiling, gated=False)


def _grouped(x: Tensor, matrices: Tensor, routes: Routes, tiling: Tiling, *, gated: bool) -> Tensor:
    (tokens, top_k) = routes.experts.shape
    (count, rows, inputs) = matrices.shape
    out = x.new_empty(tokens * top_k, rows // (1 + gated))
    launch_pipelined(
        _grouped_product,
        (most_tiles(routes, count, tiling.pairs) * triton.cdiv(rows, tiling.outputs),),
        x,
        matrices,
        out,
        routes.counts,
        routes.pairs,
        routes.weights,
        tokens,
        top_k,
        count,
        out.shape[1],
        inputs,
        gated,
        triton.next_power_of_2(count),
        tiling.pairs,
        tiling.outputs,
        tiling.inputs,
        stages=tiling.stages,
        limit_bytes=shared_memory_bytes(x.device),
        num_warps=tiling.warps,
    )
    return out


def most_tiles(routes: Routes, count: int, size: int) -> int:
    """How many tiles of `size` pairs the `count` experts can need."""
    tokens = len(routes.experts)
    pairs = int(routes.experts.numel())
    return min(pairs // size + count, count * ceil_div(tokens, size), pairs)


@triton.jit
def find_expert(
    counts: tl.tensor, tile: int, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """-> the tile's expert (past the last tile, EXPERTS or more), each expert's tiles, and which come before it"""
    everyone = tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(counts + everyone, everyone < EXPERTS, 0), PAIRS)
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), tiles, before


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _grouped_product(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    tokens: int,
    top_k: int,
    EXPERTS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GATED: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes PAIRS of one expert's pairs through ROWS of its matrix. Those past the last tile end at once.

    If GATED, `x` has a row for each token and the result is silu(gate) * up. If not, it has one for each pair and the
    result is weighted.
    """
    COLUMNS: tl.constexpr = ROWS // (1 + GATED)
    tile = tl.program_id(0) // tl.cdiv(OUT, COLUMNS)
    first_column = tl.program_id(0) % tl.cdiv(OUT, COLUMNS) * COLUMNS
    expert, tiles, before = find_expert(counts, tile, EXPERTS, EXPERT_BLOCK, PAIRS)
    if expert < EXPERTS:
        places = (tile - tl.sum(tl.where(before, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
        listed = places < tl.load(counts + expert)
        pair = tl.load(pairs + expert * tokens + places, listed, 0).to(tl.int64)
        steps = tl.arange(0, STEP)
        rows = tl.arange(0, ROWS)
        # Rows of gate and up alternate, so that one product gives both and each meets its partner in one thread.
        rows = (first_column + rows // 2) % OUT + rows % 2 * OUT if GATED else (first_column + rows) % OUT
        left = x + (pair // top_k if GATED else pair)[:, None] * IN + steps[None, :]
        right = matrices + expert.to(tl.int64) * (1 + GATED) * OUT * IN + rows[None, :] * IN + steps[:, None]
        total = tl.zeros([PAIRS, ROWS], tl.float32)
        for start in range(0, IN, STEP):
            inside = steps < (IN - start if IN % STEP else STEP)
            some = tl.load(left + start, listed[:, None] & inside[None, :], 0.0)
            total = tl.dot(some, tl.load(right + start, inside[:, None], 0.0), total)
        if GATED:
            gate, up = tl.split(tl.reshape(total, [PAIRS, COLUMNS, 2]))
            result = gate * tl.sigmoid(gate) * up
        else:
            result = total * tl.load(weights + pair)[:, None]
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        tl.store(out + pair[:, None] * OUT + columns, result, listed[:, None] & (columns < OUT))


@triton.jit
def _sum_choices(
    products: tl.tensor,
    experts: tl.tensor,
    shared: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    total = tl.zeros([BLOCK], tl.float32)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + columns, inside, 0.0)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        total += tl.load(products + pair * HIDDEN + columns, inside & (tl.load(experts + pair) >= 0), 0.0)
    tl.store(out + token * HIDDEN + columns, total, inside)


def _mix_one(x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
    """A single token takes matrix-vector products, in two kernels of many small programs that keep the memory busy."""
    top_k = routes.experts.shape[1]
    (_, hidden, width) = experts.down.shape
    inner = x.new_empty(top_k, width)
    out = torch.empty_like(x)
    _gate_up_vector[(width, top_k)](
        x, experts.gate_up, routes.experts, inner, hidden, width, 2048, num_warps=8, launch_pdl=overlaps()
    )
    sizes = (hidden, width, top_k, triton.next_power_of_2(top_k), 256)
    _down_vector[(hidden,)](
        inner, experts.down, routes.experts, routes.weights, shared, out, *sizes, num_warps=8, launch_pdl=overlaps()
    )
    return out


@triton.jit
def _gate_up_vector(
    x: tl.tensor,
    matrices: tl.tensor,
    experts: tl.tensor,
    inner: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0)
    choice = tl.program_id(1)
    expert = tl.load(experts + choice).to(tl.int64)
    gate_row = matrices + (expert * 2 * WIDTH + row) * HIDDEN
    gates = tl.zeros([BLOCK], tl.float32)
    ups = tl.zeros([BLOCK], tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = (columns < HIDDEN) & (expert >= 0)
        vector = tl.load(x + columns, columns < HIDDEN, 0.0).to(tl.float32)
        gates += tl.load(gate_row + columns, inside, 0.0).to(tl.float32) * vector
        ups += tl.load(gate_row + WIDTH * HIDDEN + columns, inside, 0.0).to(tl.float32) * vector
    gate = tl.sum(gates)
    tl.store(inner + choice * WIDTH + row, gate * tl.sigmoid(gate) * tl.sum(ups))


@triton.jit
def _down_vector(
    inner: tl.tensor,
    matrices: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one row of all the chosen experts, so it also makes their sum."""
    await_inputs()
    row = tl.program_id(0)
    choices = tl.arange(0, CHOICE_BLOCK)[:, None]
    expert = tl.load(experts + choices, choices < TOP_K, -1).to(tl.int64)
    weight = tl.load(weights + choices, choices < TOP_K, 0.0)
    totals = tl.zeros([CHOICE_BLOCK, BLOCK], tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        inside = (expert >= 0) & (columns < WIDTH)
        tile = tl.load(matrices + (expert * HIDDEN + row) * WIDTH + columns, inside, 0.0).to(tl.float32)
        totals += tile * tl.load(inner + choices * WIDTH + columns, inside, 0.0).to(tl.float32)
    total = tl.sum(totals * weight)
    if shared is not None:
        total += tl.load(shared + row)
    tl.store(out + row, total)
