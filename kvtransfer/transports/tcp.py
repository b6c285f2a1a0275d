"""TCP: the borrower names a loan, its blocks and the part of each that it wants, and the lender sends them.

The answer is a message, then the blocks in slices. After each slice one byte says whether the loan was still valid.
"""

import math
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from kvtransfer.card import Card
from kvtransfer.channel import Channel
from kvtransfer.errors import NotLentError, TransferError
from kvtransfer.heads import Span
from kvtransfer.pool import HostPool, Pool, flat
from kvtransfer.transports.base import Link, Transport, TransportContext

_SLICE_BYTES = 8 << 20
_SLICE_BLOCKS = 512  # One system call takes at most 1,024 buffers.
_BORROWER_STALL_S = 30.0  # This can be long, because a slow borrower costs the lender only a thread.
_VALID = b"\1"
_REVOKED = b"\0"


class TcpTransport(Transport):
    path = "tcp"
    protocol = "tcp"

    def __init__(self, context: TransportContext) -> None:
        self._pool = context.pool
        self._loans = context.loans

    @classmethod
    def describe(cls) -> str:
        return "available: between any pools"

    def serve(self, channel: Channel) -> None:
        channel.stall_timeout_s = _BORROWER_STALL_S
        stream = _BlockStream(channel, self._pool)
        while channel.wait():
            request = channel.receive()
            start, stop = map(operator.index, request["part"])
            if not 0 <= start < stop <= self._pool.block_bytes:
                raise TransferError(f"the borrower asked for bytes {start} to {stop} of a block")
            try:
                loan_is_valid = self._loans.claim(bytes.fromhex(request["key"]), request["blocks"])
            except NotLentError as error:
                channel.send({"refusal": str(error)})
            else:
                channel.send({})
                stream.send(request["blocks"], slice(start, stop), loan_is_valid)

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
        self._host_memory = flat(pool.array) if isinstance(pool, HostPool) else None

    def send(self, blocks: Sequence[int], part: slice, loan_is_valid: Callable[[], bool]) -> None:
        for slice_blocks, views in self._slices(blocks, part):
            if self._host_memory is None:
                self._read_from_pool(slice_blocks, part, views[0])
            unsent_bytes = self._channel.send_views(views, loan_is_valid)
            if not loan_is_valid():
                # The blocks may be someone else's by now. Zeros complete the slice, which keeps the connection.
                self._channel.send_bytes(bytes(unsent_bytes) + _REVOKED)
                return
            self._channel.send_bytes(_VALID)

    def receive(self, blocks: Sequence[int], part: slice) -> None:
        status = memoryview(bytearray(1))
        for slice_blocks, views in self._slices(blocks, part):
            self._channel.receive_views([*views, status])
            if status != _VALID:
                raise NotLentError("the loan was revoked during the read")
            if self._host_memory is None:
                self._write_to_pool(slice_blocks, part, views[0])

    def _read_from_pool(self, blocks: Sequence[int], part: slice, out: memoryview) -> None:
        if self._is_whole(part):
            self._pool.read(blocks, out)
        else:
            self._pool.read_part(blocks, part, out)

    def _write_to_pool(self, blocks: Sequence[int], part: slice, data: memoryview) -> None:
        if self._is_whole(part):
            self._pool.write(blocks, data)
        else:
            self._pool.write_part(blocks, part, data)

    def _is_whole(self, part: slice) -> bool:
        return bool(part.stop - part.start == self._pool.block_bytes)

    def _slices(self, blocks: Sequence[int], part: slice) -> Iterator[tuple[Sequence[int], list[memoryview]]]:
        """Yields each slice's blocks and the buffers that hold its bytes.

        The cuts depend only on the size of `part`, so both sides agree on them even if their blocks differ in size.
        """
        block_bytes = self._pool.block_bytes
        part_bytes = part.stop - part.start
        blocks_per_slice = max(1, min(_SLICE_BYTES // part_bytes, _SLICE_BLOCKS))
        for first in range(0, len(blocks), blocks_per_slice):
            slice_blocks = blocks[first : first + blocks_per_slice]
            if self._host_memory is None:
                yield slice_blocks, [self._staging[: len(slice_blocks) * part_bytes]]
            else:
                starts = (block * block_bytes + part.start for block in slice_blocks)
                yield slice_blocks, [self._host_memory[start : start + part_bytes] for start in starts]

    @cached_property
    def _staging(self) -> memoryview:
        num_blocks = min(math.ceil(_SLICE_BYTES / self._pool.block_bytes), _SLICE_BLOCKS)
        return flat(self._pool.host_rows(num_blocks))
