"""Copies scattered blocks from mapped memory into a pool with one kernel.

A copy call for each block would be far slower.
"""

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
_PAIR_BYTES = 16  # A pair is a block's source address and its target address.


# Addresses and counts reach the kernel only as data, so no read can make Triton compile it again. The size of a span
# is passed in quads of four 32-bit words, from which the compiler knows that it may move 16 bytes at a time.
@triton.jit(do_not_specialize=["quads"])  # type: ignore[untyped-decorator]
def _gather(pairs: tl.tensor, quads: tl.tensor, TILE_WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    tiles_per_block = tl.cdiv(4 * quads, TILE_WORDS)
    pair = pairs + 2 * (tl.program_id(0) // tiles_per_block)
    source = tl.multiple_of(tl.load(pair).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(pair + 1).to(tl.pointer_type(tl.int32)), 16)
    words = (tl.program_id(0) % tiles_per_block) * TILE_WORDS + tl.arange(0, TILE_WORDS)
    mask = words < 4 * quads
    tl.store(target + words, tl.load(source + words, mask=mask), mask=mask)


class Gather:
    """Allocates its buffers and compiles its kernel when it is created, so that a read does neither."""

    def __init__(self, pool: CudaPool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        device = torch.device("cuda", pool.gpu.index)
        with pool.gpu.current():
            self._stream = SideStream()
            self._torch_stream = torch.cuda.ExternalStream(int(self._stream.handle), device)
            # A read names each target block at most once, so it has no more pairs than the pool has blocks.
            self._pairs = torch.empty((pool.num_blocks, 2), dtype=torch.int64, device=device)
            torch.cuda.current_stream(device).synchronize()  # Kernels queued there may still use that memory.
        self._host_pairs = pinned_bytes(pool.gpu, pool.num_blocks * _PAIR_BYTES).view(np.int64).reshape(-1, 2)
        # Compile the kernel by copying between the last two blocks, which belong to the agent.
        last = pool.num_blocks - 1
        whole_block = Span(source_start=0, target_start=0, size_bytes=pool.block_bytes)
        self.run(pool.mapping.address, pool.block_bytes, source=[last], target=[last - 1], span=whole_block)

    def run(
        self, lender_address: int, lender_block_bytes: int, source: Sequence[int], target: Sequence[int], span: Span
    ) -> float:
        """Copies a span of each block, waits for the kernel, and returns the seconds that it ran."""
        count = len(source)
        num_programs = count * triton.cdiv(span.size_bytes // 4, _TILE_WORDS)
        source_base = lender_address + span.source_start
        target_base = self._pool.mapping.address + span.target_start
        with self._lock, self._pool.gpu.current(), torch.cuda.stream(self._torch_stream):
            self._host_pairs[:count, 0] = np.array(source, np.int64) * lender_block_bytes + source_base
            self._host_pairs[:count, 1] = np.array(target, np.int64) * self._pool.block_bytes + target_base
            device_table = self._pairs.data_ptr()
            host_table = self._host_pairs.ctypes.data
            call(driver.cuMemcpyAsync, device_table, host_table, count * _PAIR_BYTES, self._stream.handle)
            with self._stream.record_event() as start:
                _gather[(num_programs,)](self._pairs, span.size_bytes // 16, _TILE_WORDS, num_warps=_WARPS)
                with self._stream.record_event() as end:
                    call(driver.cuEventSynchronize, end)
                    return float(call(driver.cuEventElapsedTime, start, end)) / 1000

    def close(self) -> None:
        with self._pool.gpu.current():
            self._stream.close()
