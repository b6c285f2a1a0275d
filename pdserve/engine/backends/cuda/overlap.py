"""Lets a kernel start while the one before it ends: programmatic dependent launch, on Hopper and later.

A kernel that is launched with `launch_pdl=overlaps()` calls `await_inputs` in every program. Before that it writes
nothing, and reads only what no kernel writes: weights, and the step's staged inputs.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def overlaps() -> bool:
    return bool(tl.target_info.cuda_capability_geq(9))


@triton.jit
def await_inputs() -> None:
    """Lets the next kernel start, and waits for all that came before."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()
