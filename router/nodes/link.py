"""A router's connection to one node: the call that carries tokens, and the call that carries reports."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import grpc

from pdserve.common.registry.records import PROTOCOL_VERSION, NodeState
from pdserve.common.runtime.tasks import first_of
from pdserve.common.sampling import Logprobs
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Credentials, NodeCall, NodeChannel, describe
from pdserve.common.wire.prompt import TOKEN_BYTES
from pdserve.common.wire.sampling import read_logprobs
from pdserve.common.wording import counted
from pdserve.router.nodes.media_call import serve_media
from pdserve.router.nodes.view import CONNECTING, NodeView
from pdserve.router.observability.events import EventKind, Events
from pdserve.router.observability.metrics import Metrics

RECONNECT_DELAY_S = 0.25

_FALLBACK_EVENT_INTERVAL_S = 10.0
_TOKENS_PER_MESSAGE = 1 << 17
_CALL_ERRORS = (grpc.RpcError, TimeoutError, ConnectionError, asyncio.InvalidStateError)
_attempt_numbers = itertools.count(1)


class AttemptListener(Protocol):
    def on_token(self, position: int, token: int) -> None: ...

    def on_logprobs(self, position: int, logprobs: Logprobs) -> None: ...

    def on_notice(self, notice: pb.Notice) -> None: ...

    def on_lost(self) -> None: ...


class NodeLink:
    """Sends a node the router's orders, and passes what the node sends to the attempt that it is for.

    Whatever comes for an attempt that has been cancelled, or lost with a connection, is dropped here.

    The node becomes reachable with its first report, which is read only after it has proved the token and its record.
    """

    def __init__(
        self,
        view: NodeView,
        credentials: Credentials,
        *,
        events: Events,
        metrics: Metrics,
        on_change: Callable[[], None],
        silence_s: float,
        reconnect_delay_s: float,
    ) -> None:
        self.view = view
        self.registered = True
        self._credentials = credentials
        self._events = events
        self._metrics = metrics
        self._on_change = on_change
        self._silence_s = silence_s
        self._reconnect_delay_s = reconnect_delay_s
        self._last_fallback_event_at = 0.0
        self._listeners: dict[int, AttemptListener] = {}  # by attempt number
        self._outbox: deque[pb.Commands] = deque()
        self._outbox_tokens = 0  # the size of the outbox's last message
        self._has_orders = asyncio.Event()

    @property
    def has_attempts(self) -> bool:
        return bool(self._listeners)

    def start(self, start: pb.Start, listener: AttemptListener) -> int:
        """Starts an attempt on the node, and returns its number."""
        start.attempt = next(_attempt_numbers)
        self._listeners[start.attempt] = listener
        size_tokens = (len(start.prompt.tokens) + start.rules.ByteSize()) // TOKEN_BYTES
        self._orders_with_room(size_tokens).starts.append(start)
        return start.attempt

    def release(self, attempt: int, tokens: list[int]) -> None:
        """Lets a held attempt decode. `tokens` are those that were made since its start."""
        self._orders_with_room(len(tokens)).releases.add(attempt=attempt, tokens=tokens)

    def end(self, attempt: int, *, finished: bool = False) -> None:
        """Stops listening to an attempt, and cancels it unless the node has `finished` it."""
        if self._listeners.pop(attempt, None) and not finished:
            self._orders_with_room(1).cancels.append(attempt)

    async def run(self) -> None:
        """Connects again and again. A node is given up only when it is both out of the registry and out of reach."""
        view = self.view
        protocol = view.member.fingerprint.protocol
        if protocol != PROTOCOL_VERSION:
            # A rolling upgrade has such nodes. They could prove nothing, so they are not called, and are no loss.
            view.unreachable = f"it speaks protocol {protocol}, and the router {PROTOCOL_VERSION}"
            self._on_change()
            while self.registered:
                await asyncio.sleep(self._reconnect_delay_s)
        while self.registered:
            channel = self._credentials.connect(view.member.id, view.member.address, view.member)
            try:
                generate = channel.call("Generate")
                jobs = [self._receive(generate), self._send(generate), self._watch(channel)]
                if view.member.has_encoder:
                    jobs.append(serve_media(view, self._credentials, reconnect_delay_s=self._reconnect_delay_s))
                await first_of(*jobs)
            except _CALL_ERRORS as error:
                self._mark_unreachable(describe(error))
            finally:
                await channel.close()
            await asyncio.sleep(self._reconnect_delay_s)

    def _orders_with_room(self, tokens: int) -> pb.Commands:
        """Returns the outgoing message to which an order of this size should be added."""
        if not self._outbox or self._outbox_tokens + tokens > _TOKENS_PER_MESSAGE:
            self._outbox.append(pb.Commands())
            self._outbox_tokens = 0
        self._outbox_tokens += tokens
        self._has_orders.set()
        return self._outbox[-1]

    async def _send(self, call: NodeCall) -> None:
        while True:
            await self._has_orders.wait()
            self._has_orders.clear()
            while self._outbox:
                try:
                    await call.write(self._outbox.popleft())
                except _CALL_ERRORS:
                    await asyncio.Future()  # `_receive` ends the call, once it has the node's last messages.

    async def _receive(self, call: NodeCall) -> None:
        listeners = self._listeners
        async for progress in call:
            planned_s = progress.planned_s
            if planned_s and progress.attempts:
                self.view.overruns.note_arrival(time.monotonic(), progress.attempts[0], planned_s)
            for logprobs in progress.logprobs:
                if listener := listeners.get(logprobs.attempt):
                    listener.on_logprobs(logprobs.position, read_logprobs(logprobs))
            for notice in progress.notices:
                if listener := listeners.get(notice.attempt):
                    listener.on_notice(notice)
            for attempt, position, token in zip(progress.attempts, progress.positions, progress.tokens, strict=True):
                if listener := listeners.get(attempt):
                    listener.on_token(position, token)
            if progress.wants_receipt:
                self._orders_with_room(0).receipt = True
        raise ConnectionError("it ended the call")

    async def _watch(self, channel: NodeChannel) -> None:
        view = self.view
        call = channel.call("Watch")
        for number in itertools.count():
            async with asyncio.timeout(self._silence_s):
                report = await call.read()
            if report is grpc.aio.EOF or report.number != number:
                # The view of the node's cache now has a hole. A new call brings a new snapshot.
                raise ConnectionError("its reports broke off")
            previous = view.report
            previous_state = "" if view.unreachable else previous.state
            view.take_report(report, time.monotonic())
            if number:
                self._announce_fallbacks(previous, report)
            if report.state != previous_state:
                state = view.state if view.assignment.drained else report.state
                detail = f": {report.detail}" if report.detail else ""
                self._events.add(EventKind.NODE, f"{view.name} is {state}{detail}")
                self._on_change()

    def _announce_fallbacks(self, previous: pb.Report, report: pb.Report) -> None:
        name = self.view.name
        now = time.monotonic()
        has_new_failures = report.loan_failures > previous.loan_failures
        if has_new_failures and now - self._last_fallback_event_at > _FALLBACK_EVENT_INTERVAL_S:
            self._last_fallback_event_at = now
            self._events.add(EventKind.FALLBACK, f"{name} computes KV itself after {report.last_loan_failure}")
        for lender, path in report.paths.items():
            previous_path = previous.paths.get(lender, path)
            if previous_path != path:
                self._events.add(EventKind.FALLBACK, f"{name} reads from {lender} over {path}, not {previous_path}")

    def _mark_unreachable(self, reason: str) -> None:
        view = self.view
        lost = list(self._listeners.values())
        if view.report.state == NodeState.STOPPING and not lost and not view.unreachable:
            self._events.add(EventKind.NODE, f"{view.name} has stopped")
        elif view.unreachable == CONNECTING:
            self._events.add(EventKind.DEATH, f"{view.name} is unreachable: {reason}")
        elif not view.unreachable:
            self._metrics.node_losses.inc()
            streams = counted(len(lost), "stream")
            self._events.add(EventKind.DEATH, f"{view.name} is unreachable, with {streams} to resume: {reason}")
        view.unreachable = reason
        self._listeners.clear()
        self._outbox.clear()
        for listener in lost:
            listener.on_lost()
        self._on_change()
