"""A pool in GPU memory that other processes can map."""

from collections.abc import Sequence
from contextlib import ExitStack
from types import SimpleNamespace

import torch
from cuda.bindings import driver

from kvtransfer.cuda.gpu import Gpu, SideStream, call
from kvtransfer.cuda.memory import Mapping, pinned_bytes
from kvtransfer.pool import Pool, Region, Rows, as_rows, check_blocks, check_shape, runs

# Copies to the host queue on one engine, so a long one would hold up the owner's own, such as a step's tokens.
_OUTWARD_BYTES = 32 << 20


class CudaPool(Pool):
    """Its copies run on side streams, which wait for no other: hand it only blocks whose kernels have finished."""

    def __init__(self, num_blocks: int, block_bytes: int, device: int) -> None:
        check_shape(num_blocks, block_bytes)
        self.num_blocks = num_blocks
        self.block_bytes = block_bytes
        self.gpu = Gpu(device)
        with self.gpu.current(), ExitStack() as undo:
            self.mapping = Mapping.allocate(self.gpu, num_blocks * block_bytes)
            undo.callback(self.mapping.close)
            self.region = Region(self.mapping.address, device)
            # One for each direction, since the GPU can copy both ways at once.
            self._outward = SideStream()
            self._inward = SideStream()
            undo.callback(self._outward.close)
            undo.callback(self._inward.close)
            call(driver.cuMemsetD32Async, self.mapping.address, 0, self.mapping.size_bytes // 4, self._inward.handle)
            self._inward.wait()
            layout = {"shape": (num_blocks, block_bytes), "typestr": "|u1", "data": (self.mapping.address, False)}
            foreign = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
            self.tensor = torch.as_tensor(foreign, device=torch.device("cuda", device))
            self._undo = undo.pop_all()

    def read(self, blocks: Sequence[int], out: memoryview) -> None:
        self.copy_out(blocks, as_rows(out, len(blocks), self.block_bytes), range(len(blocks)))

    def write(self, blocks: Sequence[int], data: memoryview) -> None:
        self.copy_in(as_rows(data, len(blocks), self.block_bytes), range(len(blocks)), blocks)

    def read_part(self, blocks: Sequence[int], part: slice, out: memoryview) -> None:
        pieces = self._part_pieces(blocks, part, out)
        with self.gpu.current():
            self._outward.copy([(there, here, size_bytes) for here, there, size_bytes in pieces])

    def write_part(self, blocks: Sequence[int], part: slice, data: memoryview) -> None:
        pieces = self._part_pieces(blocks, part, data)
        with self.gpu.current():
            self._inward.copy(pieces)

    def host_rows(self, count: int) -> Rows:
        return pinned_bytes(self.gpu, count * self.block_bytes).reshape(count, self.block_bytes)

    def copy_out(self, blocks: Sequence[int], host: Rows, rows: Sequence[int]) -> None:
        if not host.flags.writeable:
            raise ValueError("the buffer is read-only")
        check_blocks(blocks, self.num_blocks)
        check_blocks(rows, len(host), "row")
        count = max(1, _OUTWARD_BYTES // self.block_bytes)
        with self.gpu.current():
            for first in range(0, len(blocks), count):
                pieces = self._pieces(blocks[first : first + count], host, rows[first : first + count])
                self._outward.copy([(there, here, size_bytes) for here, there, size_bytes in pieces])

    def copy_in(self, host: Rows, rows: Sequence[int], blocks: Sequence[int]) -> None:
        pieces = self._pieces(blocks, host, rows)
        with self.gpu.current():
            self._inward.copy(pieces)

    def close(self) -> None:
        """Waits for the GPU, then unmaps the pool. Views of `tensor` must not be used afterwards."""
        self.num_blocks = 0
        self.tensor = torch.empty((0, self.block_bytes), dtype=torch.uint8)
        with self.gpu.current():
            call(driver.cuCtxSynchronize)
            self._undo.close()

    def _pieces(self, blocks: Sequence[int], host: Rows, rows: Sequence[int]) -> list[tuple[int, int, int]]:
        """(Address in the pool, address on the host, size in bytes) of each run."""
        check_blocks(blocks, self.num_blocks)
        check_blocks(rows, len(host), "row")
        here = self.mapping.address
        there = host.ctypes.data
        size = self.block_bytes
        return [(here + int(block) * size, there + int(row) * size, n * size) for block, row, n in runs(blocks, rows)]

    def _part_pieces(self, blocks: Sequence[int], part: slice, host: memoryview) -> list[tuple[int, int, int]]:
        check_blocks(blocks, self.num_blocks)
        size = part.stop - part.start
        here = self.mapping.address + part.start
        there = as_rows(host, len(blocks), size).ctypes.data
        return [(here + int(block) * self.block_bytes, there + row * size, size) for row, block in enumerate(blocks)]
