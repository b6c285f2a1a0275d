"""The engine's end of the grammar process, which is started at the first question and again if it dies.

No call waits. One thread sends, and is the only one to start processes; another takes the answers.
"""

import contextlib
import logging
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Pipe
from typing import Any

import msgspec

from pdserve.common.hub.download import ModelFiles
from pdserve.engine.logits.matching import Advance, Match, Opening, Orders

log = logging.getLogger(__name__)

_MAX_ANSWER_S = 30.0  # llguidance's own limits end a question long before


@dataclass(frozen=True, slots=True)
class Question:
    """What can follow `span` of a sequence's tokens. A sequence asks one at a time, and its span only grows."""

    sequence: int
    source: str
    tokens: list[int]
    span: range
    drafts: list[int] = field(default_factory=list)  # to follow the span
    tenant: int = 0
    answer: Future[Match] = field(default_factory=Future)

    def settle(self, match: Match) -> None:
        """The first answer stands: a question that failed on its way out may still be answered by the process."""
        with contextlib.suppress(InvalidStateError):
            self.answer.set_result(match)

    def fail(self, reason: str) -> None:
        self.settle(Match(self.sequence, error=reason))


class _Process:
    def __init__(self, opening: Opening) -> None:
        self._opening: Opening | None = opening  # until it is sent
        self.unanswered: dict[int, tuple[Question, float]] = {}  # the oldest first
        self._num_sent: dict[int, int] = {}
        self._line, far = Pipe()
        with far:
            command = [sys.executable, "-P", "-m", "pdserve.engine.logits.matcher", str(far.fileno())]
            self._popen = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[far.fileno()])
        self.ended = Future[None]()
        try:
            threading.Thread(target=self._take_answers, name="matches", daemon=True).start()
        except RuntimeError:
            self._popen.kill()
            self._popen.wait()
            raise

    def kill(self) -> None:
        self._popen.kill()

    def send(self, questions: list[Question], ended: list[int]) -> None:
        advances = []
        now = time.monotonic()
        for question in questions:
            number = question.sequence
            span = question.span
            sent = self._num_sent.get(number)
            self._num_sent[number] = len(span)
            tokens = question.tokens[span.start + (sent or 0) : span.stop]
            source = question.source if sent is None else ""
            advances.append(Advance(number, source, tokens, question.drafts, question.tenant))
            self.unanswered[number] = question, now
        for number in ended:
            self._num_sent.pop(number, None)
        with contextlib.suppress(OSError):  # It has died, which `_take_answers` sees too.
            # The opening is large, so sending it blocks. The questions above put a limit on how long.
            if self._opening:
                self._line.send_bytes(msgspec.msgpack.encode(self._opening, enc_hook=os.fspath))
                self._opening = None
            self._line.send_bytes(msgspec.msgpack.encode(Orders(advances, ended)))

    def _take_answers(self) -> None:
        decoder = msgspec.msgpack.Decoder(list[Match])
        line = self._line
        poller = select.poll()
        poller.register(line, select.POLLIN)
        try:
            while all(time.monotonic() - since < _MAX_ANSWER_S for _, since in list(self.unanswered.values())[:1]):
                for match in decoder.decode(line.recv_bytes()) if poller.poll(1000) else ():
                    self.unanswered.pop(match.sequence)[0].settle(match)
        except (EOFError, OSError):
            pass
        finally:
            self._popen.kill()
            log.warning("the grammar process ended with status %d", self._popen.wait())
            self.ended.set_result(None)


class Grammars:
    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        self._opening = Opening(files, vocab_size)
        self._sender = ThreadPoolExecutor(1, "grammars")
        self._process: _Process | None = None

    def ask(self, questions: list[Question]) -> None:
        if questions:
            self._submit(lambda: self._send(questions), questions)

    def forget(self, sequences: list[int]) -> None:
        if sequences:
            self._submit(lambda: self._send_ended(sequences), [])

    def _submit(self, job: Callable[[], None], questions: list[Question]) -> None:
        self._sender.submit(self._attempt, job, questions)

    def _attempt(self, job: Callable[[], None], questions: list[Question]) -> None:
        """If the job fails, so do its questions, whose sequences would otherwise wait for ever."""
        try:
            job()
        except Exception as error:
            log.exception("cannot talk to the grammar process")
            for question in questions:
                question.fail(f"its process cannot be asked: {error!r}")
            if self._process:  # What it has been told is unknown. Its successor gets the other questions again.
                self._process.kill()
                self._process.ended.result()
                self._recover(self._process)

    def _send(self, questions: list[Question]) -> None:
        if not self._process:
            self._process = process = _Process(self._opening)
            process.ended.add_done_callback(lambda _: self._submit(lambda: self._recover(process), []))
        self._process.send(questions, [])

    def _send_ended(self, sequences: list[int]) -> None:
        if self._process:
            self._process.send([], sequences)

    def _recover(self, dead: _Process) -> None:
        """Asks again what was unanswered, one question at a time: only one that does it again alone is to blame."""
        if dead is not self._process:
            return
        self._process = None
        for question, _ in dead.unanswered.values():
            if not question.answer.done():
                self._attempt(partial(self._ask_alone, question), [question])

    def _ask_alone(self, question: Question) -> None:
        self._send([question])
        assert self._process
        outcomes: list[Future[Any]] = [question.answer, self._process.ended]
        wait(outcomes, return_when=FIRST_COMPLETED)
        if not question.answer.done():
            self._process = None
            question.fail("it takes too much time or memory")
