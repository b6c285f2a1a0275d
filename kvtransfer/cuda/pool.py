"""A pool in GPU memory that other processes can map."""

from collections.abc import Sequence
from contextlib import ExitStack
from types import SimpleNamespace

import torch
from cuda.bindings import driver

from kvtransfer.cuda.gpu import Copy, Gpu, SideStream, call
from kvtransfer.cuda.memory import Mapping, pinned_bytes
from kvtransfer.pool import Pool, Region, Rows, as_rows, check_blocks, check_shape, consecutive_runs

# All copies to the host queue on one copy engine. Ours are cut to this size, because a long one would hold up the
# application's own, such as that of a step's tokens.
_MAX_COPY_TO_HOST_BYTES = 32 << 20


class CudaPool(Pool):
    """Its copies run on side streams that wait for no other stream. Name only blocks whose kernels have finished."""

    def __init__(self, num_blocks: int, block_bytes: int, device: int) -> None:
        check_shape(num_blocks, block_bytes)
        self.num_blocks = num_blocks
        self.block_bytes = block_bytes
        self.gpu = Gpu(device)
        with self.gpu.current(), ExitStack() as undo:
            self.mapping = Mapping.allocate(self.gpu, num_blocks * block_bytes)
            undo.callback(self.mapping.close)
            self.region = Region(self.mapping.address, device)
            # There is a stream for each direction, since the GPU can copy both ways at once.
            self._to_host = SideStream()
            self._to_device = SideStream()
            undo.callback(self._to_host.close)
            undo.callback(self._to_device.close)
            call(driver.cuMemsetD32Async, self.mapping.address, 0, self.mapping.size_bytes // 4, self._to_device.handle)
            self._to_device.wait()
            array_interface = {
                "shape": (num_blocks, block_bytes),
                "typestr": "|u1",
                "data": (self.mapping.address, False),
                "version": 2,
            }
            memory = SimpleNamespace(__cuda_array_interface__=array_interface)
            self.tensor = torch.as_tensor(memory, device=torch.device("cuda", device))
            self._undo = undo.pop_all()

    def read(self, blocks: Sequence[int], out: memoryview) -> None:
        self.copy_out(blocks, as_rows(out, len(blocks), self.block_bytes), range(len(blocks)))

    def write(self, blocks: Sequence[int], data: memoryview) -> None:
        self.copy_in(as_rows(data, len(blocks), self.block_bytes), range(len(blocks)), blocks)

    def read_part(self, blocks: Sequence[int], part: slice, out: memoryview) -> None:
        copies = self._part_copies(blocks, part, out)
        with self.gpu.current():
            self._to_host.copy(_reverse(copies))

    def write_part(self, blocks: Sequence[int], part: slice, data: memoryview) -> None:
        copies = self._part_copies(blocks, part, data)
        with self.gpu.current():
            self._to_device.copy(copies)

    def host_rows(self, count: int) -> Rows:
        return pinned_bytes(self.gpu, count * self.block_bytes).reshape(count, self.block_bytes)

    def copy_out(self, blocks: Sequence[int], host: Rows, rows: Sequence[int]) -> None:
        if not host.flags.writeable:
            raise ValueError("the buffer is read-only")
        check_blocks(blocks, self.num_blocks)
        check_blocks(rows, len(host), "row")
        count = max(1, _MAX_COPY_TO_HOST_BYTES // self.block_bytes)
        with self.gpu.current():
            for first in range(0, len(blocks), count):
                copies = self._block_copies(blocks[first : first + count], host, rows[first : first + count])
                self._to_host.copy(_reverse(copies))

    def copy_in(self, host: Rows, rows: Sequence[int], blocks: Sequence[int]) -> None:
        copies = self._block_copies(blocks, host, rows)
        with self.gpu.current():
            self._to_device.copy(copies)

    def close(self) -> None:
        """Waits for the GPU, then unmaps the pool. Views of `tensor` must not be used afterwards."""
        self.num_blocks = 0
        self.tensor = torch.empty((0, self.block_bytes), dtype=torch.uint8)
        with self.gpu.current():
            call(driver.cuCtxSynchronize)
            self._undo.close()

    def _block_copies(self, blocks: Sequence[int], host: Rows, rows: Sequence[int]) -> list[Copy]:
        """Returns the copies from these rows of `host` to these blocks, with one for each consecutive run."""
        check_blocks(blocks, self.num_blocks)
        check_blocks(rows, len(host), "row")
        host_address = host.ctypes.data
        copies = []
        for block, row, count in consecutive_runs(blocks, rows):
            target = self.mapping.address + int(block) * self.block_bytes
            source = host_address + int(row) * self.block_bytes
            copies.append((target, source, count * self.block_bytes))
        return copies

    def _part_copies(self, blocks: Sequence[int], part: slice, host: memoryview) -> list[Copy]:
        """Returns the copies from `host` to the bytes `part` of each block."""
        check_blocks(blocks, self.num_blocks)
        part_bytes = part.stop - part.start
        host_address = as_rows(host, len(blocks), part_bytes).ctypes.data
        copies = []
        for row, block in enumerate(blocks):
            target = self.mapping.address + int(block) * self.block_bytes + part.start
            source = host_address + row * part_bytes
            copies.append((target, source, part_bytes))
        return copies


def _reverse(copies: list[Copy]) -> list[Copy]:
    return [(source, target, size_bytes) for target, source, size_bytes in copies]
