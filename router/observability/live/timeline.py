"""The last hour of the cluster, sampled from the nodes' reports, in bounded memory."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from pdserve.common.registry.records import NodeState
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.live.latency import Window

INTERVAL_S = 2.0
KEPT_S = 3600.0
_SPANS_PER_NODE = 100
_DEPARTED_NODES = 200
_GONE = "gone"


class _Pool(msgspec.Struct, gc=False):
    """The sums over the nodes of one role."""

    ready: int = 0
    running: int = 0
    waiting: int = 0
    kv_blocks_in_use: int = 0
    kv_blocks: int = 0
    prompt_tokens_per_s: float = 0.0


class _Sample(msgspec.Struct, gc=False):
    time: float
    pools: dict[Role, _Pool]
    unready: int
    latency: Window


class Node(msgspec.Struct, gc=False):
    id: str
    place: str
    simulated: bool
    spans: list[tuple[float, str]]  # from when it had which role or, while it was not ready, which state
    running: int
    waiting: int
    kv_share: float


@dataclass(slots=True)
class _Lane:
    node: Node
    prompt_tokens: int | None = None
    spans: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=_SPANS_PER_NODE))

    def mark(self, time: float, label: str) -> None:
        if not self.spans or self.spans[-1][1] != label:
            self.spans.append((time, label))


class Timeline:
    """Times are seconds since the epoch, like those of the events that are shown beside them."""

    def __init__(self) -> None:
        self.time = 0.0  # of the last sample
        # Encoded once, since a page that is opened asks for all of them.
        self._samples: deque[tuple[float, msgspec.Raw]] = deque(maxlen=round(KEPT_S / INTERVAL_S))
        self._lanes: dict[str, _Lane] = {}

    def sample(self, time: float, views: Iterable[NodeView], latency: Window) -> None:
        time = round(max(time, self.time + INTERVAL_S / 10), 2)  # A clock that is set back must not undo the order.
        pools = {role: _Pool() for role in Role}
        unready = 0
        present = set()
        computed: Counter[Role] = Counter()
        for view in views:
            member = view.member
            report = view.report
            role = view.assignment.role
            state = view.state
            present.add(member.id)
            if (lane := self._lanes.get(member.id)) is None:
                node = Node(member.id, member.pod or member.host, member.backend == "sim", [], 0, 0, 0.0)
                lane = self._lanes[member.id] = _Lane(node)
            lane.mark(time, role if state is NodeState.READY else state)
            pool = pools[role]
            pool.ready += state is NodeState.READY
            unready += state is not NodeState.READY
            if view.unreachable:
                _empty(lane)
                continue
            lane.node.running = report.running
            lane.node.waiting = report.waiting
            lane.node.kv_share = round(report.kv_blocks_in_use / member.kv_blocks, 3)
            pool.running += report.running
            pool.waiting += report.waiting
            pool.kv_blocks_in_use += report.kv_blocks_in_use
            pool.kv_blocks += member.kv_blocks
            if lane.prompt_tokens is not None:
                computed[role] += max(0, report.prompt_tokens_computed - lane.prompt_tokens)
            lane.prompt_tokens = report.prompt_tokens_computed
        for role, tokens in computed.items():
            pools[role].prompt_tokens_per_s = round(tokens / (time - self.time), 1)
        self._see_off(time, self._lanes.keys() - present)
        self._samples.append((time, msgspec.Raw(msgspec.json.encode(_Sample(time, pools, unready, latency)))))
        self.time = time

    def samples(self, since: float) -> list[msgspec.Raw]:
        first = bisect_right(self._samples, since, key=lambda sample: sample[0])
        return [encoded for _, encoded in islice(self._samples, first, None)]

    def nodes(self, since: float) -> list[Node]:
        """Every node as it is now, with those of its spans that began after `since`."""
        for lane in self._lanes.values():
            is_news = lane.spans[-1][0] > since
            lane.node.spans = [span for span in lane.spans if span[0] > since] if is_news else []
        return [lane.node for lane in self._lanes.values()]

    def _see_off(self, time: float, departed: set[str]) -> None:
        for node_id in departed:
            self._lanes[node_id].mark(time, _GONE)
            _empty(self._lanes[node_id])
        latest_first = sorted(((self._lanes[node_id].spans[-1][0], node_id) for node_id in departed), reverse=True)
        for rank, (left, node_id) in enumerate(latest_first):
            if rank >= _DEPARTED_NODES or left < time - KEPT_S:
                del self._lanes[node_id]


def _empty(lane: _Lane) -> None:
    """The last report of a node that is out of reach says nothing about the present."""
    lane.node.running = 0
    lane.node.waiting = 0
    lane.node.kv_share = 0.0
    lane.prompt_tokens = None
