"""A live sequence, as the router holds it. Its tokens are all that any node needs in order to go on with it."""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Protocol

from pdserve.common.prompt import Prompt, make_salt
from pdserve.common.registry.records import SUSPECT_TOKENS, Fingerprint
from pdserve.common.sampling import Logprobs
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.prompt import TOKEN_BYTES, write_prompt
from pdserve.common.wire.sampling import write_sampling
from pdserve.router.nodes.link import NodeLink
from pdserve.router.nodes.media_call import MEDIA_SOURCE
from pdserve.router.nodes.placement import Job, Placement
from pdserve.router.nodes.view import NodeView
from pdserve.router.streams.generation import (
    ClusterError,
    FinishReason,
    GenerationError,
    GenerationRequest,
    RulesError,
    UnavailableError,
)
from pdserve.router.streams.milestones import Milestone
from pdserve.router.streams.record import DelayedWrite, RequestRecord
from pdserve.router.streams.retries import MAX_RESUMES_WITHOUT_PROGRESS, Backoff, MigrationBackoff, ResumeCounter
from pdserve.router.streams.score_table import ScoreTable

log = logging.getLogger(__name__)

_MAX_READ_TOKENS = 128  # Turning the tokens of one read into text holds the event loop.


class Phase(StrEnum):
    QUEUED = "queued"
    PREFILLING = "prefilling"
    TRANSFERRING = "transferring"
    DECODING = "decoding"
    MIGRATING = "migrating"


class StreamOwner(Protocol):
    """What a stream needs of the dispatcher."""

    def place(self, stream: "Stream") -> None:
        """Starts the stream on a node, now or when there is one."""

    def note(self, stream: "Stream", milestone: Milestone) -> None: ...

    def run_soon(self, stream: "Stream", job: Callable[[], None]) -> None:
        """Runs a job for the stream, at once unless the event loop is crowded. If the job raises, the stream fails."""


class Attempt:
    """One node's turn at a stream. A link calls the attempts of all of its streams, so no method here may raise."""

    def __init__(self, stream: "Stream", link: NodeLink, placement: Placement, start: pb.Start) -> None:
        self.link = link
        self.placement = placement
        self.phase = Phase.MIGRATING if start.held and stream.tokens_left else Phase.QUEUED
        self.num_sent_tokens = len(start.prompt.tokens) // TOKEN_BYTES
        self._stream = stream
        self.number = link.start(start, self)

    def on_token(self, position: int, token: int) -> None:
        self.phase = Phase.DECODING
        # This runs for every token, so it spells out what `Stream.guard` does.
        try:
            self._stream.take_token(position, token)
        except Exception:
            self._stream.fail_with_internal_error()

    def on_logprobs(self, position: int, logprobs: Logprobs) -> None:
        self._stream.guard(partial(self._stream.take_position_logprobs, position, logprobs))

    def on_notice(self, notice: pb.Notice) -> None:
        if self.phase is not Phase.MIGRATING:
            self.phase = Phase.TRANSFERRING if notice.kind == pb.Notice.TRANSFERRING else Phase.PREFILLING
        self._stream.guard(partial(self._stream.take_notice, self, notice))

    def on_lost(self) -> None:
        self._stream.guard(partial(self._stream.lose, self))

    def end(self, *, finished: bool = False) -> None:
        self.link.end(self.number, finished=finished)


class Stream:
    """Implements `Generation` for the API, and takes what its attempts receive from their nodes."""

    def __init__(self, request: GenerationRequest, owner: StreamOwner, record: RequestRecord, backoff: Backoff) -> None:
        self.attempt: Attempt | None = None  # Only this attempt's tokens count.
        self.successor: Attempt | None = None  # During a migration, this attempt gets the KV on another node.
        self.loan: pb.Notice | None = None  # The node's notice of how the last loan went.
        self.cached_tokens = 0
        self.prompt_logprobs = ScoreTable()
        self.tenant = request.origin.tenant
        self.migration_backoff = MigrationBackoff(backoff)
        self._resumes = ResumeCounter(backoff)
        self._request = request
        self._owner = owner
        self._record = record
        self._record_write: DelayedWrite | None = None
        self._budget = request.origin.budget
        self._tokens = array("I", request.prompt)  # A list would grow by 40 bytes a token.
        self._prompt = Prompt(  # It grows with `_tokens`.
            tokens=self._tokens,
            salt=make_salt(request.cache_salt),
            media=request.media,
            media_source=MEDIA_SOURCE if request.media else "",
        )
        self._max_len = len(request.prompt) + request.max_tokens
        self._fingerprint: Fingerprint | None = None  # It is that of the node that made the first token.
        self._suspect_until = 0  # A stream that may have crashed an engine is a suspect until it has this length.
        self._ending: FinishReason | ClusterError | None = None

        # The reader's side.
        self._num_read = len(request.prompt)
        self._num_logprobs_taken = len(request.prompt)
        self._logprobs_by_position: dict[int, Logprobs] = {}
        self._reader_is_behind = False
        self._is_paused_for_reader = False
        self._reader: asyncio.Future[None] | None = None  # An `Event` would cost three times as much for each token.
        self._new_future = asyncio.get_running_loop().create_future

    @property
    def job(self) -> Job:
        """What placement needs to know of the stream. Use it at once, since it shares the tokens.

        They are not copied because a stream with nowhere to go is looked at ten times a second.
        """
        return Job(
            prompt=self._prompt,
            max_len=self._max_len,
            model=self._fingerprint,
            model_key=self._request.origin.model_key,
            suspect=self._is_suspect,
            local=self._needs_prompt_logprobs,
            waited_s=self._record.age_s,
        )

    @property
    def tokens_left(self) -> int:
        return self._max_len - len(self._tokens)

    @property
    def _is_suspect(self) -> bool:
        return len(self._tokens) < self._suspect_until

    @property
    def _has_output(self) -> bool:
        return self._fingerprint is not None

    @property
    def _needs_prompt_logprobs(self) -> bool:
        return self._request.prompt_logprobs is not None and not self._has_output

    async def read(self) -> tuple[list[int], FinishReason | None]:
        if self._reader_is_behind:
            await asyncio.sleep(0)  # Other streams get a turn between the pieces of a long read.
        while self._num_read == len(self._tokens) and self._ending is None:
            self._reader = self._new_future()
            await self._reader
        start = self._num_read
        end = len(self._tokens)
        self._reader_is_behind = end - start > _MAX_READ_TOKENS
        if self._reader_is_behind:
            self._num_read = start + _MAX_READ_TOKENS
            return self._tokens[start : self._num_read].tolist(), None
        self._num_read = end
        tokens = self._tokens[start:].tolist()
        if isinstance(self._ending, ClusterError):
            if not tokens:
                raise self._ending
            return tokens, None
        if self._is_paused_for_reader and self._ending is None:
            self._is_paused_for_reader = False
            self._resume()
        return tokens, self._ending

    def take_logprobs(self) -> list[Logprobs]:
        positions = range(self._num_logprobs_taken, self._num_read)
        self._num_logprobs_taken = self._num_read
        if not self._logprobs_by_position:
            return []
        return [self._logprobs_by_position.pop(position) for position in positions]

    def close(self, *, completed: bool = False) -> None:
        if self._ending is None:
            self._end(GenerationError("the request was cancelled"), outcome="stop" if completed else "abort")
        elif self._record_write and not completed:
            self._record_write.flush()

    def fail(self, error: ClusterError) -> None:
        if self._ending is None:
            self._end(error)

    def guard(self, job: Callable[[], None]) -> None:
        """Runs a job. If it raises, this stream fails, and the router and its other streams go on."""
        try:
            job()
        except Exception:
            self.fail_with_internal_error()

    def fail_with_internal_error(self) -> None:
        """Call it from an `except` block, whose exception it logs."""
        log.exception("the request %s failed in the router", self._request.origin.request_id)
        self.fail(GenerationError("internal error; the router's log has the cause"))

    def count_resume(self) -> bool:
        """Fails the stream and returns False if it has been resumed too often with no token in between."""
        if not self._resumes.admit(len(self._tokens)):
            losses = MAX_RESUMES_WITHOUT_PROGRESS + 1
            self.fail(UnavailableError(f"the request lost its node {losses} times with no progress"))
            return False
        self._owner.note(self, Milestone.RESUMED)
        return True

    def start(self, link: NodeLink, placement: Placement) -> None:
        """Continues on a node, from the tokens so far. Any earlier attempt is cancelled."""
        self._end_attempts()
        if not self._has_output:  # The new node may have other weights, so it does the prompt from the beginning.
            self.cached_tokens = 0
            self.prompt_logprobs = ScoreTable()
        # A request that wants no tokens is held, so that the node only computes its prompt.
        self.attempt = Attempt(self, link, placement, self._build_start(placement, held=not self.tokens_left))
        self._record.note_placement(link.view.member.id)

    def migrate(self, link: NodeLink, placement: Placement) -> None:
        """Has another node get the KV while the present one decodes on."""
        self.successor = Attempt(self, link, placement, self._build_start(placement, held=True))

    def take_token(self, position: int, token: int) -> None:
        assert self.attempt is not None
        if position != len(self._tokens):
            self.lose(self.attempt)
            return
        self._tokens.append(token)
        self._record.note_token()
        self._wake_reader()
        is_within_budget = self._budget is None or self._budget.spend_one()
        if self._fingerprint is None:
            self._fingerprint = self.attempt.link.view.member.fingerprint
            self._owner.note(self, Milestone.ANSWERED)
        is_stop_token = token in self._request.stop_token_ids
        if is_stop_token or len(self._tokens) == self._max_len:
            self.attempt.end(finished=True)
            self._end("stop" if is_stop_token else "length")
        elif not is_within_budget:
            assert self._budget is not None
            self._pause()
            self._budget.when_refilled(self._resume)
        elif len(self._tokens) - self._num_read >= self._request.max_unread_tokens:
            self._pause()
            self._is_paused_for_reader = True

    def take_position_logprobs(self, position: int, logprobs: Logprobs) -> None:
        """Logprobs come before their token. If that token never comes, those of the next attempt replace them."""
        next_prompt_position = len(self.prompt_logprobs) + 1  # The prompt's first token has none.
        if position >= len(self._tokens):
            self._logprobs_by_position[position] = logprobs
        elif position == next_prompt_position and position < len(self._request.prompt):
            self.prompt_logprobs.append(logprobs)

    def take_notice(self, attempt: Attempt, notice: pb.Notice) -> None:
        self._record.note_notice(notice)
        match notice.kind:
            case pb.Notice.BORROWED:
                self.loan = notice
            case pb.Notice.HELD if attempt is self.successor:
                self._complete_migration(attempt)
            case pb.Notice.HELD:  # The request wants no tokens, and its prompt has been computed.
                self._end("length")
            case pb.Notice.CACHED if not self._has_output:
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
                # The stream is resumed with the node's other streams when the call ends, a moment from now.
                self._suspect_until = len(self._tokens) + SUSPECT_TOKENS

    def lose(self, attempt: Attempt) -> None:
        """Gives an attempt up. The stream is resumed elsewhere, unless the attempt was only a migration's target."""
        if attempt is self.successor:
            attempt.end()
            self.successor = None
            self.migration_backoff.note_failure(time.monotonic())
        elif attempt is self.attempt:
            self._end_attempts()
            if not self.count_resume():
                return
            if delay_s := self._resumes.delay_s():
                asyncio.get_running_loop().call_later(delay_s, self._resume)
            else:
                self._resume()

    def _complete_migration(self, successor: Attempt) -> None:
        """Cancels the old attempt, and sends the new node the tokens that were made meanwhile."""
        self.successor = None
        self.migration_backoff.note_success()
        self._end_attempts()
        self.attempt = successor
        successor.phase = Phase.DECODING
        successor.link.release(successor.number, self._tokens[successor.num_sent_tokens :].tolist())
        self._record.note_placement(successor.link.view.member.id)
        self._owner.note(self, Milestone.MIGRATED)

    def _pause(self) -> None:
        self._end_attempts()
        self._record.note_pause()
        self._owner.note(self, Milestone.PAUSED)

    def _resume(self) -> None:
        self._owner.place(self)

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _end_attempts(self) -> None:
        for attempt in (self.attempt, self.successor):
            if attempt:
                attempt.end()
        self.attempt = None
        self.successor = None

    def _end(self, ending: FinishReason | ClusterError, outcome: str | None = None) -> None:
        """The reader gets `ending`. The record gets it too, unless it is given another `outcome`."""
        self._ending = ending

        def write_record() -> None:
            self._owner.run_soon(self, partial(self._record.write, outcome or ending))

        if isinstance(ending, ClusterError):
            write_record()
        else:
            self._record_write = DelayedWrite(write_record)
        if self._budget:
            self._budget.stop_waiting(self._resume)
        self._end_attempts()
        self._wake_reader()
        self._owner.note(self, Milestone.ENDED)

    def _build_start(self, placement: Placement, *, held: bool) -> pb.Start:
        request = self._request
        start = pb.Start(
            prompt=write_prompt(self._prompt),
            prompt_len=len(request.prompt),
            max_len=self._max_len,
            stop_token_ids=request.stop_token_ids,
            prompt_logprobs=request.prompt_logprobs if self._needs_prompt_logprobs else None,
            tenant=self.tenant,
            priority=request.priority,
            prefiller=_peer(placement.prefiller),
            holder=_peer(placement.holder),
            borrow_min_tokens=placement.borrow_min_tokens,
            shared_tokens=placement.shared_tokens,
            traceparent=self._record.span.traceparent,
            itl_target_s=placement.itl_target_s,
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
