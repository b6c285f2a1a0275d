"""A pool registered with UCX, through NIXL's bindings."""

import contextlib
import ctypes
import importlib
import secrets
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvtransfer.errors import TransferError
from kvtransfer.heads import Span
from kvtransfer.pool import Pool, Region

# Traffic wakes the progress thread from this sleep. With NIXL's default of 0, the thread would spin on a core.
_PROGRESS_SLEEP_US = 100_000


def load_bindings() -> Any:
    """Imports NIXL's low-level bindings.

    We avoid its Python wrapper, whose handles keep a worker alive and whose progress thread never sleeps.
    """
    # NIXL bundles a libnl, and its EFA module brings in the system's too where rdma-core is installed. Loaded second,
    # the system's binds to the bundled one's symbols, and the process crashes as it exits.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")
    # If PyTorch is loaded, prefer the build of NIXL for the same CUDA.
    torch_version = getattr(sys.modules.get("torch"), "version", None)
    torch_cuda = getattr(torch_version, "cuda", None) or ""
    builds = ["nixl_cu13", "nixl_cu12"] if torch_cuda.startswith("13") else ["nixl_cu12", "nixl_cu13"]
    for build in builds:
        try:
            return importlib.import_module(f"{build}._bindings")
        except ModuleNotFoundError as error:
            if error.name != build:
                raise
    raise TransferError("NIXL is not installed; it comes with the rdma extra")


class Worker:
    """One UCX context, with its own connections and registration of the pool.

    A worker that `lends` has a progress thread. A borrower's worker makes progress in `finish_read`, and a thread as
    well would slow it down.
    """

    def __init__(self, pool: Pool, region: Region, settings: dict[str, str], *, lends: bool) -> None:
        self._nixl = load_bindings()
        self._region = region
        self._block_bytes = pool.block_bytes
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = lends
        config.pthrDelay = _PROGRESS_SLEEP_US
        # This must stay the only reference, so that `close` destroys the object at once.
        self._agent = self._nixl.nixlAgent(secrets.token_hex(8), config)
        self._reads: set[int] = set()
        try:
            self._agent.createBackend("UCX", settings)
            whole_pool = (region.address, pool.num_blocks * pool.block_bytes, region.gpu or 0, "")
            self._agent.registerMem(self._nixl.nixlRegDList(self._memory_type(region), [whole_pool]), [])
        except BaseException:
            self.close()
            raise

    def metadata(self) -> bytes:
        """Returns the worker's address and the pool's remote keys. Whoever has these can reach the whole pool."""
        return bytes(self._agent.getLocalMD())

    def add_lender(self, metadata: bytes, region: Region, block_bytes: int) -> None:
        self._lender = self._agent.loadRemoteMD(metadata)
        self._lender_region = region
        self._lender_block_bytes = block_bytes

    def start_read(self, source: Sequence[int], target: Sequence[int], span: Span) -> int:
        local = self._descriptor_list(self._region, self._block_bytes, target, span.target)
        remote = self._descriptor_list(self._lender_region, self._lender_block_bytes, source, span.source)
        read: int = self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, self._lender, "", [])
        self._reads.add(read)
        self._agent.postXferReq(read, "")
        return read

    def finish_read(self, read: int) -> bool:
        """Releases the read and returns True if it has finished. Returns False while it is under way."""
        if self._agent.getXferStatus(read) != self._nixl.NIXL_SUCCESS:
            return False
        self._reads.remove(read)
        self._agent.releaseXferReq(read)
        return True

    def close(self) -> None:
        """Destroys the sockets and queue pairs, and deregisters the pool."""
        try:
            while self._reads:
                self._agent.releaseXferReq(self._reads.pop())
        finally:
            self._agent = None

    def _descriptor_list(self, region: Region, block_bytes: int, blocks: Sequence[int], part: slice) -> Any:
        descriptors = np.empty((len(blocks), 3), np.uint64)  # Each row has an address, a size in bytes and a device.
        descriptors[:, 0] = np.array(blocks, np.uint64) * block_bytes + (region.address + part.start)
        descriptors[:, 1] = part.stop - part.start
        descriptors[:, 2] = region.gpu or 0
        return self._nixl.nixlXferDList(self._memory_type(region), descriptors)

    def _memory_type(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu is None else self._nixl.VRAM_SEG
