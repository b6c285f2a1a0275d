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
from kvtransfer.transports.base import Lending, Link, Transport


class ShmTransport(Transport):
    path = "shm"
    protocol = "ipc"
    local = True

    def __init__(self, lending: Lending) -> None:
        if not isinstance(lending.pool, HostPool):
            raise TransferError("the pool is not a HostPool")
        self._pool = lending.pool
        # A duplicate would share the pool's write access; opening the file anew does not.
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
        return _ShmLink(channel, self._pool, np.frombuffer(mapping, np.uint8).reshape(-1, lender.block_bytes))

    def close(self) -> None:
        os.close(self._read_only_fd)


class _ShmLink(Link):
    def __init__(self, channel: Channel, pool: HostPool, lent: Rows) -> None:
        super().__init__(channel)
        self._pool = pool
        self._lent = lent

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> float:
        started = time.perf_counter()
        copy_rows(self._lent[:, span.source], source, self._pool.array[:, span.target], target)
        return time.perf_counter() - started

    def close(self) -> None:
        self._lent = self._lent[:0].copy()  # the mapping goes with its last view
        super().close()
