"""`Pool`, an array of equal blocks of opaque bytes, and `HostPool`, which keeps them in shareable host memory."""

import ctypes
import fcntl
import mmap
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

PROBE_BLOCKS = 2
"""This many blocks at the end of a pool belong to its Agent, which tests paths with them."""

Rows = NDArray[np.uint8]  # [rows, block_bytes]

_read_modify_write_lock = threading.Lock()

# Linux's values. A Python built against an old libc, as conda's is, has neither these nor `os.memfd_create`.
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4


@dataclass(frozen=True)
class Region:
    """Where a pool's blocks lie, for transports that reach them without `read` and `write`."""

    address: int
    gpu: int | None  # None for host memory


class Pool(ABC):
    """Block i starts at byte `i * block_bytes`. A subclass that has only `read` and `write` can move over TCP."""

    num_blocks: int
    block_bytes: int
    region: Region | None = None

    @abstractmethod
    def read(self, blocks: Sequence[int], out: memoryview) -> None:
        """Copies the blocks into `out`, one after another, and returns when done. Any thread may call this."""

    @abstractmethod
    def write(self, blocks: Sequence[int], data: memoryview) -> None:
        """Fills the blocks from `data`, and returns when done. Any thread may call this."""

    def read_part(self, blocks: Sequence[int], part: slice, out: memoryview) -> None:
        """Like `read`, but for only the bytes `part` of each block."""
        whole = np.empty((len(blocks), self.block_bytes), np.uint8)
        self.read(blocks, flat(whole))
        as_rows(out, len(blocks), part.stop - part.start)[:] = whole[:, part]

    def write_part(self, blocks: Sequence[int], part: slice, data: memoryview) -> None:
        """Like `write`, but for only the bytes `part` of each block."""
        whole = np.empty((len(blocks), self.block_bytes), np.uint8)
        # Other parts of the same blocks may be arriving from other lenders.
        with _read_modify_write_lock:
            self.read(blocks, flat(whole))
            whole[:, part] = as_rows(data, len(blocks), part.stop - part.start)
            self.write(blocks, flat(whole))

    def close(self) -> None:  # noqa: B027 (a pool need not own anything)
        """Gives the memory back. Close the pool's Agent and SwapSpace first."""

    def host_rows(self, count: int) -> Rows:
        """Allocates host memory for `count` blocks, of the kind that this pool copies to and from fastest."""
        return np.zeros((count, self.block_bytes), np.uint8)

    def copy_out(self, blocks: Sequence[int], host: Rows, rows: Sequence[int]) -> None:
        """Like `read`, but into scattered rows of `host`."""
        for index, row, count in consecutive_runs(range(len(rows)), rows):
            self.read(blocks[index : index + count], flat(host[row : row + count]))

    def copy_in(self, host: Rows, rows: Sequence[int], blocks: Sequence[int]) -> None:
        """Like `write`, but from scattered rows of `host`."""
        for index, row, count in consecutive_runs(range(len(rows)), rows):
            self.write(blocks[index : index + count], flat(host[row : row + count]))


class HostPool(Pool):
    """A pool in a memfd. Its pages are committed as they are touched, and live for as long as anyone maps them."""

    def __init__(self, num_blocks: int, block_bytes: int) -> None:
        check_shape(num_blocks, block_bytes)
        self.num_blocks = num_blocks
        self.block_bytes = block_bytes
        fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvtransfer-pool", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if fd < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self._file.truncate(num_blocks * block_bytes)
        # Shrinking the file would kill everyone who maps it with SIGBUS.
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        self.array: Rows = np.frombuffer(mmap.mmap(fd, 0), np.uint8).reshape(num_blocks, block_bytes)
        self.region = Region(self.array.ctypes.data, gpu=None)

    def fileno(self) -> int:
        return self._file.fileno()

    def read(self, blocks: Sequence[int], out: memoryview) -> None:
        check_blocks(blocks, self.num_blocks)
        copy_rows(self.array, blocks, as_rows(out, len(blocks), self.block_bytes), range(len(blocks)))

    def write(self, blocks: Sequence[int], data: memoryview) -> None:
        check_blocks(blocks, self.num_blocks)
        copy_rows(as_rows(data, len(blocks), self.block_bytes), range(len(blocks)), self.array, blocks)

    def close(self) -> None:
        self._file.close()
        # The mapping is removed only with its last view, so a view that outlives the pool stays safe to touch.
        self.array = np.empty((0, self.block_bytes), np.uint8)


def check_shape(num_blocks: int, block_bytes: int) -> None:
    if num_blocks < 1:
        raise ValueError(f"num_blocks must be positive, not {num_blocks}")
    if block_bytes < 16 or block_bytes % 16:
        raise ValueError(f"block_bytes must be a positive multiple of 16, not {block_bytes}")


def check_blocks(blocks: Sequence[int], limit: int, noun: str = "block") -> None:
    if len(blocks):
        for block in (min(blocks), max(blocks)):
            if not 0 <= block < limit:
                raise ValueError(f"{noun} {block} is outside 0..{limit - 1}")


def as_rows(buffer: memoryview, count: int, block_bytes: int) -> Rows:
    if buffer.nbytes != count * block_bytes:
        raise ValueError(f"{count} blocks take {count * block_bytes} bytes, but the buffer has {buffer.nbytes}")
    return np.frombuffer(buffer, np.uint8).reshape(count, block_bytes)


def flat(rows: Rows) -> memoryview:
    return rows.reshape(-1).data


def consecutive_runs(source: Sequence[int], target: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yields (first source, first target, count) for each run of indices that is consecutive on both sides."""
    start = 0
    for stop in range(1, len(source) + 1):
        if stop == len(source) or source[stop] != source[stop - 1] + 1 or target[stop] != target[stop - 1] + 1:
            yield source[start], target[start], stop - start
            start = stop


def copy_rows(origin: Rows, source: Sequence[int], destination: Rows, target: Sequence[int]) -> None:
    # Indexing with the lists would go through a temporary and copy everything twice.
    for first_source, first_target, count in consecutive_runs(source, target):
        destination[first_target : first_target + count] = origin[first_source : first_source + count]
