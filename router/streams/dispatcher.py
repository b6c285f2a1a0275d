"""Keeps every stream on a node that suits it: admits, places, resumes, migrates, and waits when there is none."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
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
from pdserve.router.streams.record import Record
from pdserve.router.streams.stream import Phase, Stream
from pdserve.router.streams.waiting import Waiting

log = logging.getLogger(__name__)

_REVIEW_INTERVAL_S = 0.1


class Dispatcher:
    def __init__(self, fleet: Fleet, settings: RouterSettings, nodes_expected: int = 1) -> None:
        self.streams: set[Stream] = set()
        self.milestones: Counter[Milestone] = Counter()
        self._fleet = fleet
        self._settings = settings
        self._nodes_expected = nodes_expected
        self._placer = Placer(
            settings.remote_prefill_min_tokens,
            random.Random(),
            gap_target_s=(settings.slo_itl_ms or 0) / 1000,
            ttft_target_s=(settings.slo_ttft_ms or 0) / 1000,
        )
        self._roster = NodeIndex(fleet.views)
        self._fit = set(self._roster.decoders)  # the nodes on which a stream may stay
        self._under_review: set[Stream] = set()
        self._backlog = Backlog()
        self._unanswered = Waiting()
        self._followers: dict[Stream, list[Stream]] = {}
        self._parked: dict[Stream, asyncio.TimerHandle] = {}
        self._awaiting_node: set[asyncio.Timeout] = set()
        self._has_given_up = False
        self._max_model_len: dict[str, int] = {}
        fleet.metrics.registry.register(MilestoneMetrics(self.milestones))
        fleet.on_change = self._on_fleet_change

    def unready_reason(self) -> str | None:
        ready = len(self._roster.ready)
        if ready >= self._nodes_expected:
            return None
        if ready:
            return f"{ready} of {self._nodes_expected} nodes are ready"
        others = [
            f"{view.member.id} is {view.state} {view.detail and f'({view.detail})'}" for view in self._fleet.views
        ]
        return "; ".join(["no node is ready", *map(str.strip, others[:3])])

    def known_max_model_len(self, model_key: str) -> int | None:
        return self._max_model_len.get(model_key)

    def is_simulated(self, model_key: str) -> bool:
        return any(view.member.backend == "sim" for view in self._roster.ready if view.model_key == model_key)

    async def max_model_len(self, model_key: str) -> int:
        await self.wait_for(lambda: model_key in self._max_model_len)
        return self._max_model_len[model_key]

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Lets a request wait, within the bounds on time and on numbers, for what the first node will bring."""
        if condition():
            return
        if len(self._awaiting_node) >= self._settings.max_waiting:
            raise self._refused(OverloadedError("too many requests are waiting for a node"))
        self._awaiting_node.add(patience := asyncio.timeout(0 if self._has_given_up else self._settings.node_wait_s))
        try:
            async with patience:
                await self._fleet.wait_until(condition)
        except TimeoutError:
            raise self._refused(self._unavailable()) from None
        finally:
            self._awaiting_node.remove(patience)

    def start(self, requests: list[GenerationRequest]) -> list[Generation]:
        if self._has_given_up:
            raise self._refused(self._unavailable())
        limit = self._settings.max_waiting * max(1, len(self._roster.takers))
        if not self._unanswered.has_room(requests[0].origin.tenant, len(requests), limit):
            waiting = self._unanswered.in_cluster
            raise self._refused(OverloadedError(f"the cluster is overloaded: {waiting} requests are waiting"))
        streams = [self._open(request) for request in requests]
        for request, stream in zip(requests, streams, strict=True):
            if request.choice == 0:
                followers = self._followers[stream] = []
                self.place(stream)
            else:
                followers.append(stream)
        return list(streams)

    def start_at(self, request: GenerationRequest, placement: Placement) -> Stream:
        stream = self._open(request)
        self._start(stream, replace(placement, gap_target_s=self._placer.gap_target_s))
        return stream

    def place(self, stream: Stream) -> None:
        self.soon(stream, partial(self._place_or_park, stream))

    def soon(self, stream: Stream, job: Callable[[], None]) -> None:
        self._backlog.run(stream.tenant, partial(stream.guard, job))

    def note(self, stream: Stream, milestone: Milestone) -> None:
        self.milestones[milestone] += 1
        if milestone in (Milestone.ANSWERED, Milestone.ENDED):
            self._unanswered.discard(stream)
            self._start_followers(stream)
        if milestone is Milestone.ENDED:
            self.streams.remove(stream)
            self._unpark(stream)

    async def run(self) -> None:
        """Looks again at intervals, since a stream that could not move yet may now be able to."""
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL_S)
            self._unanswered.reported = sum(view.report.waiting for view in self._roster.takers)
            self._review()

    def give_up(self) -> None:
        """Fails every request, from now on too, so that the clients of a router that must end learn why."""
        self._has_given_up = True
        if self.streams:
            log.warning("ending %d streams that did not finish within --drain-timeout-s", len(self.streams))
        self._followers.clear()  # or the end of a first choice would start them
        for stream in list(self.streams):
            stream.fail(self._unavailable())
        for patience in self._awaiting_node:
            if not patience.expired():
                patience.reschedule(0)

    def _open(self, request: GenerationRequest) -> Stream:
        stream = Stream(request, self, Record(request, self._fleet.metrics))
        self.streams.add(stream)
        self._unanswered.add(stream)
        return stream

    def _start_followers(self, first: Stream) -> None:
        """A prompt's other choices start where the first has just left its KV, so it is computed and moved once."""
        node = first.attempt.link.view if first.attempt else None
        for stream in self._followers.pop(first, ()):
            self.soon(stream, partial(self._follow, stream, node))

    def _follow(self, stream: Stream, node: NodeView | None) -> None:
        if node is None or node.unreachable:
            self._place_or_park(stream)
        elif stream in self.streams:
            node.note_work(time.monotonic(), 1, 0)
            self._start(stream, Placement(node, gap_target_s=self._placer.gap_target_s))

    def _place_or_park(self, stream: Stream) -> None:
        if stream not in self.streams or stream.attempt:  # It has ended or been placed while this job waited.
            return
        if not self._try_to_place(stream) and stream not in self._parked:
            give_up = asyncio.get_running_loop().call_later
            self._parked[stream] = give_up(self._settings.node_wait_s, lambda: stream.fail(self._unavailable()))

    def _on_fleet_change(self) -> None:
        self._roster = NodeIndex(self._fleet.views)
        self._fit = set(self._roster.decoders)
        if ready := self._roster.ready:
            # The least, so that any node can resume any stream.
            longest_first = sorted(ready, key=lambda view: -view.member.max_model_len)
            self._max_model_len |= {view.model_key: view.member.max_model_len for view in longest_first}
            if len(ready) >= self._nodes_expected:
                self._nodes_expected = 1  # Once all have come, one is enough.
            for stream in list(self._parked):
                self.place(stream)
        self._review()

    def _review(self) -> None:
        """Moves streams off nodes that are stalled, leaving, or meant for prefill."""
        fit = self._fit
        if not any(link.has_attempts and link.view not in fit for link in self._fleet.links.values()):
            return
        for stream in [s for s in self.streams if s.successor or (s.attempt and s.attempt.link.view not in fit)]:
            if stream not in self._under_review:
                self._under_review.add(stream)
                self.soon(stream, partial(self._review_one, stream))

    def _review_one(self, stream: Stream) -> None:
        self._under_review.remove(stream)
        if stream.successor and stream.successor.link.view.state is not NodeState.READY:
            stream.lose(stream.successor)
        if (attempt := stream.attempt) is None or (node := attempt.link.view) in self._fit:
            return
        if node.state is NodeState.STALLED:
            if self._try_to_place(stream):
                stream.count_resume()
        elif attempt.phase is Phase.QUEUED:  # It has no KV to lose.
            if self._placer.better_than(node, stream.job, self._roster):
                self._try_to_place(stream)
        elif attempt.phase is Phase.DECODING:
            self._migrate(stream, node)

    def _migrate(self, stream: Stream, source: NodeView) -> None:
        if stream.successor or stream.tokens_left <= FINISH_IN_PLACE_TOKENS or time.monotonic() < stream.may_migrate_at:
            return
        if placement := self._placer.place_move(stream.job, source, self._roster, time.monotonic()):
            stream.migrate(self._fleet.links[placement.decoder.member.id], placement)

    def _try_to_place(self, stream: Stream) -> bool:
        placement = self._placer.place(stream.job, self._roster, time.monotonic())
        if placement:
            self._start(stream, placement)
        return placement is not None

    def _start(self, stream: Stream, placement: Placement) -> None:
        self._unpark(stream)
        stream.start(self._fleet.links[placement.decoder.member.id], placement)

    def _unpark(self, stream: Stream) -> None:
        if timer := self._parked.pop(stream, None):
            timer.cancel()

    def _refused(self, error: OverloadedError | UnavailableError) -> Exception:
        """Counts a request that never became a stream, and so has no record."""
        self._fleet.metrics.failed.labels(error.cause).inc()
        return error

    def _unavailable(self) -> UnavailableError:
        if self._has_given_up:
            return UnavailableError("the router is stopping, and could not wait for this request to finish")
        reason = self.unready_reason() or "no ready node has this stream's weights and room for its length"
        return UnavailableError(f"waited {self._settings.node_wait_s:g} s for a node: {reason}")
