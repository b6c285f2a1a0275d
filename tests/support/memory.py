"""Measures a process's memory in a way that shows a leak."""

from pathlib import Path


def own_memory_mb(pid):
    """What no file backs. The resident size also counts libraries' pages, whose eviction would hide any growth."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(fields.get(name, "0").split()[0]) for name in ("RssAnon", "RssShmem", "VmSwap")) * 1024 / 1e6
