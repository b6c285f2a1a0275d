"""Holds what a node has yet to send to one router, and paces the sending."""

import asyncio
import time
from collections import deque

from pdserve.common.sampling import Logprobs
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.sampling import write_logprobs

_LOGPROBS_PER_MESSAGE = 4096
_TOKENS_PER_MESSAGE = 8192
# A router that is this far behind loses the call, and resumes its sequences when it can take tokens again.
MAX_UNSENT_TOKENS = 200_000
_MAX_UNSENT_LOGPROBS = 4_000_000
_MESSAGES_PER_RECEIPT = 8


class Outbox:
    """Gathers tokens, logprobs and notices into messages of a bounded size."""

    def __init__(self) -> None:
        self._finished: deque[pb.Progress] = deque()
        self._current = pb.Progress()
        self._current_tokens = 0
        self._current_logprobs = 0
        self._unsent_tokens = 0
        self._unsent_logprobs = 0

    @property
    def overflows(self) -> bool:
        return self._unsent_tokens > MAX_UNSENT_TOKENS or self._unsent_logprobs > _MAX_UNSENT_LOGPROBS

    def add_token(self, attempt: int, position: int, token: int, planned_s: float = 0.0) -> None:
        if self._current_tokens >= _TOKENS_PER_MESSAGE:
            self.end_message()
        progress = self._current
        if not self._current_tokens:
            progress.planned_s = planned_s
        progress.attempts.append(attempt)
        progress.positions.append(position)
        progress.tokens.append(token)
        self._current_tokens += 1
        self._unsent_tokens += 1

    def add_logprobs(self, attempt: int, position: int, logprobs: Logprobs) -> None:
        if self._current_logprobs >= _LOGPROBS_PER_MESSAGE:
            self.end_message()
        write_logprobs(self._current, attempt, position, logprobs)
        count = 1 + len(logprobs.top_tokens)
        self._current_logprobs += count
        self._unsent_logprobs += count

    def add_notice(self, notice: pb.Notice) -> None:
        self._current.notices.append(notice)

    def end_message(self) -> None:
        """Makes whatever is added from now on take effect after all that was added before."""
        if self._current_tokens or self._current_logprobs or self._current.notices:
            self._finished.append(self._current)
            self._current = pb.Progress()
            self._current_tokens = 0
            self._current_logprobs = 0

    def take(self) -> pb.Progress | None:
        if not self._finished:
            self.end_message()
        if not self._finished:
            return None
        progress = self._finished.popleft()
        self._unsent_tokens -= len(progress.tokens)
        self._unsent_logprobs -= sum(1 + len(logprobs.top_tokens) for logprobs in progress.logprobs)
        return progress


class Receipts:
    """Keeps a node from running far ahead of a router that is short of CPU time.

    gRPC would buffer thousands of steps, and a new stream's first token would wait behind all of them. Tokens that
    wait in the outbox instead go in one message, which the router takes in a fraction of the time.
    """

    def __init__(self, max_lag_s: float = 0.1) -> None:
        self._max_lag_s = max_lag_s
        self._received = asyncio.Event()
        self._received.set()
        self._asked_at = 0.0
        self._messages_since_asking = 0

    def ask_if_due(self, progress: pb.Progress) -> None:
        self._messages_since_asking += 1
        if self._messages_since_asking >= _MESSAGES_PER_RECEIPT and self._received.is_set():
            progress.wants_receipt = True
            self._messages_since_asking = 0
            self._asked_at = time.monotonic()
            self._received.clear()

    def receive(self) -> None:
        self._received.set()

    async def wait_if_overdue(self) -> None:
        if time.monotonic() - self._asked_at > self._max_lag_s:
            await self._received.wait()
