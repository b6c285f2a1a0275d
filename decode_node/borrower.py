"""The borrower's side of `Borrow`: reads each chunk as it is announced, and trusts the KV only once it is confirmed."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from pdserve.common.arithmetic import ceil_div
from pdserve.common.prompt import Prompt
from pdserve.common.runtime.tracing import Span
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import describe
from pdserve.common.wire.conversation import Conversation, PeerLostError, converse
from pdserve.common.wire.prompt import write_prompt
from pdserve.decode_node.lenders import Lenders
from pdserve.engine import messages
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
        self._has_full = engine.ready.cache_shape.has_full

    async def borrow(
        self,
        request: messages.Submit,
        wanted: messages.WantsLoan,
        lender: pb.Peer,
        traceparent: str,
        *,
        compute: bool = False,
        holder: pb.Peer | None = None,
        on_first_chunk: Callable[[], None] = lambda: None,
    ) -> pb.Notice:
        """Fills the blocks that the engine has reserved. If that fails, the engine computes the KV in them.

        With `compute`, the lender prefills what it lacks, after fetching any prefix from `holder`.
        """
        span = Span("borrow", traceparent)
        loan_request = pb.LoanRequest(
            traceparent=span.traceparent,
            fingerprint=self._fingerprint,
            prompt=write_prompt(self._prompt_until(request, wanted.end)),
            start=wanted.start,
            compute=compute,
            holder=holder,
            shared_tokens=request.shared_tokens,
            itl_target_s=request.itl_target_s,
            tenant=request.tenant,
            priority=request.priority,
            due_in_s=None if request.deadline_s is None else request.deadline_s - time.monotonic(),
        )
        outcome = pb.Notice(kind=pb.Notice.BORROWED)
        try:
            async with self._open(lender, loan_request) as (conversation, grant):
                end = await self._read_chunks(conversation, grant, wanted, outcome, on_first_chunk)
                cached = await self._confirm(conversation, self._prompt_until(request, end))
                self._engine.send(messages.EndBorrow(wanted.id, confirmed=end, cached=cached))
                outcome.tokens = max(0, end - wanted.start)
        except Exception as error:  # Whatever went wrong, the sequence must go on.
            self._engine.send(messages.EndBorrow(wanted.id, confirmed=0))
            outcome.detail = describe(error)
            is_expected = isinstance(error, PeerLostError | LoanError)
            log.warning(
                "a loan from %s failed, so this node computes the KV: %s", lender.id, error, exc_info=not is_expected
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
        loan_request = pb.LoanRequest(fingerprint=self._fingerprint, prompt=write_prompt(Prompt([0])))
        async with self._open(lender, loan_request) as (conversation, grant):
            with self._engine.listen(conversation.inbox.put_nowait) as reply_to:
                self._engine.send(messages.Connect(reply_to, grant.card))
                message = await _next_message(conversation)
                while not isinstance(message, messages.ReadDone):
                    message = await _next_message(conversation)
            self._lenders.note_path(lender, message.path)
            return message.path

    def _prompt_until(self, request: messages.Submit, end: int) -> Prompt:
        """Returns the part of the prompt that the KV below `end` depends on."""
        return request.prompt.prefix(end + self._lookahead)

    @contextlib.asynccontextmanager
    async def _open(
        self, lender: pb.Peer, loan_request: pb.LoanRequest
    ) -> AsyncIterator[tuple[Conversation, pb.Grant]]:
        async with self._lenders.channel_to(lender) as channel:
            call = channel.call("Borrow")
            try:
                async with converse(call, pb.BorrowerMessage(), self._engine.is_on_time) as conversation:
                    conversation.outbox.put_nowait(pb.BorrowerMessage(request=loan_request))
                    opening = await _next_message(conversation)
                    assert isinstance(opening, pb.LenderMessage)
                    yield conversation, opening.grant
            finally:
                call.cancel()

    async def _read_chunks(
        self,
        conversation: Conversation,
        grant: pb.Grant,
        wanted: messages.WantsLoan,
        outcome: pb.Notice,
        on_first_chunk: Callable[[], None],
    ) -> int:
        """Returns the position up to which KV has arrived, and adds the transfers' sizes to `outcome`."""
        first_block = wanted.start // self._block_size
        next_block = first_block
        end = 0
        reads_in_flight = 0
        has_last_chunk = False
        with self._engine.listen(conversation.inbox.put_nowait) as reply_to:
            while reads_in_flight or not has_last_chunk:
                message = await _next_message(conversation)
                if isinstance(message, messages.ReadDone):
                    reads_in_flight -= 1
                    outcome.path = message.path
                    outcome.size_bytes += message.size_bytes
                    outcome.duration_s += message.duration_s
                    continue
                chunk = message.chunk
                end = chunk.end
                has_last_chunk = chunk.last
                end_block = max(first_block, ceil_div(end, self._block_size)) if self._has_full else first_block
                if end > wanted.end or next_block + len(chunk.blocks) != end_block:
                    raise LoanError("it announced blocks that do not match their token count")
                read = partial(messages.Read, wanted.id, grant.card, grant.key, first=next_block, reply_to=reply_to)
                reads = [read(list(chunk.blocks))] if chunk.blocks else []
                if chunk.last and chunk.recent_blocks and end > wanted.start:
                    reads.append(read(list(chunk.recent_blocks), recent_end=end))
                for each in reads:
                    self._engine.send(each)
                if reads and next_block == first_block:
                    on_first_chunk()
                next_block = end_block
                reads_in_flight += len(reads)
        return end

    async def _confirm(self, conversation: Conversation, prompt: Prompt) -> int:
        """Has the lender vouch for what was read, and returns how many of those tokens it had cached.

        Shared memory and RDMA read whatever is there, so only the lender knows whether it was still our KV.
        """
        conversation.outbox.put_nowait(pb.BorrowerMessage(finished_reading=True))
        answer = await _next_message(conversation)
        end = len(prompt.tokens) - self._lookahead
        cached = answer.confirmation.cached if isinstance(answer, pb.LenderMessage) else 0
        expected = pb.Confirmation(end=end, prompt_hash=prompt.digest(), cached=cached)
        if answer != pb.LenderMessage(confirmation=expected):
            raise LoanError("it confirmed other tokens than were read")
        return min(cached, end)


async def _next_message(conversation: Conversation) -> pb.LenderMessage | messages.ReadDone:
    """Waits for the lender or for a read. Raises `LoanError` on a refusal or a failed read."""
    message: pb.LenderMessage | messages.ReadDone = await conversation.next()
    if isinstance(message, messages.ReadDone):
        if message.error:
            raise LoanError(message.error)
    elif message.HasField("refusal"):
        raise LoanError(f"it refused: {message.refusal}")
    return message
