"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the one before it is finishing.

A kernel that is launched with `launch_pdl=overlaps()` must call `await_inputs` in every program. Before that call it
must write nothing, and read only what no kernel writes: the weights and the step's staged inputs.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def overlaps() -> bool:
    """Whether this GPU supports PDL."""
    return bool(tl.target_info.cuda_capability_geq(9))


@triton.jit
def await_inputs() -> None:
    """Lets the next kernel start, and waits until all earlier kernels have finished."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_inputs_first() -> None:
    """Like `await_inputs`, but the next kernel starts only after the wait.

    That kernel may therefore read this one's inputs before its own wait. It must read them past the L1 cache.
    """
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
