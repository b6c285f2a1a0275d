"""The engine's client for the grammar process, which starts at the first request and starts again if it dies.

No call blocks. One thread sends the requests, and is the only one that starts processes. Another receives the matches.
"""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from pdserve.common.hub.download import ModelFiles
from pdserve.engine.logits.matching import Advance, Batch, Match, Setup
from pdserve.engine.peer_socket import Endpoint, PeerSocket, make_endpoints

log = logging.getLogger(__name__)

# A process that takes longer over a request has hung, because llguidance's own limits end a request long before.
_MAX_REPLY_S = 30.0
_HANG_CHECK_S = 1.0


@dataclass(frozen=True, slots=True)
class MaskRequest:
    """Asks which tokens can follow `span` of a sequence's tokens.

    A sequence has one request at a time, and its span only grows from one request to the next.
    """

    sequence: int
    source: str  # The grammar.
    tokens: list[int]
    span: range
    drafts: list[int] = field(default_factory=list)  # These may follow the span.
    tenant: int = 0
    reply: Future[Match] = field(default_factory=Future)

    def resolve(self, match: Match) -> None:
        """The first reply counts. A request that failed while it was being sent may still get one from the process."""
        with contextlib.suppress(InvalidStateError):
            self.reply.set_result(match)

    def fail(self, reason: str) -> None:
        self.resolve(Match(self.sequence, error=reason))


@dataclass(frozen=True, slots=True)
class _Pending:
    request: MaskRequest
    sent_at: float


class _GrammarProcess:
    def __init__(self, setup: Setup) -> None:
        self.pending: dict[int, _Pending] = {}  # By sequence, with the oldest first.
        self.ended = Future[None]()
        self._num_sent_tokens: dict[int, int] = {}  # By sequence.
        own_end, child_end = make_endpoints()
        with contextlib.ExitStack() as undo:
            try:
                self._socket = PeerSocket(own_end)
                undo.callback(self._socket.close)
                self._popen = _spawn(child_end)
            finally:
                os.close(child_end.lifeline_fd)
            undo.callback(self._popen.wait)
            undo.callback(self._popen.kill)
            self._socket.send(msgspec.msgpack.encode(setup, enc_hook=os.fspath))
            threading.Thread(target=self._receive_matches, name="matches", daemon=True).start()
            undo.pop_all()

    def kill(self) -> None:
        self._popen.kill()

    def send(self, requests: list[MaskRequest], ended: list[int]) -> None:
        """If the process has died, the requests stay pending, and its client sends them to the next process."""
        now = time.monotonic()
        advances = []
        for request in requests:
            advances.append(self._make_advance(request))
            self.pending[request.sequence] = _Pending(request, sent_at=now)
        for sequence in ended:
            self._num_sent_tokens.pop(sequence, None)
        self._socket.send(msgspec.msgpack.encode(Batch(advances=advances, ended=ended)))

    def _make_advance(self, request: MaskRequest) -> Advance:
        """Returns the part of the request that this process has not been told yet."""
        is_new = request.sequence not in self._num_sent_tokens
        num_sent = self._num_sent_tokens.get(request.sequence, 0)
        self._num_sent_tokens[request.sequence] = len(request.span)
        return Advance(
            sequence=request.sequence,
            source=request.source if is_new else "",
            tokens=request.tokens[request.span.start + num_sent : request.span.stop],
            drafts=request.drafts,
            tenant=request.tenant,
        )

    def _receive_matches(self) -> None:
        decoder = msgspec.msgpack.Decoder(list[Match])
        try:
            while not self._has_hung():
                data = self._socket.receive(_HANG_CHECK_S)
                if data is not None:
                    for match in decoder.decode(data):
                        self.pending.pop(match.sequence).request.resolve(match)
        except EOFError:
            pass
        finally:
            self._popen.kill()
            self._socket.close()
            log.warning("the grammar process ended with status %d", self._popen.wait())
            self.ended.set_result(None)

    def _has_hung(self) -> bool:
        pending = list(self.pending.values())  # This is a copy, because the sending thread adds to the dict.
        return bool(pending) and time.monotonic() - pending[0].sent_at >= _MAX_REPLY_S


def _spawn(endpoint: Endpoint) -> subprocess.Popen[bytes]:
    """The endpoint goes through the standard input, because any user can read a command line."""
    command = [sys.executable, "-P", "-m", "pdserve.engine.logits.matcher"]
    popen = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[endpoint.lifeline_fd])
    assert popen.stdin
    # If the process has died already, the thread that receives from it finds out.
    with contextlib.suppress(BrokenPipeError), popen.stdin:
        popen.stdin.write(msgspec.json.encode(endpoint))
    return popen


class GrammarClient:
    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        self._setup = Setup(files=files, vocab_size=vocab_size)
        self._sender = ThreadPoolExecutor(1, "grammars")
        self._process: _GrammarProcess | None = None

    def request(self, requests: list[MaskRequest]) -> None:
        if requests:
            self._submit(partial(self._send, requests), requests)

    def forget(self, sequences: list[int]) -> None:
        if sequences:
            self._submit(partial(self._send_ended, sequences), requests=[])

    def _submit(self, job: Callable[[], None], requests: list[MaskRequest]) -> None:
        self._sender.submit(self._run_job, job, requests)

    def _run_job(self, job: Callable[[], None], requests: list[MaskRequest]) -> None:
        """If the job fails, so do its requests, whose sequences would otherwise wait for ever."""
        try:
            job()
        except Exception as error:
            log.exception("cannot talk to the grammar process")
            for request in requests:
                request.fail(f"its process cannot be asked: {error!r}")
            # We no longer know what the process has been told, so we replace it and send the other requests again.
            if self._process:
                self._process.kill()
                self._process.ended.result()
                self._recover(self._process)

    def _send(self, requests: list[MaskRequest]) -> None:
        if not self._process:
            process = _GrammarProcess(self._setup)
            self._process = process
            process.ended.add_done_callback(lambda _: self._submit(partial(self._recover, process), requests=[]))
        self._process.send(requests, ended=[])

    def _send_ended(self, sequences: list[int]) -> None:
        if self._process:
            self._process.send(requests=[], ended=sequences)

    def _recover(self, dead: _GrammarProcess) -> None:
        """Retries a dead process's requests one at a time. A request fails only if it also kills a process alone."""
        if dead is not self._process:
            return
        self._process = None
        for pending in dead.pending.values():
            if not pending.request.reply.done():
                self._run_job(partial(self._retry_alone, pending.request), [pending.request])

    def _retry_alone(self, request: MaskRequest) -> None:
        self._send([request])
        assert self._process
        outcomes: list[Future[Any]] = [request.reply, self._process.ended]
        wait(outcomes, return_when=FIRST_COMPLETED)
        if not request.reply.done():
            self._process = None
            request.fail("it takes too much time or memory")
