"""Tests a path by reading one head of the lender's random block into a scratch block, and checking its hash."""

import hashlib
import os
import threading

from kvtransfer.errors import TransferError
from kvtransfer.heads import Span
from kvtransfer.pool import Pool
from kvtransfer.transports.base import Link

_LOCK_TIMEOUT_S = 0.1
_ATTEMPTS = 4


def probe_block(num_blocks: int) -> int:
    """The block that holds an agent's random bytes. The one before it is the agent's scratch block."""
    return num_blocks - 1


class Probe:
    def __init__(self, pool: Pool, head_bytes: int) -> None:
        self._pool = pool
        # Two pools may have blocks of different sizes, so one head is all that both are sure to have.
        self._span = Span(source_start=0, target_start=0, size_bytes=head_bytes)
        self._scratch = [probe_block(pool.num_blocks) - 1]
        self._scratch_lock = threading.Lock()
        pattern = bytearray(os.urandom(pool.block_bytes))
        pool.write([probe_block(pool.num_blocks)], memoryview(pattern))
        self.digest = hashlib.sha256(pattern[self._span.source]).hexdigest()

    def verify(self, link: Link, lender_blocks: int, lender_digest: str) -> None:
        # Probes share the scratch block under a lock, but do not wait for a probe that is stuck. So two can overlap
        # and spoil each other's bytes, and a single mismatch does not condemn the path.
        for _ in range(_ATTEMPTS):
            has_lock = self._scratch_lock.acquire(timeout=_LOCK_TIMEOUT_S)
            try:
                if self._fetch_digest(link, lender_blocks) == lender_digest:
                    return
            finally:
                if has_lock:
                    self._scratch_lock.release()
        raise TransferError("the probe's bytes arrived changed")

    def _fetch_digest(self, link: Link, lender_blocks: int) -> str:
        block = memoryview(bytearray(self._pool.block_bytes))
        # Clear the scratch block, or an earlier probe's bytes could pass for this one's.
        self._pool.write(self._scratch, block)
        link.read(b"", [probe_block(lender_blocks)], self._scratch, self._span)
        self._pool.read(self._scratch, block)
        return hashlib.sha256(block[self._span.target]).hexdigest()
