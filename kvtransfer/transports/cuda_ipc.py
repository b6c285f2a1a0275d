"""CUDA IPC: the borrower maps the lender's GPU memory and gathers from it, on one GPU or across NVLink or PCIe.

`kvtransfer.cuda` is imported only for a pool that is on a GPU.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from kvtransfer.card import Card
from kvtransfer.channel import Channel
from kvtransfer.errors import TransferError, explain
from kvtransfer.heads import Span
from kvtransfer.transports.base import Link, Transport, TransportContext

if TYPE_CHECKING:
    from kvtransfer.cuda import CudaPool
    from kvtransfer.cuda.gather import Gather
    from kvtransfer.cuda.memory import Mapping


class CudaIpcTransport(Transport):
    path = "cuda_ipc"
    protocol = "ipc"
    local = True

    def __init__(self, context: TransportContext) -> None:
        if context.pool.region is None or context.pool.region.gpu is None:
            raise TransferError("the pool is not a CudaPool")
        from kvtransfer.cuda.gather import Gather

        self._pool = cast("CudaPool", context.pool)
        self._gather = Gather(self._pool)
        self._fd = self._pool.mapping.export()

    @classmethod
    def describe(cls) -> str:
        try:
            from kvtransfer.cuda.gather import Gather  # noqa: F401 (it imports every library that a read needs)
            from kvtransfer.cuda.gpu import visible_gpus

            count = len(visible_gpus())
        except ImportError as error:
            return f"unavailable: needs the cuda extra ({error})"
        except Exception as error:  # Without a driver, the bindings raise errors of their own.
            return f"unavailable: no usable NVIDIA driver ({explain(error)})"
        return f"available: between GPU pools on one machine, in one network namespace ({count} visible)"

    def serve(self, channel: Channel) -> None:
        channel.send({"gpu": self._pool.gpu.uuid, "size_bytes": self._pool.mapping.size_bytes})
        channel.send_fd(self._fd)
        channel.wait()

    def open(self, channel: Channel, lender: Card) -> Link:
        from kvtransfer.cuda.memory import Mapping

        offer = channel.receive()
        fd = channel.receive_fd()
        try:
            self._pool.gpu.check_peer_access(offer["gpu"])
            if offer["size_bytes"] < lender.num_blocks * lender.block_bytes:
                raise TransferError("the lender's memory is smaller than its card says")
            lender_memory = Mapping.from_fd(self._pool.gpu, fd, offer["size_bytes"])
            return _CudaIpcLink(channel, self._gather, lender_memory, lender.block_bytes)
        finally:
            os.close(fd)

    def close(self) -> None:
        os.close(self._fd)
        self._gather.close()


class _CudaIpcLink(Link):
    def __init__(self, channel: Channel, gather: "Gather", lender_memory: "Mapping", lender_block_bytes: int) -> None:
        super().__init__(channel)
        self._gather = gather
        self._lender_memory = lender_memory
        self._lender_block_bytes = lender_block_bytes

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> float:
        return self._gather.run(self._lender_memory.address, self._lender_block_bytes, source, target, span)

    def close(self) -> None:
        super().close()
        self._lender_memory.close()
