"""The last hour of the cluster, sampled from the nodes' reports, in bounded memory."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from pdserve.common.registry.records import Member, NodeState
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.live.latency import Window

INTERVAL_S = 2.0
KEPT_S = 3600.0
_MAX_SPANS_PER_NODE = 100
_MAX_DEPARTED_NODES = 200
_GONE = "gone"


class _RoleTotals(msgspec.Struct, gc=False):
    """The sums over the nodes of one role."""

    ready: int = 0
    running: int = 0
    waiting: int = 0
    kv_blocks_in_use: int = 0
    kv_blocks: int = 0
    prompt_tokens_per_s: float = 0.0


class _Sample(msgspec.Struct, gc=False):
    time: float
    pools: dict[Role, _RoleTotals]
    unready: int
    latency: Window


class NodeRow(msgspec.Struct, gc=False):
    """One node, as the page's table gets it."""

    id: str
    place: str
    simulated: bool
    # Each span is the time at which it began, and the node's role then or, if it was not ready, its state.
    spans: list[tuple[float, str]] = []
    running: int = 0
    waiting: int = 0
    kv_share: float = 0.0


@dataclass(slots=True)
class _NodeHistory:
    row: NodeRow
    prompt_tokens: int | None = None  # the node's total of computed prompt tokens at the last sample
    spans: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=_MAX_SPANS_PER_NODE))

    def mark(self, time: float, label: str) -> None:
        if not self.spans or self.spans[-1][1] != label:
            self.spans.append((time, label))

    def take_load(self, view: NodeView) -> int:
        """Notes the node's last report. Returns how many prompt tokens it has computed since the last sample."""
        report = view.report
        self.row.running = report.running
        self.row.waiting = report.waiting
        self.row.kv_share = round(report.kv_blocks_in_use / view.member.kv_blocks, 3)
        previous_tokens = self.prompt_tokens
        self.prompt_tokens = report.prompt_tokens_computed
        return 0 if previous_tokens is None else max(0, report.prompt_tokens_computed - previous_tokens)

    def clear_load(self) -> None:
        """The last report of a node that is out of reach says nothing about the present."""
        self.row.running = 0
        self.row.waiting = 0
        self.row.kv_share = 0.0
        self.prompt_tokens = None


class Timeline:
    """Times are seconds since the epoch, like those of the events that are shown beside them."""

    def __init__(self) -> None:
        self.time = 0.0  # the time of the last sample
        # Each sample is encoded once, since a page that is opened asks for all of them.
        self._samples: deque[tuple[float, msgspec.Raw]] = deque(maxlen=round(KEPT_S / INTERVAL_S))
        self._histories: dict[str, _NodeHistory] = {}

    def sample(self, time: float, views: Iterable[NodeView], latency: Window) -> None:
        time = round(max(time, self.time + INTERVAL_S / 10), 2)  # A clock that is set back must not undo the order.
        totals_by_role = {role: _RoleTotals() for role in Role}
        computed_tokens: Counter[Role] = Counter()
        unready = 0
        present_ids = set()
        for view in views:
            role = view.assignment.role
            state = view.state
            totals = totals_by_role[role]
            history = self._history_of(view.member)
            present_ids.add(view.member.id)
            if state is NodeState.READY:
                history.mark(time, role)
                totals.ready += 1
            else:
                history.mark(time, state)
                unready += 1
            if view.unreachable:
                history.clear_load()
                continue
            computed_tokens[role] += history.take_load(view)
            totals.running += view.report.running
            totals.waiting += view.report.waiting
            totals.kv_blocks_in_use += view.report.kv_blocks_in_use
            totals.kv_blocks += view.member.kv_blocks
        for role, tokens in computed_tokens.items():
            totals_by_role[role].prompt_tokens_per_s = round(tokens / (time - self.time), 1)
        self._note_departures(time, self._histories.keys() - present_ids)
        sample = _Sample(time=time, pools=totals_by_role, unready=unready, latency=latency)
        self._samples.append((time, msgspec.Raw(msgspec.json.encode(sample))))
        self.time = time

    def samples(self, since: float) -> list[msgspec.Raw]:
        first = bisect_right(self._samples, since, key=lambda sample: sample[0])
        return [encoded for _, encoded in islice(self._samples, first, None)]

    def nodes(self, since: float) -> list[NodeRow]:
        """Returns every node as it is now, with those of its spans that began after `since`."""
        for history in self._histories.values():
            has_new_spans = history.spans[-1][0] > since
            history.row.spans = [span for span in history.spans if span[0] > since] if has_new_spans else []
        return [history.row for history in self._histories.values()]

    def _history_of(self, member: Member) -> _NodeHistory:
        if member.id not in self._histories:
            row = NodeRow(id=member.id, place=member.pod or member.host, simulated=member.backend == "sim")
            self._histories[member.id] = _NodeHistory(row)
        return self._histories[member.id]

    def _note_departures(self, time: float, departed_ids: set[str]) -> None:
        """Marks the nodes as gone, and forgets those that left too long ago or before too many others."""
        departures = []
        for node_id in departed_ids:
            history = self._histories[node_id]
            history.mark(time, _GONE)
            history.clear_load()
            left_at = history.spans[-1][0]
            departures.append((left_at, node_id))
        for rank, (left_at, node_id) in enumerate(sorted(departures, reverse=True)):
            if rank >= _MAX_DEPARTED_NODES or left_at < time - KEPT_S:
                del self._histories[node_id]
