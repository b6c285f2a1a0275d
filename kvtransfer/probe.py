"""Proves a path by moving a head of the lender's random block into a scratch block and checking what arrived."""

import hashlib
import os
import threading

from kvtransfer.errors import TransferError
from kvtransfer.heads import Span
from kvtransfer.pool import Pool
from kvtransfer.transports.base import Link

_TURN_WAIT_S = 0.1
_ATTEMPTS = 4


def probe_block(num_blocks: int) -> int:
    """The block that holds an agent's random bytes. The one before it is the agent's scratch block."""
    return num_blocks - 1


class Probe:
    def __init__(self, pool: Pool, head_bytes: int) -> None:
        self._pool = pool
        self._span = Span(0, 0, head_bytes)  # all that any two pools that pair have in common
        self._scratch = [probe_block(pool.num_blocks) - 1]
        self._turn = threading.Lock()
        pattern = bytearray(os.urandom(pool.block_bytes))
        pool.write([probe_block(pool.num_blocks)], memoryview(pattern))
        self.digest = hashlib.sha256(pattern[self._span.source]).hexdigest()

    def prove(self, link: Link, lender_blocks: int, lender_digest: str) -> None:
        # Probes take turns at the scratch block, but none waits out a stuck one. So two can overlap and spoil
        # each other's bytes, and a single mismatch is no verdict.
        for _ in range(_ATTEMPTS):
            has_turn = self._turn.acquire(timeout=_TURN_WAIT_S)
            try:
                if self._fetch_digest(link, lender_blocks) == lender_digest:
                    return
            finally:
                if has_turn:
                    self._turn.release()
        raise TransferError("the probe's bytes arrived changed")

    def _fetch_digest(self, link: Link, lender_blocks: int) -> str:
        block = memoryview(bytearray(self._pool.block_bytes))
        self._pool.write(self._scratch, block)  # or an earlier probe's bytes would pass for this one's
        link.read(b"", [probe_block(lender_blocks)], self._scratch, self._span)
        self._pool.read(self._scratch, block)
        return hashlib.sha256(block[self._span.target]).hexdigest()
