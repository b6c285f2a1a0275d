"""The tile sizes of the quantized kernels. `benchmarks.tilings` times them against other choices.

They were chosen on an H100, with the shapes of Qwen3-8B and Qwen3-30B-A3B.
"""

import math
from dataclasses import dataclass

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.quantized.packed import CHUNK_WORDS, Layout, PackedMatrix

WARP_SIZE = 32
# A GEMV keeps its weights in registers, and a thread has room for this many chunks.
_MAX_CHUNKS_PER_THREAD = 12


@dataclass(frozen=True, slots=True)
class GemvTiling:
    """The tiling of a GEMV."""

    rows: int
    warps: int


@dataclass(frozen=True, slots=True)
class Tiling:
    """The tiling of a GEMM. `tokens`, `rows` and `columns` are its BLOCK_M, BLOCK_N and BLOCK_K."""

    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int  # A GPU with too little shared memory uses fewer.
    fill: int = 0  # Split-K adds programs until there are up to this many for each SM.


@dataclass(frozen=True, slots=True)
class _TilingsByScheme:
    weight_only: Tiling
    w8a8: Tiling
    grouped_w8a8: Tiling  # With a scale for each group, the accumulators take twice the registers.


# Each entry serves steps of at most so many tokens.
_LINEAR = {
    16: _TilingsByScheme(
        weight_only=Tiling(tokens=16, rows=64, columns=256, warps=4, stages=4, fill=2),
        w8a8=Tiling(tokens=16, rows=64, columns=256, warps=4, stages=4, fill=2),
        grouped_w8a8=Tiling(tokens=16, rows=64, columns=128, warps=4, stages=5, fill=4),
    ),
    64: _TilingsByScheme(
        weight_only=Tiling(tokens=64, rows=64, columns=128, warps=4, stages=3, fill=3),
        w8a8=Tiling(tokens=64, rows=64, columns=256, warps=4, stages=6, fill=1),
        grouped_w8a8=Tiling(tokens=64, rows=64, columns=128, warps=4, stages=4, fill=2),
    ),
    128: _TilingsByScheme(
        weight_only=Tiling(tokens=128, rows=64, columns=128, warps=4, stages=3, fill=2),
        w8a8=Tiling(tokens=128, rows=64, columns=256, warps=4, stages=4, fill=1),
        grouped_w8a8=Tiling(tokens=64, rows=64, columns=128, warps=4, stages=4, fill=2),
    ),
    math.inf: _TilingsByScheme(
        weight_only=Tiling(tokens=128, rows=64, columns=128, warps=4, stages=3, fill=2),
        w8a8=Tiling(tokens=128, rows=128, columns=128, warps=8, stages=3),
        grouped_w8a8=Tiling(tokens=64, rows=128, columns=128, warps=4, stages=3, fill=2),
    ),
}
# Each entry serves steps in which an expert has at most so many tokens on average.
_EXPERTS = {
    12: _TilingsByScheme(
        weight_only=Tiling(tokens=16, rows=128, columns=256, warps=4, stages=3),
        w8a8=Tiling(tokens=16, rows=128, columns=256, warps=4, stages=3),
        grouped_w8a8=Tiling(tokens=16, rows=64, columns=128, warps=4, stages=5),
    ),
    64: _TilingsByScheme(
        weight_only=Tiling(tokens=64, rows=128, columns=128, warps=8, stages=3),
        w8a8=Tiling(tokens=64, rows=128, columns=128, warps=4, stages=4),
        grouped_w8a8=Tiling(tokens=64, rows=128, columns=128, warps=4, stages=3),
    ),
    math.inf: _TilingsByScheme(
        weight_only=Tiling(tokens=128, rows=128, columns=64, warps=8, stages=4),
        w8a8=Tiling(tokens=128, rows=128, columns=128, warps=8, stages=3),
        grouped_w8a8=Tiling(tokens=64, rows=128, columns=128, warps=4, stages=3),
    ),
}
EXPERT_TOKEN_LIMITS = tuple(_EXPERTS)


def for_gemv(layout: Layout) -> GemvTiling:
    """Chooses a GEMV's tiling. In each iteration over K, every thread loads one chunk of each of the program's rows."""
    row_chunks = layout.row_words // CHUNK_WORDS
    if row_chunks <= 96:
        warps = 1
    elif row_chunks <= 384:
        warps = 4
    elif row_chunks <= 1536:
        warps = 8
    else:
        warps = 16
    iterations = ceil_div(row_chunks, WARP_SIZE * warps)
    # A program takes as many rows as fit, because its rows share the work of preparing the input.
    for rows in (8, 4):
        if rows * iterations <= _MAX_CHUNKS_PER_THREAD:
            return GemvTiling(rows=rows, warps=warps)
    return GemvTiling(rows=2, warps=warps)


def for_gemm(matrix: PackedMatrix, num_tokens: float, *, experts: bool = False) -> Tiling:
    """Chooses a GEMM's tiling. For experts, `num_tokens` is the average that one expert has."""
    table = _EXPERTS if experts else _LINEAR
    tilings = next(tilings for max_tokens, tilings in table.items() if num_tokens <= max_tokens)
    if not matrix.activations:
        return tilings.weight_only
    return tilings.w8a8 if matrix.layout.num_groups == 1 else tilings.grouped_w8a8
