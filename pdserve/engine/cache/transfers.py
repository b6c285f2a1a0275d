"""Carries out what the lifecycle decides about blocks: reads from lenders, grants to borrowers, and swaps."""

import logging
from collections import defaultdict
from concurrent.futures import Future
from functools import partial

from kvtransfer import Transfer
from pdserve.engine import messages
from pdserve.engine.cache.prefix_cache import Swap
from pdserve.engine.distributed.blocks import Blocks
from pdserve.engine.mailbox import Mailbox
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle

log = logging.getLogger(__name__)


class Transfers:
    def __init__(self, lifecycle: SequenceLifecycle, mailbox: Mailbox, blocks: Blocks) -> None:
        self.bytes_received = 0
        self._lifecycle = lifecycle
        self._mailbox = mailbox
        self._blocks = blocks
        self._reads: defaultdict[int, set[Future[Transfer]]] = defaultdict(set)

    def read(self, read: messages.Read) -> None:
        target = self._lifecycle.begin_read(read)
        if target is not None:
            future = self._blocks.read(read.card, read.key, read.blocks, target)
            self._reads[read.id].add(future)
            self._mailbox.when_done(future, partial(self._read_done, read))

    def abandon_reads(self, sequence_id: int) -> None:
        """Drops the reads that have not started. The others still end through `_read_done`."""
        for future in self._reads.get(sequence_id, ()):
            future.cancel()

    def connect(self, connect: messages.Connect) -> None:
        def done(future: Future[str]) -> None:
            if error := future.exception():
                outcome = messages.ReadDone(connect.id, error=str(error))
            else:
                outcome = messages.ReadDone(connect.id, path=future.result())
            self._lifecycle.events.append(outcome)

        self._mailbox.when_done(self._blocks.connect(connect.card), done)

    def catch_up(self) -> None:
        """Applies the lifecycle's grants and starts its swaps.

        This must run before the lifecycle's events are sent, and before a freed block is written again.
        """
        lifecycle = self._lifecycle
        for key, blocks in lifecycle.grants:
            if blocks is None:
                self._blocks.revoke(key)
            else:
                self._blocks.grant(key, blocks)
        lifecycle.grants.clear()
        for swap in lifecycle.cache.prefix_cache.swaps:
            future = self._blocks.swap(swap.to_host, swap.blocks, swap.slots)
            self._mailbox.when_done(future, partial(self._swap_done, swap))
        lifecycle.cache.prefix_cache.swaps.clear()

    def _read_done(self, read: messages.Read, future: Future[Transfer]) -> None:
        self._reads[read.id].remove(future)
        if not self._reads[read.id]:
            del self._reads[read.id]
        if future.cancelled():
            outcome = messages.ReadDone(read.reply_to, error="abandoned")
        elif error := future.exception():
            outcome = messages.ReadDone(read.reply_to, error=str(error) or "failed")
        else:
            transfer = future.result()
            self.bytes_received += transfer.size_bytes
            outcome = messages.ReadDone(
                read.reply_to, path=transfer.path, size_bytes=transfer.size_bytes, duration_s=transfer.duration_s
            )
        self._lifecycle.events.append(outcome)
        self._lifecycle.end_read(read.id)

    def _swap_done(self, swap: Swap, future: Future[None]) -> None:
        if error := future.exception():
            log.warning("a copy to or from the host tier failed: %s", error)
        self._lifecycle.swapped(swap, error is None)
