"""One router's `Generate` call: starts and stops its sequences, and streams their tokens a step at a time."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from pdserve.common.runtime.tasks import first_of
from pdserve.common.runtime.tracing import Span
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Context
from pdserve.decode_node.borrower import Borrower
from pdserve.decode_node.receipts import Receipts
from pdserve.decode_node.submit import problem_with, read_order
from pdserve.decode_node.unsent import Unsent
from pdserve.engine import messages as m
from pdserve.engine.client import EngineClient

log = logging.getLogger(__name__)

# News of a phase can wait, and sending it at once would hold up the loan that it is about.
_NOTICE_DELAY_S = 0.004


@dataclass
class _Attempt:
    start: pb.Start
    tokens: list[int]
    deadline_s: float | None
    span: Span
    began: float = field(default_factory=time.monotonic)
    sequence: int = 0
    cleanup: ExitStack = field(default_factory=ExitStack)


class Session:
    def __init__(self, engine: EngineClient, borrower: Borrower) -> None:
        self._engine = engine
        self._borrower = borrower
        self._attempts: dict[int, _Attempt] = {}
        self._unsent = Unsent()
        self._receipts = Receipts()
        self._has_unsent = asyncio.Event()
        self._overflowed = asyncio.Event()

    async def serve(self, orders: AsyncIterator[pb.Orders], context: Context) -> None:
        try:
            await first_of(self._obey(orders), self._write(context), self._overflowed.wait())
        finally:
            self._close_all()

    async def _obey(self, stream: AsyncIterator[pb.Orders]) -> None:
        async for orders in stream:
            for start in orders.starts:
                self._start(start)
            for release in orders.releases:
                self._release(release)
            for attempt in orders.cancels:
                self._close(attempt)
            if orders.receipt:
                self._receipts.receive()

    async def _write(self, context: Context) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            await self._receipts.wait_if_overdue()
            while progress := self._unsent.take():
                self._receipts.ask_if_due(progress)
                await context.write(progress)

    def _start(self, start: pb.Start) -> None:
        order = read_order(start)
        problem = self._engine.problem_with(order.tokens, order.max_len)
        problem = problem or problem_with(order, self._engine.ready.vocab_size)
        if (len(order.tokens) >= order.max_len and not order.held) or start.attempt in self._attempts:
            problem = "the sequence is complete or already running"
        if problem:
            self._notify(start.attempt, pb.Notice(kind=pb.Notice.REFUSED, detail=problem))
            return
        attempt = _Attempt(start, order.tokens, order.deadline_s, Span("generate", start.traceparent))
        self._attempts[start.attempt] = attempt
        attempt.cleanup.callback(attempt.span.end)
        listener = partial(self._on_event, start.attempt)
        order.id = attempt.sequence = attempt.cleanup.enter_context(self._engine.sequence(listener))
        self._engine.send(order)

    def _release(self, release: pb.Release) -> None:
        if attempt := self._attempts.get(release.attempt):
            start = attempt.start
            if problem := self._engine.problem_with([*attempt.tokens, *release.tokens, 0], start.max_len):
                self._notify(start.attempt, pb.Notice(kind=pb.Notice.REFUSED, detail=problem))
                self._close(start.attempt)
            else:
                self._engine.send(m.Release(attempt.sequence, list(release.tokens)))

    def _on_event(self, number: int, event: m.SequenceEvent) -> None:
        match event:
            case m.Sampled():
                if event.logprobs:
                    self._unsent.add_logprobs(number, event.position, event.logprobs)
                self._unsent.add_token(number, event.position, event.token, event.planned_s)
                if event.last:
                    self._close(number)
                self._flush()
            case m.Scored():
                for position, logprobs in enumerate(event.logprobs, event.position):
                    self._unsent.add_logprobs(number, position, logprobs)
                self._flush()
            case m.Cached():
                self._notify(number, pb.Notice(kind=pb.Notice.CACHED, tokens=event.tokens), urgent=False)
            case m.DeadEnd():
                self._unsent.end_message()
                self._notify(number, pb.Notice(kind=pb.Notice.DEAD_END, detail=event.reason))
                self._close(number)
            case m.Admitted():
                queued_s = time.monotonic() - self._attempts[number].began
                self._notify(number, pb.Notice(kind=pb.Notice.PREFILLING, duration_s=queued_s), urgent=False)
            case m.Evicted():
                attempt = self._attempts[number]
                if attempt.deadline_s is not None:
                    attempt.start.due_in_s = attempt.deadline_s - time.monotonic()
                self._close(number)
                self._start(attempt.start)
            case m.WantsLoan():
                attempt = self._attempts[number]
                attempt.cleanup.callback(asyncio.create_task(self._borrow(attempt, event)).cancel)
            case m.Held():
                self._notify(number, pb.Notice(kind=pb.Notice.HELD))
            case m.Crashed():
                self._notify(number, pb.Notice(kind=pb.Notice.CRASHED_ALONE if event.alone else pb.Notice.CRASHED))

    async def _borrow(self, attempt: _Attempt, wanted: m.WantsLoan) -> None:
        start = attempt.start
        compute = start.HasField("prefiller")
        outcome = await self._borrower.borrow(
            wanted,
            attempt.tokens,
            start.prefiller if compute else start.holder,
            attempt.span.traceparent,
            start.salt,
            compute=compute,
            gap_target_s=start.gap_target_s,
            tenant=start.tenant,
            priority=start.priority,
            deadline_s=attempt.deadline_s,
            holder=start.holder if compute and start.HasField("holder") else None,
            on_first_chunk=lambda: self._notify(start.attempt, pb.Notice(kind=pb.Notice.TRANSFERRING), urgent=False),
        )
        self._notify(start.attempt, outcome, urgent=False)

    def _flush(self) -> None:
        self._has_unsent.set()
        if self._unsent.overflows:
            log.warning("dropping a router that has stopped reading")
            self._overflowed.set()
            self._close_all()

    def _notify(self, attempt: int, notice: pb.Notice, *, urgent: bool = True) -> None:
        notice.attempt = attempt
        self._unsent.add_notice(notice)
        asyncio.get_running_loop().call_later(0 if urgent else _NOTICE_DELAY_S, self._has_unsent.set)

    def _close(self, number: int) -> None:
        if attempt := self._attempts.pop(number, None):
            attempt.cleanup.close()

    def _close_all(self) -> None:
        for number in list(self._attempts):
            self._close(number)
