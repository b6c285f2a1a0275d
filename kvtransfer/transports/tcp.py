"""TCP: the borrower names a loan and its blocks, and the lender sends them.

The answer is a message, then the blocks in slices. After each slice one byte says whether the loan still stood.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from kvtransfer.card import Card
from kvtransfer.channel import Channel
from kvtransfer.errors import NotLentError
from kvtransfer.pool import HostPool, Pool, flat
from kvtransfer.transports.base import Lending, Link, Transport

_SLICE_BYTES = 8 << 20
_SLICE_BLOCKS = 512  # one system call takes at most 1,024 buffers
_BORROWER_PATIENCE_S = 30.0  # a slow borrower costs the lender only a thread
_STOOD, _REVOKED = b"\1", b"\0"


class TcpTransport(Transport):
    path = "tcp"
    protocol = "tcp"

    def __init__(self, lending: Lending) -> None:
        self._pool = lending.pool
        self._loans = lending.loans

    @classmethod
    def describe(cls) -> str:
        return "available: between any pools"

    def serve(self, channel: Channel) -> None:
        channel.patience_s = _BORROWER_PATIENCE_S
        stream = _BlockStream(channel, self._pool)
        while channel.wait():
            request = channel.receive()
            try:
                stands = self._loans.claim(bytes.fromhex(request["key"]), request["blocks"])
            except NotLentError as error:
                channel.send({"refusal": str(error)})
            else:
                channel.send({})
                stream.send(request["blocks"], stands)

    def open(self, channel: Channel, lender: Card) -> Link:
        return _TcpLink(channel, self._pool)


class _TcpLink(Link):
    def __init__(self, channel: Channel, pool: Pool) -> None:
        super().__init__(channel)
        self._stream = _BlockStream(channel, pool)

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int]) -> float:
        started = time.perf_counter()
        self.channel.send({"key": key.hex(), "blocks": source})
        if refusal := self.channel.receive().get("refusal"):
            raise NotLentError(refusal)
        self._stream.receive(target)
        return time.perf_counter() - started


class _BlockStream:
    """A host pool's blocks go straight to and from the socket; any other pool's go through a staging buffer."""

    def __init__(self, channel: Channel, pool: Pool) -> None:
        self._channel = channel
        self._pool = pool
        self._in_place = flat(pool.array) if isinstance(pool, HostPool) else None
        self._slice_blocks = max(1, min(_SLICE_BYTES // pool.block_bytes, _SLICE_BLOCKS))

    def send(self, blocks: Sequence[int], stands: Callable[[], bool]) -> None:
        for part, views in self._slices(blocks):
            if self._in_place is None:
                self._pool.read(part, views[0])
            unsent_bytes = self._channel.send_views(views, stands)
            if not stands():
                # The blocks may be someone else's by now. Zeros complete the slice, which keeps the connection.
                self._channel.send_bytes(bytes(unsent_bytes) + _REVOKED)
                return
            self._channel.send_bytes(_STOOD)

    def receive(self, blocks: Sequence[int]) -> None:
        verdict = memoryview(bytearray(1))
        for part, views in self._slices(blocks):
            self._channel.receive_views([*views, verdict])
            if verdict != _STOOD:
                raise NotLentError("the loan was revoked during the read")
            if self._in_place is None:
                self._pool.write(part, views[0])

    def _slices(self, blocks: Sequence[int]) -> Iterator[tuple[Sequence[int], list[memoryview]]]:
        block_bytes = self._pool.block_bytes
        for start in range(0, len(blocks), self._slice_blocks):
            part = blocks[start : start + self._slice_blocks]
            if self._in_place is None:
                yield part, [self._staging[: len(part) * block_bytes]]
            else:
                yield part, [self._in_place[block * block_bytes : (block + 1) * block_bytes] for block in part]

    @cached_property
    def _staging(self) -> memoryview:
        return flat(self._pool.host_rows(self._slice_blocks))
