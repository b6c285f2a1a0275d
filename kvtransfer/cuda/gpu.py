"""One GPU through the driver API: its context, and side streams that leave the engine's work alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from kvtransfer.errors import TransferError

_BATCH_COPY_VERSION = 12080


def call(function: Any, *arguments: Any) -> Any:
    """Calls the driver, and returns its one result, if any."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{function.__name__} ran out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TransferError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def visible_gpus() -> dict[str, int]:
    """This process's index for each GPU, by UUID, which is the same in every process."""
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
        self._context = call(driver.cuDevicePrimaryCtxRetain, self._device)  # the one that PyTorch uses

    @contextmanager
    def current(self) -> Iterator[None]:
        """Lets any thread use this GPU, and leaves the thread as it found it."""
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def supports(self, attribute: str) -> bool:
        name = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}_SUPPORTED")
        status, value = driver.cuDeviceGetAttribute(name, self._device)
        return bool(status == driver.CUresult.CUDA_SUCCESS and value)

    def check_reach(self, uuid: str) -> None:
        """Raises unless kernels here can read the memory of that GPU."""
        if uuid == self.uuid:
            return
        other = visible_gpus().get(uuid)
        if other is None:
            raise TransferError("the lender's GPU is not visible to this process (see CUDA_VISIBLE_DEVICES)")
        if not call(driver.cuDeviceCanAccessPeer, self._device, call(driver.cuDeviceGet, other)):
            raise TransferError(f"GPU {self.index} has no peer access to GPU {other}")


class SideStream:
    """A high-priority stream that never waits for the default one. Use it with its GPU current."""

    def __init__(self) -> None:
        _, _, highest = driver.cuCtxGetStreamPriorityRange()
        non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = call(driver.cuStreamCreateWithPriority, non_blocking, highest)
        self._has_batch_copy = call(driver.cuDriverGetVersion) >= _BATCH_COPY_VERSION

    def copy(self, pieces: Sequence[tuple[int, int, int]]) -> None:
        """Copies each (target address, source address, size in bytes), and waits."""
        try:
            if self._has_batch_copy and len(pieces) > 1:
                self._enqueue_batch(pieces)
            else:
                for target, source, size_bytes in pieces:
                    call(driver.cuMemcpyAsync, target, source, size_bytes, self.handle)
        finally:
            self.wait()  # also after an error, since some pieces may be under way

    @contextmanager
    def mark(self) -> Iterator[Any]:
        """An event at the stream's present end. Waiting for it spins without the GIL, since a wake-up from sleep
        can take longer than the copy."""
        event = call(driver.cuEventCreate, int(driver.CUevent_flags.CU_EVENT_DEFAULT))
        try:
            call(driver.cuEventRecord, event, self.handle)
            yield event
        finally:
            call(driver.cuEventDestroy, event)

    def wait(self) -> None:
        with self.mark() as event:
            call(driver.cuEventSynchronize, event)

    def close(self) -> None:
        call(driver.cuStreamDestroy, self.handle)

    def _enqueue_batch(self, pieces: Sequence[tuple[int, int, int]]) -> None:
        # With a call for each piece, this thread would have to win the GIL back from the engine's as often.
        targets = [driver.CUdeviceptr(target) for target, _, _ in pieces]
        sources = [driver.CUdeviceptr(source) for _, source, _ in pieces]
        sizes = [size_bytes for _, _, size_bytes in pieces]
        order = driver.CUmemcpyAttributes()
        order.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        call(driver.cuMemcpyBatchAsync, targets, sources, sizes, len(pieces), [order], [0], 1, self.handle)
