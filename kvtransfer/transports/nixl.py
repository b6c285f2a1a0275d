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

_PROGRESS_SLEEP_US = 100_000  # traffic wakes the progress thread; with NIXL's default of 0 it would spin on a core


def load_bindings() -> Any:
    """Not NIXL's Python wrapper, whose handles keep a worker alive and whose progress thread never sleeps."""
    # NIXL bundles a libnl, and its EFA module brings in the system's too where rdma-core is installed. Loaded second,
    # the system's binds to the bundled one's symbols, and the process crashes as it exits.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")
    torch_cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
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

    One that `lends` has a progress thread. A borrower's is driven by `finish_read`, and is slower with both.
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
            whole = (region.address, pool.num_blocks * pool.block_bytes, region.gpu or 0, "")
            self._agent.registerMem(self._nixl.nixlRegDList(self._segment(region), [whole]), [])
        except BaseException:
            self.close()
            raise

    def metadata(self) -> bytes:
        """The worker's address and the pool's remote keys: whoever has these can reach the whole pool."""
        return bytes(self._agent.getLocalMD())

    def meet(self, metadata: bytes, region: Region, block_bytes: int) -> None:
        self._lender = self._agent.loadRemoteMD(metadata)
        self._lent = region
        self._lent_block_bytes = block_bytes

    def start_read(self, source: Sequence[int], target: Sequence[int], span: Span) -> int:
        here = self._describe(self._region, self._block_bytes, target, span.target)
        there = self._describe(self._lent, self._lent_block_bytes, source, span.source)
        read: int = self._agent.createXferReq(self._nixl.NIXL_READ, here, there, self._lender, "", [])
        self._reads.add(read)
        self._agent.postXferReq(read, "")
        return read

    def finish_read(self, read: int) -> bool:
        """False while the read is under way."""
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

    def _describe(self, region: Region, block_bytes: int, blocks: Sequence[int], part: slice) -> Any:
        pieces = np.empty((len(blocks), 3), np.uint64)  # [block, address | size in bytes | device]
        pieces[:, 0] = np.array(blocks, np.uint64) * block_bytes + (region.address + part.start)
        pieces[:, 1:] = part.stop - part.start, region.gpu or 0
        return self._nixl.nixlXferDList(self._segment(region), pieces)

    def _segment(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu is None else self._nixl.VRAM_SEG
