"""Shared memory: the borrower maps the lender's memfd, read-only, and copies from it."""

import mmap
import os
import time
from collections.abc import Sequence

import numpy as np

from kvtransfer.card import Card
from kvtransfer.channel import Channel
from kvtransfer.errors import TransferError
from kvtransfer.heads import Span
from kvtransfer.pool import HostPool, Rows, copy_rows
from kvtransfer.transports.base import Link, Transport, TransportContext


class ShmTransport(Transport):
    path = "shm"
    protocol = "ipc"
    local = True

    def __init__(self, context: TransportContext) -> None:
        if not isinstance(context.pool, HostPool):
            raise TransferError("the pool is not a HostPool")
        self._pool = context.pool
        # A duplicated descriptor would share the pool's write access, so the file is opened again.
        self._read_only_fd = os.open(f"/proc/self/fd/{self._pool.fileno()}", os.O_RDONLY)

    @classmethod
    def describe(cls) -> str:
        try:
            HostPool(1, 16).close()
        except OSError as error:
            return f"unavailable: cannot make a memfd ({error})"
        return "available: between host pools on one machine, in one network namespace"

    def serve(self, channel: Channel) -> None:
        channel.send_fd(self._read_only_fd)
        channel.wait()

    def open(self, channel: Channel, lender: Card) -> Link:
        fd = channel.receive_fd()
        try:
            mapping = mmap.mmap(fd, lender.num_blocks * lender.block_bytes, prot=mmap.PROT_READ)
        finally:
            os.close(fd)
        lender_blocks = np.frombuffer(mapping, np.uint8).reshape(-1, lender.block_bytes)
        return _ShmLink(channel, self._pool, lender_blocks)

    def close(self) -> None:
        os.close(self._read_only_fd)


class _ShmLink(Link):
    def __init__(self, channel: Channel, pool: HostPool, lender_blocks: Rows) -> None:
        super().__init__(channel)
        self._pool = pool
        self._lender_blocks = lender_blocks

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> float:
        started = time.perf_counter()
        copy_rows(self._lender_blocks[:, span.source], source, self._pool.array[:, span.target], target)
        return time.perf_counter() - started

    def close(self) -> None:
        self._lender_blocks = self._lender_blocks[:0].copy()  # Dropping the last view removes the mapping.
        super().close()
