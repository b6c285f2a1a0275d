"""Sends requests at their times and records when each chunk of each answer arrives."""

import asyncio
import resource
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.requests import Request
from pdserve.bench.load.stream import StreamError, StreamReader, error_message
from pdserve.bench.load.target import Target, resolve
from pdserve.bench.report.wording import printable

ENCODE_AHEAD_BYTES = 128 << 20
# Nothing is encoded this close to a request's time, since encoding could make the request late.
_ENCODE_MARGIN_S = 0.02
# This is below uvicorn's 5 s, so that a request is never written to a connection that the server is closing.
_KEEPALIVE_S = 2.0


class _EncodedRequest(NamedTuple):
    at_s: float
    body: bytes
    outcome: Outcome


class _EncodedQueue:
    """Encodes the next requests ahead of their time, within a memory budget."""

    def __init__(self, target: Target, requests: Sequence[Request]) -> None:
        self._target = target
        self._requests = iter(requests)
        self._encoded: deque[_EncodedRequest] = deque()
        self._size_bytes = 0

    def encode_one(self) -> bool:
        """Returns False if the budget is used up or no request is left."""
        if self._size_bytes >= ENCODE_AHEAD_BYTES:
            return False
        request = next(self._requests, None)
        if request is None:
            return False
        outcome = Outcome(max_tokens=request.max_tokens, input_tokens=len(request.prompt), due_s=request.at_s)
        body = b""
        if self._target.fits(len(request.prompt), request.max_tokens):
            body = self._target.encode(request)
        else:
            outcome.error = f"not sent: longer than the server's max_model_len of {self._target.max_model_len}"
        self._encoded.append(_EncodedRequest(at_s=request.at_s, body=body, outcome=outcome))
        self._size_bytes += len(body)
        return True

    def pop(self) -> _EncodedRequest | None:
        if not self._encoded and not self.encode_one():
            return None
        request = self._encoded.popleft()
        self._size_bytes -= len(request.body)
        return request


async def drive(
    target: Target,
    requests: Sequence[Request],
    *,
    max_concurrency: int | None = None,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    """Sends `requests`, which are in order of time, and returns an outcome for each, in that order.

    `on_outcome` is called as each request ends, so a caller can show progress and keep the results of a cancelled run.
    """
    target = await resolve(target)
    _raise_open_file_limit()
    queue = _EncodedQueue(target, requests)
    while queue.encode_one():
        await asyncio.sleep(0)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
        timeout=aiohttp.ClientTimeout(connect=target.timeout_s, sock_read=target.timeout_s),
        cookie_jar=aiohttp.DummyCookieJar(),  # A load balancer's cookie would pin the whole run to one replica.
        # A proxy that compresses the stream would delay its chunks.
        headers={**target.headers, "Content-Type": "application/json", "Accept-Encoding": "identity"},
    )
    slots = asyncio.Semaphore(max_concurrency or len(requests))
    outcomes = []
    slot_freed_s = 0.0
    start_s = time.perf_counter()

    def clock_s() -> float:
        return time.perf_counter() - start_s

    async def send(request: _EncodedRequest, due_s: float) -> None:
        outcome = request.outcome
        if outcome.error is None:
            outcome.sent_s = clock_s()
            outcome.late_s = max(0.0, outcome.sent_s - due_s)
            outcome.error = await _stream_answer(session, target, request, clock_s)
        if outcome.error is not None:
            outcome.ended_s = clock_s()
        slots.release()
        on_outcome(outcome)

    async with session, asyncio.TaskGroup() as tasks:
        while request := queue.pop():
            while request.at_s - clock_s() > _ENCODE_MARGIN_S:
                await asyncio.sleep(0.001)  # This lets sending and reading go before encoding.
                if not queue.encode_one():
                    break
            wait_s = request.at_s - clock_s()
            if wait_s > 0:
                await asyncio.sleep(wait_s)
            must_wait = slots.locked()
            await slots.acquire()
            if must_wait:
                slot_freed_s = clock_s()
            outcomes.append(request.outcome)
            # A request that waited for a slot is late only from the moment at which the slot became free.
            tasks.create_task(send(request, due_s=max(request.at_s, slot_freed_s)))
    return outcomes


async def _stream_answer(
    session: aiohttp.ClientSession, target: Target, request: _EncodedRequest, clock_s: Callable[[], float]
) -> str | None:
    """Streams one answer into its outcome, and returns the cause if it failed."""
    reader = StreamReader(request.outcome)
    try:
        async with session.post(target.endpoint, data=request.body, allow_redirects=False) as response:
            if response.status != 200:
                return f"HTTP {response.status}: {error_message(await response.read())}"
            if response.content_type == "application/json":
                return f"the answer is not a stream: {error_message(await response.read())}"
            while piece := await response.content.readany():
                reader.feed(piece, clock_s())
        reader.close(clock_s())
    except StreamError as error:
        return str(error)
    except TimeoutError:
        return f"the server was silent for {target.timeout_s:g} s"
    except aiohttp.ClientPayloadError:
        return "the connection broke in mid-stream"
    except (aiohttp.ClientError, OSError) as error:
        return f"connection failed: {printable(str(error)) or type(error).__name__}"
    return None


def _raise_open_file_limit() -> None:
    # The usual soft limit of 1,024 open files would fail requests that the server could have served.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
