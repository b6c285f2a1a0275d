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
from pdserve.common.wire.conversation import WRITE_ERRORS
from pdserve.decode_node.borrower import Borrower
from pdserve.decode_node.outbox import Outbox, Receipts
from pdserve.decode_node.submit import problem_with, read_start
from pdserve.engine import messages
from pdserve.engine.client import EngineClient, FetchMedia

log = logging.getLogger(__name__)

# A notice of a new phase can wait, and sending it at once would hold up the loan that it is about.
_NOTICE_DELAY_S = 0.004


@dataclass
class _Attempt:
    """One try at running a stream on this node. The router gives each a number."""

    start: pb.Start
    request: messages.Submit
    span: Span
    began_at: float = field(default_factory=time.monotonic)
    cleanup: ExitStack = field(default_factory=ExitStack)


class Session:
    def __init__(
        self, engine: EngineClient, borrower: Borrower, fetch_media: FetchMedia, receipts: Receipts | None = None
    ) -> None:
        self._engine = engine
        self._borrower = borrower
        self._fetch_media = fetch_media
        self._attempts: dict[int, _Attempt] = {}
        self._outbox = Outbox()
        self._receipts = receipts or Receipts()
        self._has_output = asyncio.Event()
        self._overflowed = asyncio.Event()

    async def serve(self, incoming: AsyncIterator[pb.Commands], context: Context) -> None:
        try:
            await first_of(self._read(incoming), self._write(context), self._overflowed.wait())
        finally:
            self._close_all()

    async def _read(self, incoming: AsyncIterator[pb.Commands]) -> None:
        async for commands in incoming:
            for start in commands.starts:
                self._start(start)
            for release in commands.releases:
                self._release(release)
            for number in commands.cancels:
                self._close(number)
            if commands.receipt:
                self._receipts.receive()

    async def _write(self, context: Context) -> None:
        while True:
            await self._has_output.wait()
            self._has_output.clear()
            await self._receipts.wait_if_overdue()
            while progress := self._outbox.take():
                self._receipts.ask_if_due(progress)
                try:
                    await context.write(progress)
                except WRITE_ERRORS:
                    return

    def _start(self, start: pb.Start) -> None:
        request = read_start(start)
        if problem := self._problem_with(start.attempt, request):
            self._notify(start.attempt, pb.Notice(kind=pb.Notice.REFUSED, detail=problem))
            return
        attempt = _Attempt(start, request, Span("generate", start.traceparent))
        self._attempts[start.attempt] = attempt
        attempt.cleanup.callback(attempt.span.end)
        listener = partial(self._on_event, start.attempt)
        request.id = attempt.cleanup.enter_context(self._engine.sequence(listener))
        self._engine.send(request)

    def _problem_with(self, number: int, request: messages.Submit) -> str | None:
        tokens = request.prompt.tokens
        is_complete = len(tokens) >= request.max_len and not request.held
        if is_complete or number in self._attempts:
            return "the sequence is complete or already running"
        if request.prompt.media and request.prompt.media[-1].end > request.prompt_len:
            return "an image reaches past the end of the prompt"
        return (
            self._engine.problem_with(tokens, request.max_len)
            or self._engine.problem_with_media(request.prompt, request.max_len)
            or problem_with(request, self._engine.ready.vocab_size)
        )

    def _release(self, release: pb.Release) -> None:
        attempt = self._attempts.get(release.attempt)
        if attempt is None:
            return
        request = attempt.request
        # The 0 stands for the next token, for which there must be room.
        if problem := self._engine.problem_with([*request.prompt.tokens, *release.tokens, 0], request.max_len):
            self._notify(release.attempt, pb.Notice(kind=pb.Notice.REFUSED, detail=problem))
            self._close(release.attempt)
        else:
            self._engine.send(messages.Release(request.id, list(release.tokens)))

    def _on_event(self, number: int, event: messages.SequenceEvent) -> None:
        match event:
            case messages.Sampled():
                if event.logprobs:
                    self._outbox.add_logprobs(number, event.position, event.logprobs)
                self._outbox.add_token(number, event.position, event.token, event.planned_s)
                if event.last:
                    self._close(number)
                self._flush()
            case messages.Scored():
                for position, logprobs in enumerate(event.logprobs, event.position):
                    self._outbox.add_logprobs(number, position, logprobs)
                self._flush()
            case messages.Cached():
                self._notify(number, pb.Notice(kind=pb.Notice.CACHED, tokens=event.tokens), urgent=False)
            case messages.DeadEnd():
                self._outbox.end_message()
                self._notify(number, pb.Notice(kind=pb.Notice.DEAD_END, detail=event.reason))
                self._close(number)
            case messages.Admitted():
                queued_s = time.monotonic() - self._attempts[number].began_at
                self._notify(number, pb.Notice(kind=pb.Notice.PREFILLING, duration_s=queued_s), urgent=False)
            case messages.Evicted():
                self._restart(number)
            case messages.WantsLoan():
                attempt = self._attempts[number]
                borrowing = asyncio.create_task(self._borrow(attempt, event))
                attempt.cleanup.callback(borrowing.cancel)
            case messages.WantsMedia():
                attempt = self._attempts[number]
                fetching = asyncio.create_task(self._fetch_media(attempt.request.prompt.media_source, event))
                attempt.cleanup.callback(fetching.cancel)
            case messages.Refused():
                self._notify(number, pb.Notice(kind=pb.Notice.REFUSED, detail=event.reason))
                self._close(number)
            case messages.Held():
                self._notify(number, pb.Notice(kind=pb.Notice.HELD))
            case messages.Crashed():
                self._notify(number, pb.Notice(kind=pb.Notice.CRASHED_ALONE if event.alone else pb.Notice.CRASHED))

    def _restart(self, number: int) -> None:
        """Submits an attempt again under a new sequence id, with the deadline that it had."""
        attempt = self._attempts[number]
        if attempt.request.deadline_s is not None:
            attempt.start.due_in_s = attempt.request.deadline_s - time.monotonic()
        self._close(number)
        self._start(attempt.start)

    async def _borrow(self, attempt: _Attempt, wanted: messages.WantsLoan) -> None:
        start = attempt.start
        has_prefiller = start.HasField("prefiller")
        outcome = await self._borrower.borrow(
            attempt.request,
            wanted,
            start.prefiller if has_prefiller else start.holder,
            attempt.span.traceparent,
            compute=has_prefiller,
            holder=start.holder if has_prefiller and start.HasField("holder") else None,
            on_first_chunk=lambda: self._notify(start.attempt, pb.Notice(kind=pb.Notice.TRANSFERRING), urgent=False),
        )
        self._notify(start.attempt, outcome, urgent=False)

    def _flush(self) -> None:
        self._has_output.set()
        if self._outbox.overflows:
            log.warning("dropping a router that has stopped reading")
            self._overflowed.set()
            self._close_all()

    def _notify(self, number: int, notice: pb.Notice, *, urgent: bool = True) -> None:
        notice.attempt = number
        self._outbox.add_notice(notice)
        asyncio.get_running_loop().call_later(0 if urgent else _NOTICE_DELAY_S, self._has_output.set)

    def _close(self, number: int) -> None:
        if attempt := self._attempts.pop(number, None):
            attempt.cleanup.close()

    def _close_all(self) -> None:
        for number in list(self._attempts):
            self._close(number)
