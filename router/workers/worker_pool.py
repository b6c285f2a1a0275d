"""Starts, replaces and stops a router's workers, and sums their counts. It runs in the first process."""

import asyncio
import contextlib
import logging
import os
import signal
from asyncio.subprocess import Process
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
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
from pdserve.router.workers import private_socket, worker_pb2_grpc
from pdserve.router.workers import worker_pb2 as pb
from pdserve.router.workers.accounts import AccountsService
from pdserve.router.workers.relay import RelayService
from pdserve.router.workers.supervisor import HEARTBEAT_INTERVAL_S, SupervisorService

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerConfig:
    router: RouterConfig
    number: int  # The first process is number 1.
    listener_fd: int  # the HTTP socket
    socket_fd: int  # the socket of the first process's gRPC server for this worker


@dataclass(frozen=True)
class WorkerTimings:
    counts_timeout_s: float = 1.0
    exit_timeout_s: float = 5.0  # how long a worker may take to exit once its drain has timed out
    restart_delay_s: float = 5.0  # after a worker that ended before it served
    check_interval_s: float = HEARTBEAT_INTERVAL_S
    max_silent_checks: int = 30
    max_silent_checks_at_start: int = 300  # The first heartbeat waits for the worker's imports and its tokenizer.


DEFAULT_TIMINGS = WorkerTimings()


class WorkerPool:
    def __init__(
        self,
        config: RouterConfig,
        listener: HttpListener,
        app: ASGIApp,
        accounts: Accounts,
        latencies: Latencies,
        *,
        timings: WorkerTimings = DEFAULT_TIMINGS,
        module: str = "pdserve.router.workers",
    ) -> None:
        self._config = config
        self._listener = listener
        self._app = app
        self._accounts = accounts
        self._latencies = latencies
        self._timings = timings
        self._module = module
        self._workers: list[SupervisorService] = []
        # The counts of workers that have ended stay in the sums, which must never fall.
        self._ended_metrics: dict[str, float] = {}
        self._ended_streams: Counter[str] = Counter()

    async def run(self, stop: asyncio.Event) -> None:
        """After `stop`, it returns once the workers' responses have ended."""
        numbers = range(2, self._config.routing.workers + 1)
        await asyncio.gather(*(self._keep_running(number, stop) for number in numbers))

    async def sum_metrics(self) -> dict[str, float]:
        """Returns the sum of `count_metrics` over the workers."""
        await self._refresh_counts(pb.CountsRequest(kind=pb.CountsRequest.METRICS))
        return _add_up(self._ended_metrics, *(worker.metrics for worker in self._workers))

    async def sum_streams(self) -> Counter[str]:
        """Returns the sum of `count_streams` over the workers."""
        await self._refresh_counts(pb.CountsRequest(kind=pb.CountsRequest.STREAMS))
        return sum((worker.streams for worker in self._workers), self._ended_streams.copy())

    async def _refresh_counts(self, request: pb.CountsRequest) -> None:
        timeout_s = self._timings.counts_timeout_s
        await asyncio.gather(*(worker.refresh_counts(request, timeout_s) for worker in self._workers))

    async def _keep_running(self, number: int, stop: asyncio.Event) -> None:
        is_first_start = True
        while not stop.is_set():
            worker = SupervisorService(self._latencies)
            try:
                status = await self._run_worker(number, worker, stop)
            except (UserError, OSError) as error:
                if is_first_start:
                    raise
                # A full temporary folder or a lack of memory must not end the processes that still serve.
                log.warning("worker %d could not be started again: %s", number, error)
                await first_of(stop.wait(), asyncio.sleep(self._timings.restart_delay_s))
                continue
            if stop.is_set():
                return
            has_served = worker.serving.is_set()
            if is_first_start and not has_served:
                raise UserError(f"worker {number} did not start")
            is_first_start = False
            log.warning("worker %d ended with status %s; starting another", number, status)
            if not has_served:
                await first_of(stop.wait(), asyncio.sleep(self._timings.restart_delay_s))

    async def _run_worker(self, number: int, worker: SupervisorService, stop: asyncio.Event) -> int:
        """Runs one worker process to its end, and returns its exit status."""
        async with self._serving(worker) as socket_fd:
            config = WorkerConfig(
                router=self._config, number=number, listener_fd=self._listener.fileno(), socket_fd=socket_fd
            )
            process = await spawn(self._module, config, pass_fds=(config.listener_fd, config.socket_fd))

            async def announce() -> None:
                await worker.serving.wait()
                log.info("worker %d is serving, as process %d", number, process.pid)
                await asyncio.Future()

            self._workers.append(worker)
            try:
                await first_of(
                    process.wait(),
                    announce(),
                    self._end_when_stopped(process, stop),
                    self._kill_if_hung(number, worker, process),
                )
            finally:
                self._retire(worker)
            return await process.wait()

    @contextlib.asynccontextmanager
    async def _serving(self, worker: SupervisorService) -> AsyncIterator[int]:
        """Serves the calls of one worker. Yields the descriptor through which that worker connects."""
        server, socket_fd = private_socket.listen()
        try:
            stubs = worker_pb2_grpc
            stubs.add_SupervisorServicer_to_server(worker, server)  # type: ignore[no-untyped-call]
            stubs.add_AccountsServicer_to_server(AccountsService(self._accounts), server)  # type: ignore[no-untyped-call]
            stubs.add_HttpServicer_to_server(RelayService(self._app), server)  # type: ignore[no-untyped-call]
            await server.start()
            yield socket_fd
        finally:
            os.close(socket_fd)
            await server.stop(grace=None)

    def _retire(self, worker: SupervisorService) -> None:
        self._workers.remove(worker)
        self._ended_metrics = _add_up(self._ended_metrics, worker.metrics)
        # Its other counts of streams describe the moment, and those streams have ended with it.
        for milestone in Milestone:
            self._ended_streams[milestone.value] += worker.streams[milestone.value]

    async def _end_when_stopped(self, process: Process, stop: asyncio.Event) -> None:
        await stop.wait()
        _send_signal(process, signal.SIGTERM)
        await asyncio.sleep(self._config.cluster.drain_timeout_s + self._timings.exit_timeout_s)
        _send_signal(process, signal.SIGKILL)

    async def _kill_if_hung(self, number: int, worker: SupervisorService, process: Process) -> None:
        """Counts checks instead of reading a clock, so that a pause of this process is not held against the worker."""
        timings = self._timings
        max_silent_checks = timings.max_silent_checks_at_start
        silent_checks = 0
        while silent_checks < max_silent_checks:
            heartbeats = worker.heartbeats
            await asyncio.sleep(timings.check_interval_s)
            if worker.heartbeats == heartbeats:
                silent_checks += 1
            else:
                silent_checks = 0
                max_silent_checks = timings.max_silent_checks
        silence_s = silent_checks * timings.check_interval_s
        log.warning("worker %d has not answered for %g s, so it is killed", number, silence_s)
        _send_signal(process, signal.SIGKILL)


def _send_signal(process: Process, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.send_signal(number)


def _add_up(*shares: dict[str, float]) -> dict[str, float]:
    """Unlike the sum of `Counter`s, this keeps the zeros, such as a histogram's empty buckets."""
    total: defaultdict[str, float] = defaultdict(float)
    for share in shares:
        for key, value in share.items():
            total[key] += value
    return dict(total)
