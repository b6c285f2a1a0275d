"""Checks that the NVIDIA driver can run the installed PyTorch, without importing PyTorch."""

import ctypes
import importlib.util
import runpy
from pathlib import Path

from pdserve.common.errors import UserError

# The first driver for each major version of CUDA. It also runs programs that were built for later minor versions.
FIRST_DRIVERS = {12: 525, 13: 580}


def check_driver() -> None:
    """Call this only where PyTorch is installed and a GPU was found."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if build["cuda"] is None:
        raise UserError(f"the cuda backend needs a CUDA build of PyTorch, and {build['__version__']} is not one")
    needed_major = int(build["cuda"].split(".")[0])
    major, minor = driver_cuda_version()
    if major < needed_major:
        driver = f"driver {FIRST_DRIVERS[needed_major]} or later" if needed_major in FIRST_DRIVERS else "a newer driver"
        raise UserError(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and PyTorch {build['__version__']} is "
            f"built for CUDA {build['cuda']}. Install {driver}, or use --backend paddle"
        )


def driver_cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports. Unlike the driver's version, this reflects a compatibility package."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10
