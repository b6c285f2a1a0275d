"""The lender's side of `Borrow`: has the engine compute a prompt, announces its blocks, and confirms the loan."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

from pdserve.common.prompt import Prompt
from pdserve.common.runtime.tracing import Span
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Context
from pdserve.common.wire.conversation import Conversation, PeerLostError, converse
from pdserve.common.wire.prompt import read_prompt
from pdserve.engine import messages
from pdserve.engine.client import EngineClient, FetchMedia

log = logging.getLogger(__name__)

# Borrows a prefix from the node that holds it. The decode role has that code, and the roles do not import each other.
FetchPrefix = Callable[[messages.Submit, messages.WantsLoan, pb.Peer, str], Coroutine[Any, Any, object]]


class Lender:
    def __init__(self, engine: EngineClient, fetch_prefix: FetchPrefix, fetch_media: FetchMedia) -> None:
        self._engine = engine
        self._fetch_prefix = fetch_prefix
        self._fetch_media = fetch_media
        self._fingerprint = engine.ready.fingerprint.digest()

    async def lend(self, context: Context) -> None:
        """Serves one loan. The loan ends when the call does, for any reason, a silent borrower included."""
        async with converse(context, pb.LenderMessage(), self._engine.is_on_time) as conversation:
            try:
                loan_request = (await conversation.next()).request
                prompt = read_prompt(loan_request.prompt)
                if problem := self._problem_with(loan_request, prompt):
                    last_message = pb.LenderMessage(refusal=problem)
                else:
                    last_message = await self._serve(conversation, loan_request, prompt)
                conversation.outbox.put_nowait(last_message)
                while True:  # The borrower hangs up once it has the last message.
                    await conversation.next()
            except PeerLostError as error:
                log.debug("a borrower left: %s", error)

    def _problem_with(self, loan_request: pb.LoanRequest, prompt: Prompt) -> str | None:
        if loan_request.fingerprint != self._fingerprint:
            return "its fingerprint differs"
        if loan_request.start % self._engine.ready.fingerprint.block_size or loan_request.start > len(prompt.tokens):
            return "a loan must start at the edge of one of its blocks"
        if not 0 <= loan_request.itl_target_s <= messages.MAX_ITL_TARGET_S:
            return "itl_target_s is out of range"
        if not math.isfinite(loan_request.due_in_s):
            return "due_in_s is out of range"
        length = len(prompt.tokens)
        return self._engine.problem_with(prompt.tokens, length) or self._engine.problem_with_media(prompt, length)

    async def _serve(
        self, conversation: Conversation, loan_request: pb.LoanRequest, prompt: Prompt
    ) -> pb.LenderMessage:
        """Passes messages between the engine and the borrower. Returns the confirmation or the refusal."""
        engine = self._engine
        fetches: list[asyncio.Task[object]] = []
        span = Span("lend", loan_request.traceparent)
        with engine.sequence(conversation.inbox.put_nowait) as loan_id:
            request = _make_submit(loan_id, loan_request, prompt)
            engine.send(request)
            grant = pb.Grant(card=engine.ready.card, key=request.loan_key)
            conversation.outbox.put_nowait(pb.LenderMessage(grant=grant))
            try:
                while True:
                    match await conversation.next():
                        case messages.WantsLoan() as wanted:
                            fetch = self._fetch_prefix(request, wanted, loan_request.holder, span.traceparent)
                            fetches.append(asyncio.create_task(fetch))
                        case messages.WantsMedia() as wanted_media:
                            fetches.append(asyncio.create_task(self._fetch_media(prompt.media_source, wanted_media)))
                        case messages.Lendable(blocks=blocks, end=end, last=last, recent_blocks=recent_blocks):
                            chunk = pb.Chunk(blocks=blocks, end=end, last=last, recent_blocks=recent_blocks)
                            conversation.outbox.put_nowait(pb.LenderMessage(chunk=chunk))
                        case pb.BorrowerMessage(finished_reading=True):
                            engine.send(messages.Confirm(loan_id))
                        case messages.Confirmed(end=end, prompt_hash=prompt_hash, cached=cached):
                            confirmation = pb.Confirmation(end=end, prompt_hash=prompt_hash, cached=cached)
                            return pb.LenderMessage(confirmation=confirmation)
                        case messages.Refused(reason=reason):
                            return pb.LenderMessage(refusal=reason)
            finally:
                span.end()
                for fetching in fetches:
                    fetching.cancel()


def _make_submit(loan_id: int, loan_request: pb.LoanRequest, prompt: Prompt) -> messages.Submit:
    has_holder = loan_request.compute and loan_request.HasField("holder")
    has_deadline = loan_request.compute and loan_request.HasField("due_in_s")
    return messages.Submit(
        loan_id,
        messages.Purpose.PREFILL if loan_request.compute else messages.Purpose.SHARE,
        prompt,
        prompt_len=len(prompt.tokens),
        borrow_min_tokens=0 if has_holder else None,
        lend_from=loan_request.start,
        loan_key=secrets.token_bytes(16),
        shared_tokens=loan_request.shared_tokens,
        tenant=loan_request.tenant,
        priority=loan_request.priority,
        itl_target_s=loan_request.itl_target_s,
        deadline_s=time.monotonic() + loan_request.due_in_s if has_deadline else None,
    )
