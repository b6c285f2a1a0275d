"""Chooses a backend from what the machine has, without importing a tensor library."""

import ctypes
import importlib.metadata
import importlib.util

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings

CUDA_HEAD_DIMS = (64, 128, 256)


def count_gpus() -> int:
    """The NVIDIA GPUs that this process may use, CUDA_VISIBLE_DEVICES considered."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def runs_on_nvidia(settings: EngineSettings) -> bool:
    if (backend := choose_backend(settings)) != "paddle":
        return backend == "cuda"
    return settings.device != "cpu" and any(importlib.metadata.distributions(name="paddlepaddle-gpu"))


def choose_backend(settings: EngineSettings) -> str:
    has_extra = all(importlib.util.find_spec(name) for name in ("torch", "flashinfer"))
    if settings.backend == "auto":
        wants_gpu = settings.device is None or settings.device.replace(",", "").isdigit()
        return "cuda" if wants_gpu and has_extra and count_gpus() else "paddle"
    if settings.backend == "cuda" and not count_gpus():
        raise UserError("the cuda backend needs an NVIDIA GPU and its driver, and none was found")
    if settings.backend == "cuda" and not has_extra:
        raise UserError("the cuda backend needs FlashInfer and PyTorch: install pdserve with its `cuda` extra")
    return settings.backend


def check_cuda_settings(settings: EngineSettings, head_dim: int) -> None:
    """Refuses what the cuda backend would, without importing it."""
    if settings.dtype == "float32":
        raise UserError("the cuda backend runs --dtype bfloat16 or float16, not float32")
    if head_dim not in CUDA_HEAD_DIMS:
        raise UserError(f"the cuda backend takes a head_dim among {CUDA_HEAD_DIMS}, and this model's is {head_dim}")


def check_paddle_settings(settings: EngineSettings, *, on_cpu: bool) -> None:
    if on_cpu and settings.dtype not in ("auto", "float32"):
        raise UserError(f"--dtype {settings.dtype} is not supported on a CPU, where Paddle computes in float32 only")
    if settings.fp8_kv and not on_cpu:
        raise UserError("--kv-cache-dtype fp8 needs --backend cuda, or --device cpu on the paddle backend")
