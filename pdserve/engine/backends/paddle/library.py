"""Imports Paddle, after the set-up that has to come first, and works around its faults."""

import ctypes
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pdserve.common.errors import UserError
from pdserve.common.runtime.gc import importing
from pdserve.common.runtime.machine import count_cores
from pdserve.engine.backends.paddle.deferred import deferring

__all__ = ["from_host", "paddle", "use_cores"]

# These are options of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# Paddle imports these to download files and to compile extensions, and we do neither.
_UNUSED_MODULES = ("httpx", "paddle.utils.cpp_extension", "paddle.utils.cpp_extension.extension_utils")

_cpu_info = Path("/proc/cpuinfo").read_text()
if "AuthenticAMD" in _cpu_info and " avx2" in _cpu_info:
    # Without this, Paddle's MKL takes a path that is 2.5 times slower on AMD's CPUs.
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
# Idle workers spin for 200 ms by default, on cores that the router and other nodes need.
os.environ.setdefault("KMP_BLOCKTIME", "1")
os.environ.setdefault("GLOG_minloglevel", "2")

# Paddle takes each CPU result from malloc. If big ones go back to the kernel, every use pays for page faults.
_libc = ctypes.CDLL(None)
_libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
_libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
_libc.mallopt(_M_ARENA_MAX, 1)

_threads_wanted = os.environ.pop("OMP_NUM_THREADS", "")  # Paddle prints a warning about any value but 1.
# Pausing the garbage collector and deferring the unused modules save a quarter of a small model's start-up time.
with importing(), deferring(*_UNUSED_MODULES):
    try:
        import paddle
    except ImportError as error:
        raise UserError(f"the paddle backend needs PaddlePaddle 3.3: {error}") from error
if _threads_wanted:
    os.environ["OMP_NUM_THREADS"] = _threads_wanted


def from_host(values: ArrayLike, dtype: DTypeLike | None = None) -> Any:
    """Copies values to the device. Steps use this because Paddle 3.3's `to_tensor` and `from_dlpack` leak memory.

    They lose 100 bytes a call.
    """
    array = np.asarray(values, dtype)
    tensor = paddle.empty(array.shape, array.dtype)
    tensor.set_value(array)
    return tensor


def use_cores(num_processes: int) -> None:
    """Gives the calling thread's matrix multiplications one process's share of the cores, or OMP_NUM_THREADS."""
    threads = int(_threads_wanted) if _threads_wanted.isdigit() else max(1, count_cores() // num_processes)
    paddle.base.core.set_num_threads(threads)
