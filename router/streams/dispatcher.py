"""Keeps every stream on a node that suits it: admits, places, resumes and migrates streams, or has them wait."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from pdserve.common.registry.records import NodeState
from pdserve.common.settings import RouterSettings
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.nodes.placement import FINISH_IN_PLACE_TOKENS, Placement, Placer
from pdserve.router.nodes.view import NodeView
from pdserve.router.streams.backlog import Backlog
from pdserve.router.streams.generation import Generation, GenerationRequest, OverloadedError, UnavailableError
from pdserve.router.streams.milestones import Milestone, MilestoneMetrics
from pdserve.router.streams.record import RequestRecord
from pdserve.router.streams.retries import Backoff
from pdserve.router.streams.stream import Phase, Stream
from pdserve.router.streams.waiting import WaitingStreams

log = logging.getLogger(__name__)

_MAX_NODES_IN_REASON = 3


@dataclass(frozen=True)
class DispatchTimings:
    review_interval_s: float = 0.1
    cpu_per_turn_s: float = 0.005  # how long the starts and ends of streams may hold the event loop at a time
    backoff: Backoff = field(default_factory=Backoff)


DEFAULT_TIMINGS = DispatchTimings()


class Dispatcher:
    """Implements `Cluster` for the API, and `StreamOwner` for its streams."""

    def __init__(
        self,
        fleet: Fleet,
        settings: RouterSettings,
        nodes_expected: int = 1,
        *,
        timings: DispatchTimings = DEFAULT_TIMINGS,
    ) -> None:
        self.streams: set[Stream] = set()
        self.milestones: Counter[Milestone] = Counter()
        self._fleet = fleet
        self._settings = settings
        self._timings = timings
        self._nodes_expected = nodes_expected
        self._placer = Placer(
            settings.remote_prefill_min_tokens,
            random.Random(),
            itl_target_s=(settings.slo_itl_ms or 0) / 1000,
            ttft_target_s=(settings.slo_ttft_ms or 0) / 1000,
        )
        self._node_index = NodeIndex(fleet.views)
        self._ready_decoders = set(self._node_index.decoders)  # A stream may stay only on one of these nodes.
        self._max_model_len: dict[str, int] = {}  # by model key
        self._backlog = Backlog(timings.cpu_per_turn_s)
        self._waiting = WaitingStreams()
        self._under_review: set[Stream] = set()
        # A prompt's other choices wait until its first choice has a token.
        self._other_choices: dict[Stream, list[Stream]] = {}
        # A stream that no node can take is parked, with the timer that will fail it.
        self._parked: dict[Stream, asyncio.TimerHandle] = {}
        # These are the timeouts of the requests in `wait_for`, which have no stream yet.
        self._awaiting_node: set[asyncio.Timeout] = set()
        self._has_given_up = False
        fleet.metrics.registry.register(MilestoneMetrics(self.milestones))
        fleet.on_change = self._on_fleet_change

    def unready_reason(self) -> str | None:
        num_ready = len(self._node_index.ready)
        if num_ready >= self._nodes_expected:
            return None
        if num_ready:
            return f"{num_ready} of {self._nodes_expected} nodes are ready"
        reasons = ["no node is ready"]
        for view in self._fleet.views[:_MAX_NODES_IN_REASON]:
            detail = f" ({view.detail})" if view.detail else ""
            reasons.append(f"{view.member.id} is {view.state}{detail}")
        return "; ".join(reasons)

    def known_max_model_len(self, model_key: str) -> int | None:
        return self._max_model_len.get(model_key)

    def is_simulated(self, model_key: str) -> bool:
        return any(view.member.backend == "sim" for view in self._node_index.ready if view.model_key == model_key)

    def lacks_encoder(self, model_key: str) -> bool:
        members = [view.member for view in self._node_index.ready if view.model_key == model_key]
        return bool(members) and not any(member.has_encoder for member in members)

    async def max_model_len(self, model_key: str) -> int:
        await self.wait_for(lambda: model_key in self._max_model_len)
        return self._max_model_len[model_key]

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Lets a request wait for what the first node will bring, within --node-wait-s and --max-waiting."""
        if condition():
            return
        if len(self._awaiting_node) >= self._settings.max_waiting:
            raise self._count_refusal(OverloadedError("too many requests are waiting for a node"))
        timeout = asyncio.timeout(0 if self._has_given_up else self._settings.node_wait_s)
        self._awaiting_node.add(timeout)
        try:
            async with timeout:
                await self._fleet.wait_until(condition)
        except TimeoutError:
            raise self._count_refusal(self._unavailable_error()) from None
        finally:
            self._awaiting_node.remove(timeout)

    def start(self, requests: list[GenerationRequest]) -> list[Generation]:
        if self._has_given_up:
            raise self._count_refusal(self._unavailable_error())
        limit = self._settings.max_waiting * max(1, len(self._node_index.takers))
        if not self._waiting.has_room(tenant=requests[0].origin.tenant, count=len(requests), limit=limit):
            waiting = self._waiting.in_cluster
            raise self._count_refusal(OverloadedError(f"the cluster is overloaded: {waiting} requests are waiting"))
        streams = [self._open(request) for request in requests]
        other_choices: list[Stream] = []
        for request, stream in zip(requests, streams, strict=True):
            if request.choice == 0:
                other_choices = []
                self._other_choices[stream] = other_choices
                self.place(stream)
            else:
                other_choices.append(stream)
        return list(streams)

    def start_at(self, request: GenerationRequest, placement: Placement) -> Stream:
        """Starts a request on nodes that the caller has chosen."""
        stream = self._open(request)
        self._start(stream, replace(placement, itl_target_s=self._placer.itl_target_s))
        return stream

    def place(self, stream: Stream) -> None:
        self.run_soon(stream, partial(self._place_or_park, stream))

    def run_soon(self, stream: Stream, job: Callable[[], None]) -> None:
        self._backlog.run(stream.tenant, partial(stream.guard, job))

    def note(self, stream: Stream, milestone: Milestone) -> None:
        self.milestones[milestone] += 1
        if milestone in (Milestone.ANSWERED, Milestone.ENDED):
            self._waiting.discard(stream)
            self._start_other_choices(stream)
        if milestone is Milestone.ENDED:
            self.streams.remove(stream)
            self._unpark(stream)

    async def run(self) -> None:
        """Reviews the streams at intervals, since one that could not move yet may now be able to."""
        while True:
            await asyncio.sleep(self._timings.review_interval_s)
            self._waiting.reported_by_nodes = sum(view.report.waiting for view in self._node_index.takers)
            self._review()

    def give_up(self) -> None:
        """Fails every request, and every later one, so that the clients of a router that must end learn why."""
        self._has_given_up = True
        if self.streams:
            log.warning("ending %d streams that did not finish within --drain-timeout-s", len(self.streams))
        self._other_choices.clear()  # Otherwise the end of a first choice would start them.
        for stream in list(self.streams):
            stream.fail(self._unavailable_error())
        for timeout in self._awaiting_node:
            if not timeout.expired():
                timeout.reschedule(0)

    def _open(self, request: GenerationRequest) -> Stream:
        record = RequestRecord(request, self._fleet.metrics)
        stream = Stream(request, owner=self, record=record, backoff=self._timings.backoff)
        self.streams.add(stream)
        self._waiting.add(stream)
        return stream

    def _start_other_choices(self, first_choice: Stream) -> None:
        """They start on the node that has the first choice's KV, so the prompt is computed and moved only once."""
        node = first_choice.attempt.link.view if first_choice.attempt else None
        for stream in self._other_choices.pop(first_choice, ()):
            self.run_soon(stream, partial(self._start_other_choice, stream, node))

    def _start_other_choice(self, stream: Stream, node: NodeView | None) -> None:
        if node is None or node.unreachable:
            self._place_or_park(stream)
        elif stream in self.streams:
            node.note_work(time.monotonic(), sequences=1, prefill_s=0)
            self._start(stream, Placement(node, itl_target_s=self._placer.itl_target_s))

    def _place_or_park(self, stream: Stream) -> None:
        if stream not in self.streams or stream.attempt:  # The stream ended or was placed while this job waited.
            return
        if not self._try_to_place(stream) and stream not in self._parked:
            self._parked[stream] = asyncio.get_running_loop().call_later(
                self._settings.node_wait_s, lambda: stream.fail(self._unavailable_error())
            )

    def _on_fleet_change(self) -> None:
        self._node_index = NodeIndex(self._fleet.views)
        self._ready_decoders = set(self._node_index.decoders)
        if ready := self._node_index.ready:
            # Each model is left with the shortest limit among its nodes, so that any node can resume any stream.
            for view in sorted(ready, key=lambda view: view.member.max_model_len, reverse=True):
                self._max_model_len[view.model_key] = view.member.max_model_len
            if len(ready) >= self._nodes_expected:
                self._nodes_expected = 1  # Once all nodes have come, one is enough for the router to stay ready.
            for stream in list(self._parked):
                self.place(stream)
        self._review()

    def _review(self) -> None:
        """Moves streams off nodes that are stalled, leaving, or meant for prefill."""
        decoders = self._ready_decoders
        if not any(link.has_attempts and link.view not in decoders for link in self._fleet.links.values()):
            return
        to_review = [
            stream
            for stream in self.streams
            if stream.successor or (stream.attempt and stream.attempt.link.view not in decoders)
        ]
        for stream in to_review:
            if stream not in self._under_review:
                self._under_review.add(stream)
                self.run_soon(stream, partial(self._review_stream, stream))

    def _review_stream(self, stream: Stream) -> None:
        self._under_review.remove(stream)
        if stream.successor and stream.successor.link.view.state is not NodeState.READY:
            stream.lose(stream.successor)
        attempt = stream.attempt
        if attempt is None or attempt.link.view in self._ready_decoders:
            return
        node = attempt.link.view
        if node.state is NodeState.STALLED:
            if self._try_to_place(stream):
                stream.count_resume()
        elif attempt.phase is Phase.QUEUED:  # The stream has no KV to lose yet.
            if self._placer.better_than(node, stream.job, self._node_index):
                self._try_to_place(stream)
        elif attempt.phase is Phase.DECODING:
            self._migrate(stream, node)

    def _migrate(self, stream: Stream, source: NodeView) -> None:
        now = time.monotonic()
        if stream.successor or stream.tokens_left <= FINISH_IN_PLACE_TOKENS:
            return
        if not stream.migration_backoff.allows_try(now):
            return
        if placement := self._placer.place_move(stream.job, source, self._node_index, now):
            stream.migrate(self._fleet.links[placement.decoder.member.id], placement)

    def _try_to_place(self, stream: Stream) -> bool:
        placement = self._placer.place(stream.job, self._node_index, time.monotonic())
        if placement:
            self._start(stream, placement)
        return placement is not None

    def _start(self, stream: Stream, placement: Placement) -> None:
        self._unpark(stream)
        stream.start(self._fleet.links[placement.decoder.member.id], placement)

    def _unpark(self, stream: Stream) -> None:
        if timer := self._parked.pop(stream, None):
            timer.cancel()

    def _count_refusal(self, error: OverloadedError | UnavailableError) -> Exception:
        """Counts a request that never became a stream, and so has no record. Returns `error`."""
        self._fleet.metrics.failed.labels(error.cause).inc()
        return error

    def _unavailable_error(self) -> UnavailableError:
        if self._has_given_up:
            return UnavailableError("the router is stopping, and could not wait for this request to finish")
        reason = self.unready_reason() or "no ready node has this stream's weights and room for its length"
        return UnavailableError(f"waited {self._settings.node_wait_s:g} s for a node: {reason}")
