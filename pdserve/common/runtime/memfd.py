"""Files that live in memory and have no name, for a parent to share with its children."""

import ctypes
import os

_MFD_CLOEXEC = 1


def make_memfd(label: str) -> int:
    """`os.memfd_create`, which a Python built against an old libc lacks, as conda's does."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd
