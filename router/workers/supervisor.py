"""Both sides of the service through which the first process watches a worker and collects its figures."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping

import grpc

from pdserve.common.wire.channels import Context
from pdserve.router.observability.live.latency import Latencies
from pdserve.router.workers import worker_pb2 as pb
from pdserve.router.workers import worker_pb2_grpc

HEARTBEAT_INTERVAL_S = 1.0


class SupervisorClient:
    """The worker's side. Both methods run until the first process is gone, and then raise `grpc.RpcError`."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = worker_pb2_grpc.SupervisorStub(channel)  # type: ignore[no-untyped-call]

    async def send_heartbeats(self, latencies: Latencies) -> None:
        while True:
            first_tokens, ends = latencies.take_samples()
            samples = pb.LatencySamples()
            for at, ttft_s in first_tokens:
                samples.first_tokens.add(at=at, ttft_s=ttft_s)
            for at, ttft_s, itl_s in ends:
                samples.ends.add(at=at, ttft_s=ttft_s, itl_s=itl_s)
            await self._stub.Heartbeat(samples)
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    async def share_counts(
        self, count_metrics: Callable[[], Mapping[str, float]], count_streams: Callable[[], Mapping[str, int]]
    ) -> None:
        """Tells the first process that this worker is serving, and answers its requests for counts."""
        call = self._stub.ShareCounts()
        async for request in call:
            if request.kind == pb.CountsRequest.METRICS:
                metrics = [pb.Counts.Series(key=key, value=value) for key, value in count_metrics().items()]
                await call.write(pb.Counts(metrics=metrics))
            else:
                await call.write(pb.Counts(streams=count_streams()))


class SupervisorService(worker_pb2_grpc.SupervisorServicer):
    """The first process's side, for one worker."""

    def __init__(self, latencies: Latencies) -> None:
        self.heartbeats = 0
        self.serving = asyncio.Event()  # It stays set after the worker has ended.
        # The worker's last answers.
        self.metrics: dict[str, float] = {}
        self.streams: Counter[str] = Counter()
        self._latencies = latencies
        self._requests: asyncio.Queue[tuple[pb.CountsRequest, asyncio.Event]] = asyncio.Queue()

    async def refresh_counts(self, request: pb.CountsRequest, timeout_s: float) -> None:
        """Updates `metrics` or `streams`. A worker that is slow to answer keeps its last counts."""
        if not self.serving.is_set():
            return
        answered = asyncio.Event()
        self._requests.put_nowait((request, answered))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await answered.wait()

    async def Heartbeat(self, samples: pb.LatencySamples, context: Context) -> pb.Empty:
        self.heartbeats += 1
        self._latencies.add_samples(
            first_tokens=[(first.at, first.ttft_s) for first in samples.first_tokens],
            ends=[(end.at, end.ttft_s, end.itl_s if end.HasField("itl_s") else None) for end in samples.ends],
        )
        return pb.Empty()

    async def ShareCounts(self, answers: AsyncIterator[pb.Counts], context: Context) -> None:
        self.serving.set()
        while True:
            request, answered = await self._requests.get()
            try:
                await context.write(request)
                counts = await context.read()
                if counts is grpc.aio.EOF:
                    return
                if request.kind == pb.CountsRequest.METRICS:
                    self.metrics = {series.key: series.value for series in counts.metrics}
                else:
                    self.streams = Counter(dict(counts.streams))
            except grpc.aio.BaseError:  # The worker has just ended.
                return
            finally:
                answered.set()
