"""Copies scattered blocks from mapped memory into a pool with one kernel; a copy call per block is far slower."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from cuda.bindings import driver

from kvtransfer.cuda.gpu import SideStream, call
from kvtransfer.cuda.memory import pinned_bytes
from kvtransfer.cuda.pool import CudaPool
from kvtransfer.heads import Span

_TILE_WORDS = 4096
_WARPS = 8
_PAIR_BYTES = 16


# Addresses and counts reach the kernel only as data, so no read can make Triton compile it again. A piece's size comes
# in fours of words, from which the compiler knows that it may move 16 bytes at a time.
@triton.jit(do_not_specialize=["quads"])  # type: ignore[untyped-decorator]
def _gather(pairs: tl.tensor, quads: tl.tensor, TILE_WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    tiles = tl.cdiv(4 * quads, TILE_WORDS)
    pair = pairs + 2 * (tl.program_id(0) // tiles)
    source = tl.multiple_of(tl.load(pair).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(pair + 1).to(tl.pointer_type(tl.int32)), 16)
    words = (tl.program_id(0) % tiles) * TILE_WORDS + tl.arange(0, TILE_WORDS)
    inside = words < 4 * quads
    tl.store(target + words, tl.load(source + words, mask=inside), mask=inside)


class Gather:
    """Allocates and compiles when it is made, so that a read does neither."""

    def __init__(self, pool: CudaPool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        device = torch.device("cuda", pool.gpu.index)
        with pool.gpu.current():
            self._stream = SideStream()
            self._torch_stream = torch.cuda.ExternalStream(int(self._stream.handle), device)
            # [block, source address | target address]; a read names each target at most once.
            self._pairs = torch.empty((pool.num_blocks, 2), dtype=torch.int64, device=device)
            torch.cuda.current_stream(device).synchronize()  # kernels queued there may still use that memory
        self._host_pairs = pinned_bytes(pool.gpu, pool.num_blocks * _PAIR_BYTES).view(np.int64).reshape(-1, 2)
        last = pool.num_blocks - 1  # It and the one before are the agent's own.
        self.run(pool.mapping.address, pool.block_bytes, [last], [last - 1], Span(0, 0, pool.block_bytes))

    def run(
        self, lent_address: int, lent_block_bytes: int, source: Sequence[int], target: Sequence[int], span: Span
    ) -> float:
        """Returns the kernel's seconds, once it has finished."""
        count = len(source)
        programs = count * triton.cdiv(span.size_bytes // 4, _TILE_WORDS)
        there = lent_address + span.source_start
        here = self._pool.mapping.address + span.target_start
        with self._lock, self._pool.gpu.current(), torch.cuda.stream(self._torch_stream):
            self._host_pairs[:count, 0] = np.array(source, np.int64) * lent_block_bytes + there
            self._host_pairs[:count, 1] = np.array(target, np.int64) * self._pool.block_bytes + here
            table = (self._pairs.data_ptr(), self._host_pairs.ctypes.data, count * _PAIR_BYTES)
            call(driver.cuMemcpyAsync, *table, self._stream.handle)
            with self._stream.mark() as start:
                _gather[(programs,)](self._pairs, span.size_bytes // 16, _TILE_WORDS, num_warps=_WARPS)
                with self._stream.mark() as end:
                    call(driver.cuEventSynchronize, end)
                    return float(call(driver.cuEventElapsedTime, start, end)) / 1000

    def close(self) -> None:
        with self._pool.gpu.current():
            self._stream.close()
