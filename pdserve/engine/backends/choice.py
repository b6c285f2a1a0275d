"""Chooses a backend from what the machine has, without importing a tensor library."""

import ctypes
import importlib.metadata
import importlib.util

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings


def count_gpus() -> int:
    """Counts the NVIDIA GPUs that this process may use, with CUDA_VISIBLE_DEVICES taken into account."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def runs_on_nvidia(settings: EngineSettings) -> bool:
    backend = choose_backend(settings)
    if backend != "paddle":
        return backend == "cuda"
    return settings.device != "cpu" and any(importlib.metadata.distributions(name="paddlepaddle-gpu"))


def choose_backend(settings: EngineSettings) -> str:
    has_cuda_extra = all(importlib.util.find_spec(name) for name in ("torch", "flashinfer"))
    if settings.backend == "auto":
        wants_gpu = settings.device is None or settings.device.replace(",", "").isdigit()
        return "cuda" if wants_gpu and has_cuda_extra and count_gpus() else "paddle"
    if settings.backend == "cuda" and not count_gpus():
        raise UserError("the cuda backend needs an NVIDIA GPU and its driver, and none was found")
    if settings.backend == "cuda" and not has_cuda_extra:
        raise UserError("the cuda backend needs FlashInfer and PyTorch: install pdserve with its `cuda` extra")
    return settings.backend
