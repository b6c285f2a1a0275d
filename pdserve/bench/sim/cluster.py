"""Runs a simulation. It feeds the requests in, and does what the leading router does in a real cluster."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pdserve.bench.goodput import allowed_misses, allowed_wait_s
from pdserve.bench.load.traces import Arrival
from pdserve.bench.sim.blocks import Blocks
from pdserve.bench.sim.clock import Clock
from pdserve.bench.sim.host import REQUEST_S
from pdserve.bench.sim.node import SimNode
from pdserve.bench.sim.scenario import Result, Scenario, Served
from pdserve.bench.sim.traffic import Traffic
from pdserve.common.registry.records import Assignment
from pdserve.common.runtime.gc import no_collection
from pdserve.common.settings import Role
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.scaling.misses import Slo, SloWatch
from pdserve.router.scaling.planner import Planner
from pdserve.router.scaling.roles import SPARE_ROLE, choose_changes, most_expendable_first

_PLAN_INTERVAL_S = 1.0
_MIGRATION_INTERVAL_S = 0.1
_HOST_INTERVAL_S = 0.5
_WAITS_INTERVAL_S = 1.0


class _HostWork(NamedTuple):
    """The work that has used the host's cores since the start."""

    steps: int = 0
    tokens: int = 0
    requests: int = 0


def simulate(
    scenario: Scenario,
    arrivals: Sequence[Arrival],
    *,
    group_of: Callable[[Arrival], int | None] = lambda arrival: 0,
    stop_early: bool = False,
) -> Result:
    """Simulates `arrivals`, which are in order of time.

    `group_of` sorts them into groups, numbered from 0, that must each attain the SLO. A request in no group only adds
    load. With `stop_early`, the run ends as soon as it can no longer attain the SLO.
    """
    groups = [group_of(arrival) for arrival in arrivals]
    # The garbage collector would walk every prompt's tokens again and again, and find nothing to free.
    with no_collection():
        return _Cluster(scenario, arrivals, groups, stop_early).run()


class _Cluster:
    def __init__(
        self, scenario: Scenario, arrivals: Sequence[Arrival], groups: list[int | None], stop_early: bool
    ) -> None:
        self._scenario = scenario
        self._arrivals = arrivals
        self._groups = groups
        self._stop_early = stop_early
        group_sizes = Counter(group for group in groups if group is not None)
        self._misses_left = {group: allowed_misses(size) for group, size in group_sizes.items()}
        self._allowed_wait_s = allowed_wait_s(group_sizes.total(), scenario.slo)
        self._waited_s = 0.0
        self._unanswered: list[Served] = []
        self._counted_waits_at = 0.0
        self._result = Result([[] for _ in range(max(group_sizes, default=0) + 1)])
        self._clock = Clock()
        self._traffic = Traffic(scenario, self._clock, self._result, self._on_end)
        self._blocks = Blocks.suiting(arrivals, scenario.profile)
        self._arrived = 0
        self._unfinished = len(arrivals)
        self._wanted = {role: scenario.counts.get(role, 0) for role in Role}
        self._serving: list[SimNode] = []
        self._leaving: list[SimNode] = []
        self._starting = 0
        self._is_migrating = False
        self._node_seconds_counted_at = 0.0

    def run(self) -> Result:
        scenario = self._scenario
        result = self._result
        for role, count in self._wanted.items():
            for _ in range(count):
                self._add_node(role)
        self._reconcile()
        if scenario.planner and self._arrivals:
            slo = Slo(scenario.slo.ttft_s, scenario.slo.itl_s)
            strict = scenario.remote_prefill_min_tokens == 0
            planner = Planner(slo, minimums=dict.fromkeys(Role, 0), strict=strict)
            self._clock.at(0, self._plan, planner, SloWatch(slo))
        if self._arrivals:
            self._clock.at(self._arrivals[0].at_s + REQUEST_S, self._arrive, 0)
        if math.isfinite(scenario.host.shared_cores):
            self._clock.at(0, self._update_host_slowdown, _HostWork())
        self._clock.run()
        assert result.stopped or not self._unfinished, "the simulated cluster is stuck"
        if not result.stopped:
            self._count_waits()
        self._count_node_seconds()
        for node in self._traffic.nodes.values():
            result.preemptions += node.scheduler.preemptions
            result.prompt_tokens_computed += node.scheduler.prompt_tokens_computed
        return result

    def _arrive(self, index: int) -> None:
        arrival = self._arrivals[index]
        group = self._groups[index]
        if index + 1 < len(self._arrivals):
            due = self._arrivals[index + 1].at_s + REQUEST_S * self._traffic.host_slowdown
            self._clock.at(max(due, self._clock.now), self._arrive, index + 1)
        self._arrived += 1
        served = Served(arrival.at_s, arrival.input_len, arrival.output_len)
        if group is not None:
            self._result.groups[group].append(served)
        is_placed = self._traffic.arrive(arrival, served, group)
        if is_placed and group is not None:
            self._unanswered.append(served)
        if self._clock.now - self._counted_waits_at >= _WAITS_INTERVAL_S:
            self._count_waits()
            if not self._result.keeps_up:
                self._give_up()

    def _count_waits(self) -> None:
        """Sums the TTFTs. A request that still waits counts with its wait so far, so a growing queue shows early."""
        now = self._clock.now
        self._counted_waits_at = now
        self._waited_s += sum(served.ttft_s for served in self._unanswered if served.first_s < math.inf)
        self._unanswered = [served for served in self._unanswered if served.first_s == math.inf]
        if self._waited_s + sum(now - served.at_s for served in self._unanswered) > self._allowed_wait_s:
            self._result.keeps_up = False

    def _give_up(self) -> None:
        if self._stop_early:
            self._result.stopped = True
            self._clock.at(self._clock.now, self._clock.stop)

    def _on_end(self, group: int | None, met: bool) -> None:
        self._unfinished -= 1
        if group is not None and not met:
            self._misses_left[group] -= 1
            if self._misses_left[group] < 0:
                self._give_up()

    def _update_host_slowdown(self, before: _HostWork) -> None:
        """Slows messages by the work that the shared cores have had since the last call."""
        nodes = self._traffic.nodes.values()
        totals = _HostWork(
            steps=sum(len(node.step_ends) for node in nodes),
            tokens=sum(node.view.report.decode_tokens for node in nodes),
            requests=self._arrived,
        )
        self._traffic.host_slowdown = self._scenario.host.slowdown(
            steps_per_s=(totals.steps - before.steps) / _HOST_INTERVAL_S,
            tokens_per_s=(totals.tokens - before.tokens) / _HOST_INTERVAL_S,
            requests_per_s=(totals.requests - before.requests) / _HOST_INTERVAL_S,
        )
        for node in nodes:
            node.host_slowdown = self._traffic.host_slowdown
        if self._unfinished:
            self._clock.at(self._clock.now + _HOST_INTERVAL_S, self._update_host_slowdown, totals)

    def _plan(self, planner: Planner, watch: SloWatch) -> None:
        now = self._clock.now
        if now > self._arrivals[-1].at_s:
            return
        self._clock.at(now + _PLAN_INTERVAL_S, self._plan, planner, watch)
        views = [node.view for node in self._serving]
        slo = self._scenario.slo
        watch.look(views, self._traffic.latencies.misses(now, slo.ttft_s, slo.itl_s), now)
        decision = planner.decide(views, self._wanted, now, total=self._scenario.total, miss=watch.miss)
        if decision:
            self._result.decisions.append((now, decision))
            self._wanted = decision.counts
            self._reconcile()

    def _reconcile(self) -> None:
        """Starts, retires and switches nodes until they match the wanted counts."""
        self._count_node_seconds()
        now = self._clock.now
        total = sum(self._wanted.values())
        nodes = self._traffic.nodes
        for _ in range(total - len(self._serving) - self._starting):
            self._starting += 1
            self._clock.at(now + self._scenario.profile.startup_s, self._on_started)
        expendable = most_expendable_first([node.view for node in self._serving], self._wanted)
        for view in expendable[: max(0, len(expendable) - total)]:
            view.assignment = Assignment(view.assignment.role, drained=True, retiring=True)
            self._serving.remove(nodes[view])
            self._leaving.append(nodes[view])
        for view, role in choose_changes([node.view for node in self._serving], self._wanted, {}).items():
            view.assignment = Assignment(role)
            nodes[view].scheduler.role = role
            self._result.switches_s.append(now)
        self._traffic.node_index = NodeIndex(node.view for node in self._serving)
        roles = Counter(node.scheduler.role for node in self._serving)
        self._result.roles.append((now, {role: roles[role] for role in Role}))
        if not self._is_migrating:
            self._migrate_streams()

    def _on_started(self) -> None:
        self._count_node_seconds()
        self._starting -= 1
        self._add_node(SPARE_ROLE)
        self._reconcile()

    def _add_node(self, role: Role) -> None:
        traffic = self._traffic
        name = f"node-{len(traffic.nodes)}"
        node = SimNode(name, role, self._scenario, self._clock, traffic.on_event, self._blocks)
        traffic.nodes[node.view] = node
        self._serving.append(node)

    def _migrate_streams(self) -> None:
        """Moves streams off the nodes that are leaving or meant for prefill, for as long as those have any."""
        self._count_node_seconds()
        self._leaving = [node for node in self._leaving if node.lifecycle.sequences]
        prefillers = [node for node in self._serving if node.scheduler.role is Role.PREFILL]
        sources = {node for node in prefillers + self._leaving if _has_streams(node)}
        self._traffic.migrate_from(sources)
        self._is_migrating = bool(sources or self._leaving)
        if self._is_migrating:
            self._clock.at(self._clock.now + _MIGRATION_INTERVAL_S, self._migrate_streams)

    def _count_node_seconds(self) -> None:
        nodes = len(self._serving) + len(self._leaving) + self._starting
        self._result.node_seconds += nodes * (self._clock.now - self._node_seconds_counted_at)
        self._node_seconds_counted_at = self._clock.now


def _has_streams(node: SimNode) -> bool:
    return any(not sequence.is_loan for sequence in node.lifecycle.sequences.values())
