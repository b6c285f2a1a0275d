"""Files that live in memory and have no name, for a parent to share with its children."""

import ctypes
import os

_MFD_CLOEXEC = 1


def make_memfd(label: str) -> int:
    """Does what `os.memfd_create` does. A Python built against an old libc, such as conda's, lacks that function."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd
