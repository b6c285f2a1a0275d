"""Pools on NVIDIA GPUs. Importing this needs PyTorch, Triton and cuda-bindings."""

from kvtransfer.cuda.pool import CudaPool

__all__ = ["CudaPool"]
