"""How products are cut into programs. `benchmarks.tilings` times these against others.

They were chosen on an H100, with the Qwen3-8B and 30B-A3B shapes.
"""

import math
from dataclasses import dataclass

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.quantized.packed import Form, Packed

_MOST_CHUNKS = 12  # in a thread's registers


@dataclass(frozen=True, slots=True)
class VectorTiling:
    rows: int
    warps: int


@dataclass(frozen=True, slots=True)
class Tiling:
    tokens: int
    rows: int
    step: int  # columns
    warps: int
    stages: int  # A GPU with too little shared memory takes fewer.
    fill: int = 0  # The columns are cut into parts, up to so many programs for each processor.


# By the most tokens, or the most pairs that an expert gets on average. Each has a tiling for weights that are decoded,
# for rounded inputs, and for those with a scale for each group, whose sums take twice the registers.
_LINEAR = {
    16: (Tiling(16, 64, 256, 4, 4, 2), Tiling(16, 64, 256, 4, 4, 2), Tiling(16, 64, 128, 4, 5, 4)),
    64: (Tiling(64, 64, 128, 4, 3, 3), Tiling(64, 64, 256, 4, 6, 1), Tiling(64, 64, 128, 4, 4, 2)),
    128: (Tiling(128, 64, 128, 4, 3, 2), Tiling(128, 64, 256, 4, 4, 1), Tiling(64, 64, 128, 4, 4, 2)),
    math.inf: (Tiling(128, 64, 128, 4, 3, 2), Tiling(128, 128, 128, 8, 3), Tiling(64, 128, 128, 4, 3, 2)),
}
_EXPERTS = {
    12: (Tiling(16, 128, 256, 4, 3), Tiling(16, 128, 256, 4, 3), Tiling(16, 64, 128, 4, 5)),
    64: (Tiling(64, 128, 128, 8, 3), Tiling(64, 128, 128, 4, 4), Tiling(64, 128, 128, 4, 3)),
    math.inf: (Tiling(128, 128, 64, 8, 4), Tiling(128, 128, 128, 8, 3), Tiling(64, 128, 128, 4, 3)),
}
EXPERT_LOADS = tuple(_EXPERTS)


def for_vector(form: Form) -> VectorTiling:
    """Each thread takes a chunk of every row in a pass. More rows share the work of preparing the input."""
    chunks = form.words // 4
    warps = 1 if chunks <= 96 else 4 if chunks <= 384 else 8 if chunks <= 1536 else 16
    passes = ceil_div(chunks, 32 * warps)
    return VectorTiling(next((rows for rows in (8, 4) if rows * passes <= _MOST_CHUNKS), 2), warps)


def for_product(matrix: Packed, load: float, *, experts: bool = False) -> Tiling:
    table = _EXPERTS if experts else _LINEAR
    decoded, rounded, grouped = next(tilings for most, tilings in table.items() if load <= most)
    return decoded if not matrix.activations else rounded if matrix.form.groups == 1 else grouped
