"""A live sequence, as the router holds it. Its tokens are all that any node needs in order to go on with it."""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Protocol

from pdserve.common.hashing import short_salt
from pdserve.common.registry.records import SUSPECT_TOKENS, Fingerprint
from pdserve.common.sampling import Logprobs
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.sampling import write_sampling
from pdserve.common.wire.tokens import TOKEN_BYTES, pack_tokens
from pdserve.router.nodes.link import Link
from pdserve.router.nodes.placement import Job, Placement
from pdserve.router.nodes.view import NodeView
from pdserve.router.streams import backoff
from pdserve.router.streams.generation import (
    ClusterError,
    FinishReason,
    GenerationError,
    GenerationRequest,
    RulesError,
    UnavailableError,
)
from pdserve.router.streams.milestones import Milestone
from pdserve.router.streams.record import Record
from pdserve.router.streams.score_table import ScoreTable

log = logging.getLogger(__name__)

MAX_FRUITLESS_RESUMES = 16  # in a row, with no token between them
_RECORD_DELAY_S = 0.01
_MAX_READ_TOKENS = 128  # Turning them into text holds the event loop.


class Phase(StrEnum):
    QUEUED = "queued"
    PREFILLING = "prefilling"
    TRANSFERRING = "transferring"
    DECODING = "decoding"
    MIGRATING = "migrating"


class Owner(Protocol):
    def place(self, stream: "Stream") -> None:
        """Starts the stream on a node, now or when there is one."""

    def note(self, stream: "Stream", milestone: Milestone) -> None: ...

    def soon(self, stream: "Stream", job: Callable[[], None]) -> None:
        """Does work for the stream, at once unless the event loop is crowded. If it raises, the stream fails."""


class Attempt:
    """One node's turn at a stream. A link calls it for all of its streams, so no exception may leave it."""

    def __init__(self, stream: "Stream", link: Link, placement: Placement, start: pb.Start) -> None:
        self.link = link
        self.placement = placement
        self.phase = Phase.MIGRATING if start.held and stream.tokens_left else Phase.QUEUED
        self.known_tokens = len(start.tokens) // TOKEN_BYTES
        self._stream = stream
        self.number = link.start(start, self)

    def on_token(self, position: int, token: int) -> None:
        self.phase = Phase.DECODING
        try:
            self._stream.take_token(position, token)
        except Exception:
            self._stream.fail_unforeseen()

    def on_logprobs(self, position: int, logprobs: Logprobs) -> None:
        self._stream.guard(partial(self._stream.take_scores, position, logprobs))

    def on_notice(self, notice: pb.Notice) -> None:
        if self.phase is not Phase.MIGRATING:
            self.phase = Phase.TRANSFERRING if notice.kind == pb.Notice.TRANSFERRING else Phase.PREFILLING
        self._stream.guard(partial(self._stream.take_notice, self, notice))

    def on_lost(self) -> None:
        self._stream.guard(partial(self._stream.lose, self))

    def end(self, *, finished: bool = False) -> None:
        self.link.end(self.number, finished=finished)


class Stream:
    def __init__(self, request: GenerationRequest, owner: Owner, record: Record) -> None:
        self.attempt: Attempt | None = None  # the only one whose tokens count
        self.successor: Attempt | None = None  # held on another node, where it is getting the KV
        self.loan: pb.Notice | None = None  # how the last one went
        self.cached_tokens = 0
        self.prompt_logprobs = ScoreTable()
        self.tenant = request.origin.tenant
        self.may_migrate_at = 0.0  # by the monotonic clock
        self._failed_migrations = 0
        self._fruitless_resumes = 0
        self._length_at_resume = 0
        self._budget = request.origin.budget
        self._is_behind = False  # the last read left tokens
        self._request = request
        self._owner = owner
        self._record = record
        self._tokens = array("I", request.prompt)  # A list would grow by 40 bytes a token.
        self._max_len = len(request.prompt) + request.max_tokens
        self._num_read = len(request.prompt)
        self._logprobs: dict[int, Logprobs] = {}  # by position, until they are taken
        self._num_taken = len(request.prompt)
        self._salt = short_salt(request.cache_salt)
        self._model: Fingerprint | None = None
        self._suspect_until = 0  # the length at which a suspect is cleared
        self._waits_for_reader = False
        self._ending: FinishReason | ClusterError | None = None
        self._record_timer: asyncio.TimerHandle | None = None
        self._reader: asyncio.Future[None] | None = None  # An `Event` would cost three times as much a token.
        self._new_future = asyncio.get_running_loop().create_future

    @property
    def job(self) -> Job:
        """For use at once: it shares the tokens, since a stream with nowhere to go is asked ten times a second."""
        return Job(
            self._tokens,
            self._max_len,
            model=self._model,
            model_key=self._request.origin.model_key,
            suspect=self._is_suspect,
            salt=self._salt,
            local=self._scores_prompt,
            waited_s=self._record.age_s,
        )

    @property
    def tokens_left(self) -> int:
        return self._max_len - len(self._tokens)

    @property
    def _is_suspect(self) -> bool:
        return len(self._tokens) < self._suspect_until

    @property
    def _scores_prompt(self) -> bool:
        return self._request.prompt_logprobs is not None and self._model is None

    async def read(self) -> tuple[list[int], FinishReason | None]:
        if self._is_behind:
            await asyncio.sleep(0)
        while self._num_read == len(self._tokens) and self._ending is None:
            self._reader = self._new_future()
            await self._reader
        start = self._num_read
        self._num_read = end = len(self._tokens)
        self._is_behind = end - start > _MAX_READ_TOKENS
        if self._is_behind:
            self._num_read = start + _MAX_READ_TOKENS
            return self._tokens[start : self._num_read].tolist(), None
        tokens = self._tokens[start:].tolist()
        if isinstance(self._ending, ClusterError):
            if not tokens:
                raise self._ending
            return tokens, None
        if self._waits_for_reader and self._ending is None:
            self._waits_for_reader = False
            self._go_on()
        return tokens, self._ending

    def take_logprobs(self) -> list[Logprobs]:
        positions = range(self._num_taken, self._num_read)
        self._num_taken = self._num_read
        return [self._logprobs.pop(position) for position in positions] if self._logprobs else []

    def close(self, *, completed: bool = False) -> None:
        if self._ending is None:
            self._end(GenerationError("the request was cancelled"), outcome="stop" if completed else "abort")
        elif not completed:
            self._record_success()

    def fail(self, error: ClusterError) -> None:
        if self._ending is None:
            self._end(error)

    def guard(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception:
            self.fail_unforeseen()

    def fail_unforeseen(self) -> None:
        """For an `except` block: a fault of ours ends this stream, and leaves the router and its other streams."""
        log.exception("the request %s failed in the router", self._request.origin.request_id)
        self.fail(GenerationError("internal error; the router's log has the cause"))

    def count_resume(self) -> bool:
        """Fails the stream and returns False if it has been resumed too often with no token in between."""
        if len(self._tokens) > self._length_at_resume:
            self._fruitless_resumes = 0
        self._length_at_resume = len(self._tokens)
        if self._fruitless_resumes == MAX_FRUITLESS_RESUMES:
            self.fail(UnavailableError(f"the request lost its node {MAX_FRUITLESS_RESUMES + 1} times with no progress"))
            return False
        self._fruitless_resumes += 1
        self._owner.note(self, Milestone.RESUMED)
        return True

    def start(self, link: Link, placement: Placement) -> None:
        """Continues on a node, from the tokens so far. Any earlier attempt is cancelled."""
        self._stop()
        if self._model is None:  # The new node may have other weights, so it does the prompt from the beginning.
            self.cached_tokens = 0
            self.prompt_logprobs = ScoreTable()
        self.attempt = Attempt(self, link, placement, self._order(placement, held=not self.tokens_left))
        self._record.placed(link.view.member.id)

    def migrate(self, link: Link, placement: Placement) -> None:
        self.successor = Attempt(self, link, placement, self._order(placement, held=True))

    def take_token(self, position: int, token: int) -> None:
        assert self.attempt is not None
        if position != len(self._tokens):
            self.lose(self.attempt)
            return
        self._tokens.append(token)
        self._record.token()
        self._wake_reader()
        may_go_on = self._budget is None or self._budget.spend_one()
        if self._model is None:
            self._model = self.attempt.link.view.member.fingerprint
            self._owner.note(self, Milestone.ANSWERED)
        if token in self._request.stop_token_ids or len(self._tokens) == self._max_len:
            self.attempt.end(finished=True)
            self._end("stop" if token in self._request.stop_token_ids else "length")
        elif not may_go_on:
            assert self._budget is not None
            self._pause()
            self._budget.when_refilled(self._go_on)
        elif len(self._tokens) - self._num_read >= self._request.max_unread_tokens:
            self._pause()
            self._waits_for_reader = True

    def take_scores(self, position: int, logprobs: Logprobs) -> None:
        """They come before their token. If it never does, those of the next attempt replace them."""
        if position >= len(self._tokens):
            self._logprobs[position] = logprobs
        elif position == len(self.prompt_logprobs) + 1 < len(self._request.prompt):
            self.prompt_logprobs.append(logprobs)

    def take_notice(self, attempt: Attempt, notice: pb.Notice) -> None:
        self._record.noticed(notice)
        match notice.kind:
            case pb.Notice.BORROWED:
                self.loan = notice
            case pb.Notice.HELD if attempt is self.successor:
                self.successor = None
                self._failed_migrations = 0
                self._stop()
                self.attempt = attempt
                attempt.phase = Phase.DECODING
                attempt.link.release(attempt.number, self._tokens[attempt.known_tokens :].tolist())
                self._record.placed(attempt.link.view.member.id)
                self._owner.note(self, Milestone.MIGRATED)
            case pb.Notice.HELD:  # It wants no tokens.
                self._end("length")
            case pb.Notice.CACHED if self._model is None:
                self.cached_tokens = notice.tokens
            case pb.Notice.DEAD_END:
                self.fail(RulesError(notice.detail))
            case pb.Notice.REFUSED if attempt is self.successor:
                self.lose(attempt)
            case pb.Notice.REFUSED:
                self.fail(GenerationError(f"the node refused the request: {notice.detail}"))
            case pb.Notice.CRASHED_ALONE if self._is_suspect:
                self.fail(GenerationError("this request crashed an engine again when it was retried alone"))
            case pb.Notice.CRASHED | pb.Notice.CRASHED_ALONE:
                # It is resumed with the rest when the node's call ends, a moment from now.
                self._suspect_until = len(self._tokens) + SUSPECT_TOKENS

    def lose(self, attempt: Attempt) -> None:
        if attempt is self.successor:
            attempt.end()
            self.successor = None
            self._failed_migrations += 1
            self.may_migrate_at = time.monotonic() + backoff.delay_s(self._failed_migrations)
        elif attempt is self.attempt:
            self._stop()
            if not self.count_resume():
                return
            if delay_s := backoff.delay_s(self._fruitless_resumes):
                asyncio.get_running_loop().call_later(delay_s, self._go_on)
            else:
                self._go_on()

    def _pause(self) -> None:
        self._stop()
        self._record.paused()
        self._owner.note(self, Milestone.PAUSED)

    def _go_on(self) -> None:
        self._owner.place(self)

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _stop(self) -> None:
        for attempt in (self.attempt, self.successor):
            if attempt:
                attempt.end()
        self.attempt = self.successor = None

    def _end(self, ending: FinishReason | ClusterError, outcome: str | None = None) -> None:
        self._ending = ending
        if isinstance(ending, ClusterError):
            self._owner.soon(self, partial(self._record.end, outcome or ending))
        else:
            # The last token goes out first. Its log line and metrics follow when the response closes the stream.
            self._record_timer = asyncio.get_running_loop().call_later(_RECORD_DELAY_S, self._record_success)
        if self._budget:
            self._budget.stop_waiting(self._go_on)
        self._stop()
        self._wake_reader()
        self._owner.note(self, Milestone.ENDED)

    def _record_success(self) -> None:
        if self._record_timer and self._ending:
            self._record_timer.cancel()
            self._record_timer = None
            self._owner.soon(self, partial(self._record.end, self._ending))

    def _order(self, placement: Placement, *, held: bool) -> pb.Start:
        request = self._request
        start = pb.Start(
            tokens=pack_tokens(self._tokens),
            prompt_len=len(request.prompt),
            max_len=self._max_len,
            stop_token_ids=request.stop_token_ids,
            prompt_logprobs=request.prompt_logprobs if self._scores_prompt else None,
            salt=self._salt,
            tenant=self.tenant,
            priority=request.priority,
            prefiller=_peer(placement.prefiller),
            holder=_peer(placement.holder),
            borrow_min_tokens=placement.borrow_min_tokens,
            traceparent=self._record.span.traceparent,
            gap_target_s=placement.gap_target_s,
            due_in_s=placement.due_in_s,
            loan_s=placement.loan_s,
            overrun_s=placement.decoder.overruns.usual_worst_s,
            held=held,
            suspect=self._is_suspect,
        )
        write_sampling(start, request.sampling, request.rules)
        return start


def _peer(node: NodeView | None) -> pb.Peer | None:
    return pb.Peer(id=node.member.id, address=node.member.address) if node else None
