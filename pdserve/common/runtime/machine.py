"""The memory and the cores that this process may use, within its container's limits."""

import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_memory_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    if numbers := _cgroup_numbers("memory.max"):
        (limit_bytes,) = numbers
        # `memory.current` would count the page cache too, which gives way when memory is needed.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit_bytes - int(used["anon"]) - int(used["shmem"]))
    return available


def count_cores() -> int:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    if numbers := _cgroup_numbers("cpu.max"):
        quota_us, period_us = numbers
        cores = min(cores, quota_us // period_us)
    return max(1, cores)


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # There is no cgroup, or its limit is "max".
        return []
