"""The memory and the cores that this process may use, within its container's limits."""

import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_memory_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    if limit := _cgroup_numbers("memory.max"):
        # `memory.current` would count the page cache too, which gives way when memory is needed.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit[0] - int(used["anon"]) - int(used["shmem"]))
    return available


def count_cores() -> int:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, quota[0] // quota[1])
    return max(1, cores)


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or "max"
        return []
