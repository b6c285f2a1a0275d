"""The lender's side of `Borrow`: has the engine compute a prompt, announces its blocks, and confirms the loan."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

from pdserve.common.runtime.tracing import Span
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Context
from pdserve.common.wire.conversation import Conversation, PeerLostError, converse
from pdserve.engine import messages as m
from pdserve.engine.client import EngineClient

log = logging.getLogger(__name__)

# Gets a prefix from the node that holds it. The decode role has the means, and the node passes them in.
FetchPrefix = Callable[[m.WantsLoan, list[int], pb.Peer, str, bytes], Coroutine[Any, Any, object]]


class Lender:
    def __init__(self, engine: EngineClient, fetch_prefix: FetchPrefix) -> None:
        self._engine = engine
        self._fetch_prefix = fetch_prefix
        self._fingerprint = engine.ready.fingerprint.digest()

    async def lend(self, context: Context) -> None:
        """Serves one loan. However the call ends, a silent borrower included, the loan ends with it."""
        async with converse(context, pb.LenderMessage(), self._engine.is_on_time) as talk:
            try:
                request = (await talk.next()).request
                tokens = list(request.tokens)
                ending = self._refuse(request, tokens) or await self._serve(talk, request, tokens)
                talk.outbox.put_nowait(ending)
                while True:  # The borrower hangs up once it has the last message.
                    await talk.next()
            except PeerLostError as error:
                log.debug("a borrower left: %s", error)

    def _refuse(self, request: pb.LoanRequest, tokens: list[int]) -> pb.LenderMessage | None:
        if request.fingerprint != self._fingerprint:
            return pb.LenderMessage(refusal="its fingerprint differs")
        if request.start % self._engine.ready.fingerprint.block_size or request.start > len(tokens):
            return pb.LenderMessage(refusal="a loan must start at the edge of one of its blocks")
        if not 0 <= request.gap_target_s <= m.MAX_GAP_TARGET_S:
            return pb.LenderMessage(refusal="gap_target_s is out of range")
        if not math.isfinite(request.due_in_s):
            return pb.LenderMessage(refusal="due_in_s is out of range")
        problem = self._engine.problem_with(tokens, len(tokens))
        return pb.LenderMessage(refusal=problem) if problem else None

    async def _serve(self, talk: Conversation, request: pb.LoanRequest, tokens: list[int]) -> pb.LenderMessage:
        engine = self._engine
        key = secrets.token_bytes(16)
        purpose = m.Purpose.PREFILL if request.compute else m.Purpose.SHARE
        fetches = request.compute and request.HasField("holder")
        fetching: asyncio.Task[object] | None = None
        span = Span("lend", request.traceparent)
        with engine.sequence(talk.inbox.put_nowait) as loan:
            order = m.Submit(loan, purpose, tokens, len(tokens), lend_from=request.start, loan_key=key)
            order.borrow_min_tokens = 0 if fetches else None
            order.gap_target_s = request.gap_target_s
            order.salt = request.salt
            order.tenant = request.tenant
            order.priority = request.priority
            if request.compute and request.HasField("due_in_s"):
                order.deadline_s = time.monotonic() + request.due_in_s
            engine.send(order)
            talk.outbox.put_nowait(pb.LenderMessage(grant=pb.Grant(card=engine.ready.card, key=key)))
            try:
                while True:
                    match await talk.next():
                        case m.WantsLoan() as wanted:
                            fetch = self._fetch_prefix(wanted, tokens, request.holder, span.traceparent, request.salt)
                            fetching = asyncio.create_task(fetch)
                        case m.Lendable(blocks=blocks, end=end, last=last):
                            talk.outbox.put_nowait(pb.LenderMessage(chunk=pb.Chunk(blocks=blocks, end=end, last=last)))
                        case pb.BorrowerMessage(finished_reading=True):
                            engine.send(m.Confirm(loan))
                        case m.Confirmed(end=end, tokens_hash=tokens_hash, cached=cached):
                            confirmation = pb.Confirmation(end=end, tokens_hash=tokens_hash, cached=cached)
                            return pb.LenderMessage(confirmation=confirmation)
                        case m.Refused(reason=reason):
                            return pb.LenderMessage(refusal=reason)
            finally:
                span.end()
                if fetching:
                    fetching.cancel()
