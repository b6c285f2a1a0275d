"""Launches a matrix product with as many pipeline stages as the GPU's shared memory holds.

The tilings were tuned on an H100, which has more than twice the shared memory of an L40S or an RTX card. What a kernel
needs cannot be worked out from its tiles, because the compiler adds buffers that depend on the GPU and on the types.
So the compiler is asked. Stages only fetch ahead: with fewer of them, a kernel computes the same result.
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
    grid: tuple[int, ...],
    *arguments: Any,
    stages: int,
    limit_bytes: int | None,
    stages_keyword: str = "num_stages",
    **options: Any,
) -> None:
    """Calls `kernel[grid](*arguments, **options)`, and gives it the stages that fit as `stages_keyword`."""

    def bytes_needed(count: int) -> int:
        compiled = kernel.warmup(*arguments, grid=grid, **options, **{stages_keyword: count})
        return int(compiled.metadata.shared)

    if limit_bytes is not None:
        key = (kernel, stages, limit_bytes, _specialization(kernel, arguments), *options.items())
        if key not in _fitted_stages:
            _fitted_stages[key] = fit_stages(stages, limit_bytes, bytes_needed)
        stages = _fitted_stages[key]
    kernel[grid](*arguments, **options, **{stages_keyword: stages})


def _specialization(kernel: Any, arguments: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """What the compiler knows of the arguments: the values of constants, and the types of the others."""
    return tuple(
        argument if parameter.is_constexpr else getattr(argument, "dtype", type(argument))
        for parameter, argument in zip(kernel.params, arguments, strict=False)
    )
