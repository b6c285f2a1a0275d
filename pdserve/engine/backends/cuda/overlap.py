"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the one before it is finishing.

A kernel that is launched with `launch_pdl=overlaps()` must call `await_inputs` in every program. Before that call it
must write nothing, and read only what no kernel writes: the weights and the step's staged inputs. The other
functions here let two particular kernels overlap further.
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


@triton.jit
def let_next_kernel_start() -> None:
    """For a program that waits with `await_count` instead of `await_inputs`."""
    if tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def count_program(counter: tl.tensor) -> None:
    """Adds one to the counter, once all that this program has stored is visible to whoever reads the counter."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def await_count(counter: tl.tensor, count: tl.tensor) -> None:
    """Waits until so many programs of the previous kernel have called `count_program`.

    This cannot deadlock, because a kernel starts only when all programs of the previous one have started.
    """
    seen = tl.atomic_add(counter, 0, sem="acquire")
    while seen < count:
        seen = tl.atomic_add(counter, 0, sem="acquire")
