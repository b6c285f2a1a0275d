"""The first process's hold on its workers: starts, replaces and stops them, and sums their counts."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections import Counter
from dataclasses import dataclass

from starlette.types import ASGIApp

from pdserve.common.errors import UserError
from pdserve.common.runtime.process import spawn
from pdserve.common.runtime.tasks import first_of
from pdserve.router.accounts.accounts import Accounts
from pdserve.router.config import RouterConfig
from pdserve.router.http.listener import HttpListener
from pdserve.router.observability.live.latency import Latencies
from pdserve.router.streams.milestones import Milestone
from pdserve.router.workers.accounts import answer_accounts
from pdserve.router.workers.pipe import Pipe
from pdserve.router.workers.relay import answer_relayed

log = logging.getLogger(__name__)

_ANSWER_S = 1.0
_EXIT_S = 5.0
_RETRY_S = 5.0
_BEAT_S = 1.0
# The beats that a worker may take to answer. Its first answer waits for its imports and its tokenizer.
_FIRST_ANSWER_BEATS = 300
_ANSWER_BEATS = 30


@dataclass(frozen=True)
class WorkerConfig:
    router: RouterConfig
    number: int
    listener_fd: int
    pipe_fd: int


class WorkerPool:
    def __init__(
        self, config: RouterConfig, listener: HttpListener, app: ASGIApp, accounts: Accounts, latencies: Latencies
    ) -> None:
        self._latencies = latencies
        self._config = config
        self._listener = listener
        self._app = app
        self._accounts = accounts
        self._counts: dict[Pipe, dict[str, Counter[str]]] = {}  # the last heard from each serving worker
        # What workers that have ended had counted stays in the sums, which must never fall.
        self._of_ended: dict[str, Counter[str]] = {"metrics": Counter(), "streams": Counter()}

    async def run(self, stop: asyncio.Event) -> None:
        """After `stop`, returns once the workers' responses have ended."""
        await asyncio.gather(*(self._keep(number, stop) for number in range(2, self._config.routing.workers + 1)))

    async def count(self, kind: str) -> Counter[str]:
        """The sum of the workers' "metrics" or "streams". A worker that is slow to answer counts as it did before."""

        async def ask(pipe: Pipe, counts: dict[str, Counter[str]]) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    if (answer := await pipe.call(kind)) is not None:
                        counts[kind] = Counter(answer)

        await asyncio.gather(*(ask(pipe, counts) for pipe, counts in self._counts.items()))
        total = self._of_ended[kind].copy()
        for counts in self._counts.values():
            total.update(counts[kind])  # Unlike +, this keeps the zeros, such as a histogram's empty buckets.
        return total

    async def _keep(self, number: int, stop: asyncio.Event) -> None:
        is_first = True
        while not stop.is_set():
            status, has_served = await self._run_one(number, stop)
            if stop.is_set():
                return
            if is_first and not has_served:
                raise UserError(f"worker {number} did not start")
            is_first = False
            log.warning("worker %d ended with status %s; starting another", number, status)
            await first_of(stop.wait(), asyncio.sleep(0 if has_served else _RETRY_S))

    async def _run_one(self, number: int, stop: asyncio.Event) -> tuple[int, bool]:
        ours, theirs = socket.socketpair()
        with theirs:
            config = WorkerConfig(self._config, number, self._listener.fileno(), theirs.fileno())
            fds = (config.listener_fd, config.pipe_fd)
            process = await spawn("pdserve.router.workers", config, pass_fds=fds)
        pipe = await Pipe.open(ours)

        async def serving() -> None:
            self._counts[pipe] = {kind: Counter() for kind in self._of_ended}
            log.info("worker %d is serving, as process %d", number, process.pid)

        async def end_when_stopped() -> None:
            await stop.wait()
            for how, wait_s in ((signal.SIGTERM, self._config.cluster.drain_timeout_s), (signal.SIGKILL, 0)):
                with contextlib.suppress(ProcessLookupError):
                    process.send_signal(how)
                await asyncio.sleep(wait_s + _EXIT_S)

        async def end_if_hung() -> None:
            log.warning("worker %d has not answered for %g s, so it is killed", number, await _silence_s(pipe))
            with contextlib.suppress(ProcessLookupError):
                process.kill()

        handlers = {"serving": serving, **answer_accounts(self._accounts), **answer_relayed(pipe, self._app)}
        handlers["latencies"] = self._latencies.take_over
        await first_of(pipe.run(handlers), end_when_stopped(), end_if_hung())
        if counts := self._counts.pop(pipe, None):
            self._of_ended["metrics"].update(counts["metrics"])
            self._of_ended["streams"].update({name: counts["streams"][name] for name in map(str, Milestone)})
        return await process.wait(), counts is not None


async def _silence_s(pipe: Pipe) -> float:
    """Returns once the worker is taken to hang. It counts beats, so a pause of this process is not held against it."""
    beats_allowed = _FIRST_ANSWER_BEATS
    while True:
        answer = pipe.call("ping")
        for _ in range(beats_allowed):
            await asyncio.sleep(_BEAT_S)
            if answer.done():
                break
        else:
            return beats_allowed * _BEAT_S
        beats_allowed = _ANSWER_BEATS
