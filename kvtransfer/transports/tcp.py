"""TCP: the borrower names a loan, its blocks and the part of each that it wants, and the lender sends them.

The answer is a message, then the blocks in slices. After each slice one byte says whether the loan still stood.
"""

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from kvtransfer.card import Card
from kvtransfer.channel import Channel
from kvtransfer.errors import NotLentError, TransferError
from kvtransfer.heads import Span
from kvtransfer.pool import HostPool, Pool, flat
from kvtransfer.transports.base import Lending, Link, Transport

_SLICE_BYTES = 8 << 20
_SLICE_BLOCKS = 512  # one system call takes at most 1,024 buffers
_BORROWER_PATIENCE_S = 30.0  # a slow borrower costs the lender only a thread
_STOOD = b"\1"
_REVOKED = b"\0"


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
            start, stop = map(operator.index, request["part"])
            if not 0 <= start < stop <= self._pool.block_bytes:
                raise TransferError(f"the borrower asked for bytes {start} to {stop} of a block")
            try:
                stands = self._loans.claim(bytes.fromhex(request["key"]), request["blocks"])
            except NotLentError as error:
                channel.send({"refusal": str(error)})
            else:
                channel.send({})
                stream.send(request["blocks"], slice(start, stop), stands)

    def open(self, channel: Channel, lender: Card) -> Link:
        return _TcpLink(channel, self._pool)


class _TcpLink(Link):
    def __init__(self, channel: Channel, pool: Pool) -> None:
        super().__init__(channel)
        self._stream = _BlockStream(channel, pool)

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> float:
        started = time.perf_counter()
        self.channel.send({"key": key.hex(), "blocks": source, "part": [span.source.start, span.source.stop]})
        if refusal := self.channel.receive().get("refusal"):
            raise NotLentError(refusal)
        self._stream.receive(target, span.target)
        return time.perf_counter() - started


class _BlockStream:
    """A host pool's blocks go straight to and from the socket; any other pool's go through a staging buffer."""

    def __init__(self, channel: Channel, pool: Pool) -> None:
        self._channel = channel
        self._pool = pool
        self._in_place = flat(pool.array) if isinstance(pool, HostPool) else None

    def send(self, blocks: Sequence[int], part: slice, stands: Callable[[], bool]) -> None:
        for some, views in self._slices(blocks, part):
            if self._in_place is None and self._is_whole(part):
                self._pool.read(some, views[0])
            elif self._in_place is None:
                self._pool.read_part(some, part, views[0])
            unsent_bytes = self._channel.send_views(views, stands)
            if not stands():
                # The blocks may be someone else's by now. Zeros complete the slice, which keeps the connection.
                self._channel.send_bytes(bytes(unsent_bytes) + _REVOKED)
                return
            self._channel.send_bytes(_STOOD)

    def receive(self, blocks: Sequence[int], part: slice) -> None:
        verdict = memoryview(bytearray(1))
        for some, views in self._slices(blocks, part):
            self._channel.receive_views([*views, verdict])
            if verdict != _STOOD:
                raise NotLentError("the loan was revoked during the read")
            if self._in_place is None and self._is_whole(part):
                self._pool.write(some, views[0])
            elif self._in_place is None:
                self._pool.write_part(some, part, views[0])

    def _is_whole(self, part: slice) -> bool:
        return bool(part.stop - part.start == self._pool.block_bytes)

    def _slices(self, blocks: Sequence[int], part: slice) -> Iterator[tuple[Sequence[int], list[memoryview]]]:
        """Both sides cut at the same places, although their blocks may differ in size."""
        block_bytes = self._pool.block_bytes
        part_bytes = part.stop - part.start
        count = max(1, min(_SLICE_BYTES // part_bytes, _SLICE_BLOCKS))
        for first in range(0, len(blocks), count):
            some = blocks[first : first + count]
            if self._in_place is None:
                yield some, [self._staging[: len(some) * part_bytes]]
            else:
                starts = (block * block_bytes + part.start for block in some)
                yield some, [self._in_place[start : start + part_bytes] for start in starts]

    @cached_property
    def _staging(self) -> memoryview:
        return flat(self._pool.host_rows(min(-(-_SLICE_BYTES // self._pool.block_bytes), _SLICE_BLOCKS)))
