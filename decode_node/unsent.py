"""What a router has yet to be sent, in messages of a bounded size."""

from collections import deque

from pdserve.common.sampling import Logprobs
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.sampling import write_logprobs

_LOGPROBS_PER_MESSAGE = 4096
_TOKENS_PER_MESSAGE = 8192
# A router this far behind loses the call, and resumes its sequences when it can take tokens again.
MAX_UNSENT_TOKENS = 200_000
_MAX_UNSENT_LOGPROBS = 4_000_000


class Unsent:
    def __init__(self) -> None:
        self._full: deque[pb.Progress] = deque()
        self._open = pb.Progress()
        self._open_size = 0
        self._has_tokens = False  # whether the open message has any
        self._tokens = self._logprobs = 0

    @property
    def overflows(self) -> bool:
        return self._tokens > MAX_UNSENT_TOKENS or self._logprobs > _MAX_UNSENT_LOGPROBS

    def add_token(self, attempt: int, position: int, token: int, planned_s: float = 0.0) -> None:
        if len(self._open.tokens) >= _TOKENS_PER_MESSAGE:
            self.end_message()
        progress = self._open
        if not self._has_tokens:
            self._has_tokens = True
            progress.planned_s = planned_s
        progress.attempts.append(attempt)
        progress.positions.append(position)
        progress.tokens.append(token)
        self._tokens += 1

    def add_logprobs(self, attempt: int, position: int, logprobs: Logprobs) -> None:
        if self._open_size >= _LOGPROBS_PER_MESSAGE:
            self.end_message()
        write_logprobs(self._open, attempt, position, logprobs)
        self._open_size += 1 + len(logprobs.top_tokens)
        self._logprobs += 1 + len(logprobs.top_tokens)

    def add_notice(self, notice: pb.Notice) -> None:
        self._open.notices.append(notice)

    def end_message(self) -> None:
        """What is added from now on takes effect after all that was added before."""
        if self._open.tokens or self._open.notices or self._open_size:
            self._full.append(self._open)
            self._open = pb.Progress()
            self._open_size = 0
            self._has_tokens = False

    def take(self) -> pb.Progress | None:
        if not self._full:
            self.end_message()
        if not self._full:
            return None
        progress = self._full.popleft()
        self._tokens -= len(progress.tokens)
        self._logprobs -= sum(1 + len(each.top_tokens) for each in progress.logprobs)
        return progress
