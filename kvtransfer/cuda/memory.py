"""GPU memory that other processes can map, and pinned host memory.

The driver counts references to such GPU memory, so a mapping outlives the process that made the allocation.
"""

import ctypes
import os
import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import NDArray

from kvtransfer.cuda.gpu import Gpu, call
from kvtransfer.errors import TransferError

_AS_FD = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_READ = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
_READ_WRITE = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_CACHED_PINNED_BYTES = 64 << 20


class Mapping:
    """A reference to an allocation, mapped for one GPU."""

    def __init__(self, gpu: Gpu, handle: Any, size_bytes: int, *, writable: bool) -> None:
        self.size_bytes = size_bytes
        self._gpu = gpu
        self._handle = handle
        with ExitStack() as undo:
            undo.callback(call, driver.cuMemRelease, handle)
            self.address = int(call(driver.cuMemAddressReserve, size_bytes, 0, 0, 0))
            undo.callback(call, driver.cuMemAddressFree, self.address, size_bytes)
            call(driver.cuMemMap, self.address, size_bytes, 0, handle, 0)
            undo.callback(call, driver.cuMemUnmap, self.address, size_bytes)
            try:
                self._set_access(_READ_WRITE if writable else _READ)
            except TransferError:  # Not every driver and interconnect can map memory read-only.
                self._set_access(_READ_WRITE)
            self._undo = undo.pop_all()

    @classmethod
    def allocate(cls, gpu: Gpu, size_bytes: int) -> "Mapping":
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = _ON_DEVICE
        properties.location.id = gpu.index
        if gpu.supports("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"):
            properties.requestedHandleTypes = _AS_FD
        properties.allocFlags.gpuDirectRDMACapable = int(gpu.supports("GPU_DIRECT_RDMA_WITH_CUDA_VMM"))
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        with gpu.current():
            granularity = call(driver.cuMemGetAllocationGranularity, properties, recommended)
            size_bytes += -size_bytes % granularity
            try:
                handle = call(driver.cuMemCreate, size_bytes, properties, 0)
                return cls(gpu, handle, size_bytes, writable=True)
            except MemoryError:
                free_bytes = call(driver.cuMemGetInfo)
                raise MemoryError(
                    f"GPU {gpu.index} has {free_bytes / 1e9:.2f} GB free, and the pool needs {size_bytes / 1e9:.2f} GB"
                ) from None

    @classmethod
    def from_fd(cls, gpu: Gpu, fd: int, size_bytes: int) -> "Mapping":
        with gpu.current():
            handle = call(driver.cuMemImportFromShareableHandle, fd, _AS_FD)
            return cls(gpu, handle, size_bytes, writable=False)

    def export(self) -> int:
        """Returns a descriptor for `from_fd`. The descriptor also keeps the memory alive until it is closed."""
        with self._gpu.current():
            fd = int(call(driver.cuMemExportToShareableHandle, self._handle, _AS_FD, 0))
        os.set_inheritable(fd, False)
        return fd

    def close(self) -> None:
        """No kernel or copy may still be using the memory."""
        with self._gpu.current():
            self._undo.close()

    def _set_access(self, flags: Any) -> None:
        access = driver.CUmemAccessDesc()
        access.location.type = _ON_DEVICE
        access.location.id = self._gpu.index
        access.flags = flags
        call(driver.cuMemSetAccess, self.address, self.size_bytes, [access], 1)


def pinned_bytes(gpu: Gpu, size_bytes: int) -> NDArray[np.uint8]:
    """Allocates page-locked host memory, which lasts as long as any view of it."""
    with gpu.current():
        if size_bytes <= _CACHED_PINNED_BYTES:
            # Freeing pinned memory waits for the whole GPU, so staging buffers come from PyTorch, which caches them.
            tensor = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            cached: NDArray[np.uint8] = tensor.numpy()
            return cached
        # Larger buffers come from the driver, because PyTorch would round their size up to a power of two.
        address = int(call(driver.cuMemHostAlloc, size_bytes, 0))
    buffer = (ctypes.c_uint8 * size_bytes).from_address(address)
    weakref.finalize(buffer, _free_pinned, gpu, address).atexit = False
    return np.frombuffer(memoryview(buffer), np.uint8)


def _free_pinned(gpu: Gpu, address: int) -> None:
    with gpu.current():
        call(driver.cuMemFreeHost, address)
