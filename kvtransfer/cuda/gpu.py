"""One GPU through the driver API: its context, and side streams that do not wait for the application's kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from kvtransfer.errors import TransferError

# cuMemcpyBatchAsync came with the driver for CUDA 12.8.
_BATCH_COPY_VERSION = 12080

# A copy is its target address, its source address and its size in bytes.
Copy = tuple[int, int, int]


def call(function: Any, *arguments: Any) -> Any:
    """Calls a function of the driver, raises if it fails, and returns its first result, if it has any."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{function.__name__} ran out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TransferError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def visible_gpus() -> dict[str, int]:
    """Maps each GPU's UUID, which is the same in every process, to its index in this process."""
    call(driver.cuInit, 0)
    devices = [call(driver.cuDeviceGet, index) for index in range(call(driver.cuDeviceGetCount))]
    return {bytes(call(driver.cuDeviceGetUuid, device).bytes).hex(): index for index, device in enumerate(devices)}


class Gpu:
    def __init__(self, index: int) -> None:
        uuids = {index: uuid for uuid, index in visible_gpus().items()}
        if index not in uuids:
            raise ValueError(f"there is no GPU {index}: {len(uuids)} are visible")
        self.index = index
        self.uuid = uuids[index]
        self._device = call(driver.cuDeviceGet, index)
        self._context = call(driver.cuDevicePrimaryCtxRetain, self._device)  # PyTorch uses this context too.

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's context current on the calling thread, and restores the thread's own context afterwards."""
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def supports(self, attribute: str) -> bool:
        name = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}_SUPPORTED")
        status, value = driver.cuDeviceGetAttribute(name, self._device)
        return bool(status == driver.CUresult.CUDA_SUCCESS and value)

    def check_peer_access(self, uuid: str) -> None:
        """Raises unless kernels on this GPU can read the memory of the GPU with that UUID."""
        if uuid == self.uuid:
            return
        other = visible_gpus().get(uuid)
        if other is None:
            raise TransferError("the lender's GPU is not visible to this process (see CUDA_VISIBLE_DEVICES)")
        if not call(driver.cuDeviceCanAccessPeer, self._device, call(driver.cuDeviceGet, other)):
            raise TransferError(f"GPU {self.index} has no peer access to GPU {other}")


class SideStream:
    """A high-priority stream that never waits for the default one. Its GPU must be current while it is used."""

    def __init__(self) -> None:
        _, _, highest_priority = driver.cuCtxGetStreamPriorityRange()
        non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = call(driver.cuStreamCreateWithPriority, non_blocking, highest_priority)
        self._has_batch_copy = call(driver.cuDriverGetVersion) >= _BATCH_COPY_VERSION

    def copy(self, copies: Sequence[Copy]) -> None:
        """Runs the copies, and waits for them."""
        try:
            if self._has_batch_copy and len(copies) > 1:
                self._enqueue_batch(copies)
            else:
                for target, source, size_bytes in copies:
                    call(driver.cuMemcpyAsync, target, source, size_bytes, self.handle)
        finally:
            self.wait()  # Even after an error, some copies may be under way.

    @contextmanager
    def record_event(self) -> Iterator[Any]:
        """Records an event after the work that is in the stream now.

        Waiting for the event spins, without the GIL, because waking from sleep can take longer than the copy.
        """
        event = call(driver.cuEventCreate, int(driver.CUevent_flags.CU_EVENT_DEFAULT))
        try:
            call(driver.cuEventRecord, event, self.handle)
            yield event
        finally:
            call(driver.cuEventDestroy, event)

    def wait(self) -> None:
        with self.record_event() as event:
            call(driver.cuEventSynchronize, event)

    def close(self) -> None:
        call(driver.cuStreamDestroy, self.handle)

    def _enqueue_batch(self, copies: Sequence[Copy]) -> None:
        # With one call for each copy, this thread would have to win the GIL back from the engine's thread each time.
        targets = [driver.CUdeviceptr(target) for target, _, _ in copies]
        sources = [driver.CUdeviceptr(source) for _, source, _ in copies]
        sizes = [size_bytes for _, _, size_bytes in copies]
        attributes = driver.CUmemcpyAttributes()
        attributes.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        call(driver.cuMemcpyBatchAsync, targets, sources, sizes, len(copies), [attributes], [0], 1, self.handle)
