"""Imports Paddle, after the set-up that has to come first."""

import ctypes
import os
import warnings
from pathlib import Path

import psutil

from pdcluster.errors import UserError

__all__ = ["available_memory_bytes", "paddle", "use_cores"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_CGROUP = Path("/sys/fs/cgroup")

_cpu = Path("/proc/cpuinfo").read_text()
if "AuthenticAMD" in _cpu and " avx2" in _cpu:
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")  # Paddle's MKL takes a path 2.5 times slower on AMD otherwise.
# Idle workers spin for 200 ms by default, on cores that the router and other nodes need.
os.environ.setdefault("KMP_BLOCKTIME", "1")
os.environ.setdefault("GLOG_minloglevel", "2")

# Paddle takes each CPU result from malloc. If big ones go back to the kernel, every use pays for page faults.
for _option, _value in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 512 << 20), (_M_ARENA_MAX, 1)):
    ctypes.CDLL(None).mallopt(_option, _value)

_threads_wanted = os.environ.pop("OMP_NUM_THREADS", "")  # Paddle prints a warning about any value but 1.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message="No ccache found")
    try:
        import paddle
    except ImportError as error:
        raise UserError(f"the paddle backend needs PaddlePaddle 3.3: {error}") from error


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or "max"
        return []


def available_memory_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    if limit := _cgroup_numbers("memory.max"):
        # `memory.current` would count the page cache too, which gives way when memory is needed.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit[0] - int(used["anon"]) - int(used["shmem"]))
    return available


def use_cores(nodes: int) -> None:
    """Gives the calling thread's matrix products this node's share of the cores, or OMP_NUM_THREADS."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, quota[0] // quota[1])
    paddle.base.core.set_num_threads(int(_threads_wanted) if _threads_wanted.isdigit() else max(1, cores // nodes))
