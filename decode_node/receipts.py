"""Keeps a node from running far ahead of a router that is short of CPU time.

gRPC would buffer thousands of steps, and a new stream's first token would wait behind all of them. Tokens that wait on
the node instead go in one message, which the router takes in a fraction of the time.
"""

import asyncio
import time

from pdserve.common.wire import node_pb2 as pb

_MESSAGES_PER_RECEIPT = 8
_MAX_LAG_S = 0.1


class Receipts:
    def __init__(self) -> None:
        self._received = asyncio.Event()
        self._received.set()
        self._asked_at = 0.0
        self._messages_since = 0

    def ask_if_due(self, progress: pb.Progress) -> None:
        self._messages_since += 1
        if self._messages_since >= _MESSAGES_PER_RECEIPT and self._received.is_set():
            progress.wants_receipt = True
            self._messages_since = 0
            self._asked_at = time.monotonic()
            self._received.clear()

    def receive(self) -> None:
        self._received.set()

    async def wait_if_overdue(self) -> None:
        if time.monotonic() - self._asked_at > _MAX_LAG_S:
            await self._received.wait()
