"""Launches a GEMM with as many pipeline stages as fit in the GPU's shared memory.

The tilings were tuned on an H100, which has more than twice the shared memory of an L40S or an RTX card. A kernel's
need cannot be worked out from its tile sizes, because the compiler adds buffers that depend on the GPU and on the
types. So we ask the compiler. Stages only prefetch, so a kernel with fewer of them computes the same result.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

from pdserve.common.errors import UserError

_fitted_stages: dict[Hashable, int] = {}


def fit_stages(wanted: int, limit_bytes: int, bytes_needed: Callable[[int], int]) -> int:
    """Returns the most stages, up to `wanted`, that fit. Each call of `bytes_needed` costs a compilation."""
    stages = wanted
    while (needed := bytes_needed(stages)) > limit_bytes:
        if stages == 1:
            raise UserError(
                f"a kernel of the cuda backend needs {needed:,} bytes of shared memory, "
                f"and this GPU has {limit_bytes:,}"
            )
        # A kernel has a buffer for each stage, or for all but one. Rounding up skips no count that fits in either case.
        stages = min(stages - 1, math.ceil(stages * limit_bytes / needed))
    return stages


def launch_pipelined(
    kernel: Any,
    *,
    grid: tuple[int, ...],
    stages: int,
    limit_bytes: int | None,
    stages_keyword: str = "num_stages",
    **arguments: Any,
) -> None:
    """Calls `kernel[grid](**arguments)`, and passes the number of stages that fit as `stages_keyword`."""

    def bytes_needed(num_stages: int) -> int:
        compiled = kernel.warmup(grid=grid, **arguments, **{stages_keyword: num_stages})
        return int(compiled.metadata.shared)

    if limit_bytes is not None:
        key = (kernel, stages, limit_bytes, _specialization(kernel, arguments))
        if key not in _fitted_stages:
            _fitted_stages[key] = fit_stages(stages, limit_bytes, bytes_needed)
        stages = _fitted_stages[key]
    kernel[grid](**arguments, **{stages_keyword: stages})


def _specialization(kernel: Any, arguments: dict[str, Any]) -> tuple[Hashable, ...]:
    """What the compiler knows of a launch: the types of run-time arguments, and the values of all the others."""
    known = dict(arguments)
    for parameter in kernel.params:
        if not parameter.is_constexpr:
            value = arguments[parameter.name]
            known[parameter.name] = getattr(value, "dtype", type(value))
    return tuple(known.items())
