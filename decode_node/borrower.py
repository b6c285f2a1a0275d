"""The borrower's side of `Borrow`: reads each chunk as it is announced, and trusts the KV only once confirmed."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from pdserve.common.arithmetic import ceil_div
from pdserve.common.hashing import hash_tokens
from pdserve.common.runtime.tracing import Span
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import describe
from pdserve.common.wire.conversation import Conversation, PeerLostError, converse
from pdserve.decode_node.lenders import Lenders
from pdserve.engine import messages as m
from pdserve.engine.client import EngineClient

log = logging.getLogger(__name__)


class LoanError(Exception):
    pass


class Borrower:
    def __init__(self, engine: EngineClient, lenders: Lenders) -> None:
        self._engine = engine
        self._lenders = lenders
        self._fingerprint = engine.ready.fingerprint.digest()
        self._block_size = engine.ready.fingerprint.block_size
        self._lookahead = engine.ready.lookahead

    async def borrow(
        self,
        wanted: m.WantsLoan,
        tokens: list[int],
        lender: pb.Peer,
        traceparent: str,
        salt: bytes,
        *,
        compute: bool = False,
        gap_target_s: float = 0.0,
        tenant: int = 0,
        priority: int = 0,
        deadline_s: float | None = None,
        holder: pb.Peer | None = None,
        on_first_chunk: Callable[[], None] = lambda: None,
    ) -> pb.Notice:
        """Fills the blocks that the engine has reserved. If that fails, the engine computes the KV in them."""
        span = Span("borrow", traceparent)
        request = pb.LoanRequest(
            traceparent=span.traceparent,
            fingerprint=self._fingerprint,
            tokens=tokens[: wanted.end + self._lookahead],
            start=wanted.start,
            compute=compute,
            gap_target_s=gap_target_s,
            holder=holder,
            salt=salt,
            tenant=tenant,
            priority=priority,
            due_in_s=None if deadline_s is None else deadline_s - time.monotonic(),
        )
        outcome = pb.Notice(kind=pb.Notice.BORROWED)
        try:
            async with self._open(lender, request) as (talk, grant):
                end = await self._read_chunks(talk, grant, wanted, outcome, on_first_chunk)
                self._engine.send(
                    m.EndBorrow(wanted.id, end, await self._confirm(talk, tokens[: end + self._lookahead]))
                )
        except Exception as error:  # Whatever went wrong, the sequence must go on.
            self._engine.send(m.EndBorrow(wanted.id, 0))
            outcome.detail = describe(error)
            foreseen = isinstance(error, PeerLostError | LoanError)
            log.warning(
                "a loan from %s failed, so this node computes the KV: %s", lender.id, error, exc_info=not foreseen
            )
        finally:
            span.annotate(
                {"pdserve.lender": lender.id, "pdserve.path": outcome.path, "pdserve.bytes": outcome.size_bytes}
            )
            span.end()
        self._lenders.note_loan(lender, outcome)
        return outcome

    async def prove_path(self, lender: pb.Peer) -> str:
        """Moves checked bytes from a peer's pool. Raises `LoanError` or `PeerLostError` if no allowed path works."""
        async with self._open(lender, pb.LoanRequest(fingerprint=self._fingerprint, tokens=[0])) as (talk, grant):
            with self._engine.listen(talk.inbox.put_nowait) as reply_to:
                self._engine.send(m.Connect(reply_to, grant.card))
                while not isinstance(done := await _next(talk), m.ReadDone):
                    pass
            self._lenders.note_path(lender, done.path)
            return done.path

    @contextlib.asynccontextmanager
    async def _open(self, lender: pb.Peer, request: pb.LoanRequest) -> AsyncIterator[tuple[Conversation, pb.Grant]]:
        async with self._lenders.channel_to(lender) as channel:
            call = channel.call("Borrow")
            try:
                async with converse(call, pb.BorrowerMessage(), self._engine.is_on_time) as talk:
                    talk.outbox.put_nowait(pb.BorrowerMessage(request=request))
                    opening = await _next(talk)
                    assert isinstance(opening, pb.LenderMessage)
                    yield talk, opening.grant
            finally:
                call.cancel()

    async def _read_chunks(
        self, talk: Conversation, grant: pb.Grant, wanted: m.WantsLoan, outcome: pb.Notice, on_first: Callable[[], None]
    ) -> int:
        """Returns the position up to which KV has arrived."""
        first = next_block = wanted.start // self._block_size
        end = 0
        reading = 0
        announced_all = False
        with self._engine.listen(talk.inbox.put_nowait) as reply_to:
            while reading or not announced_all:
                message = await _next(talk)
                if isinstance(message, m.ReadDone):
                    reading -= 1
                    outcome.path = message.path
                    outcome.size_bytes += message.size_bytes
                    outcome.duration_s += message.duration_s
                    continue
                blocks = list(message.chunk.blocks)
                end = message.chunk.end
                announced_all = message.chunk.last
                if end > wanted.end or next_block + len(blocks) != max(first, ceil_div(end, self._block_size)):
                    raise LoanError("it announced blocks that do not match their token count")
                if blocks:
                    self._engine.send(m.Read(wanted.id, grant.card, grant.key, blocks, next_block, reply_to))
                    if next_block == first:
                        on_first()
                    next_block += len(blocks)
                    reading += 1
        return end

    async def _confirm(self, talk: Conversation, tokens: list[int]) -> int:
        """Shared memory and RDMA read whatever is there, so only the lender's word shows that it was still ours.

        Returns how much of it the lender had cached.
        """
        talk.outbox.put_nowait(pb.BorrowerMessage(finished_reading=True))
        answer = await _next(talk)
        end = len(tokens) - self._lookahead
        cached = answer.confirmation.cached if isinstance(answer, pb.LenderMessage) else 0
        expected = pb.Confirmation(end=end, tokens_hash=hash_tokens(tokens), cached=cached)
        if answer != pb.LenderMessage(confirmation=expected):
            raise LoanError("it confirmed other tokens than were read")
        return min(cached, end)


async def _next(talk: Conversation) -> pb.LenderMessage | m.ReadDone:
    message: pb.LenderMessage | m.ReadDone = await talk.next()
    if isinstance(message, m.ReadDone):
        if message.error:
            raise LoanError(message.error)
    elif message.HasField("refusal"):
        raise LoanError(f"it refused: {message.refusal}")
    return message
