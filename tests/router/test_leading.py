"""The leader's loop against a real registry. The nodes are only records, and the planner says what a test tells it."""

import asyncio
import contextlib
import time
from collections import Counter
from dataclasses import replace

import pytest

from pdserve.common.counts import parse_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Assignment, Bounds, Fingerprint, Leader, Member
from pdserve.common.settings import Role, RouterSettings
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.nodes import fleet
from pdserve.router.scaling import autoscaler, misses, scaler
from pdserve.router.scaling.planner import Decision
from pdserve.router.scaling.provisioner import PoolStatus
from tests.router.rig import Node

P, D, M = Role.PREFILL, Role.DECODE, Role.MIXED
SLO = RouterSettings(slo_ttft_ms=1000, slo_itl_ms=30)
TIMINGS = scaler.ScalingTimings(pass_interval_s=0.01, min_plan_interval_s=0)
EVENT_WARNING = ("pdserve.router.observability.events", "WARNING")


def counts(text):
    return dict.fromkeys(Role, 0) | parse_counts([text])


async def until(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)
    return result


class AlwaysUp:
    """Credentials with which every node answers, and is ready."""

    def connect(self, node_id, address, record):
        return Node().connect()


class Pods:
    """A provisioner that never gets round to starting or stopping anything."""

    name = "tp1"

    def __init__(self, pool):
        self.pool, self.before_objecting = pool, lambda: asyncio.sleep(0)
        self.room, self._inspections = 99, 0

    def owns(self, member):
        return member.tensor_parallel_size == 1

    async def passes(self, count):
        begun = self._inspections
        await until(lambda: self._inspections > begun + count)

    async def inspect(self):
        self._inspections += 1
        return self.pool

    async def objection(self, size):
        await self.before_objecting()
        return "the quota is used up" if size > self.room else None

    def leaving(self, members, size):
        return {member.id for member in members if int(member.id.removeprefix("node-")) >= size}

    async def resize(self, size, leaving):
        self.pool = replace(self.pool, size=size)


class Rig:
    def __init__(self, membership):
        self.membership, self.tasks, self.questions, self.answers = membership, [], [], []
        self._nodes, self.answered = 0, None

    def planner(self, slo, minimums, strict):
        rig = self

        class Scripted:
            def decide(self, nodes, counts, now, total, others, miss):
                rig.miss = miss
                rig.questions.append(
                    {"nodes": nodes, "counts": counts, "total": total, "others": others, "minimums": self.minimums}
                )
                return rig.answers.pop() if rig.answers and rig.answered in (None, len(nodes)) else None

        return Scripted()

    def decide(self, text, nodes=None):
        """For the pool with so many ready nodes, or else the next to ask."""
        self.answered = nodes
        self.answers.append(Decision(counts(text), "prompts wait 2.5 s", {"wait_s": 2.5, "ratio": float("inf")}))

    async def question(self):
        """One from a pass that began after this call."""
        asked = len(self.questions)
        await until(lambda: len(self.questions) > asked + 3)
        return self.questions[-1]

    def add(self, *roles, size=1):
        for role in roles:
            name, self._nodes = f"node-{self._nodes}", self._nodes + 1
            fingerprint = Fingerprint("w", "c", "f", 16)
            member = Member(name, "a", "h", None, 1, "sim", [], "m", "m", "", "t", fingerprint, 99, 9, 1, size)
            self._start(self.membership.stay_registered(member, lambda role=role: Assignment(role)))

    async def router(self, *provisioners, settings=SLO, timings=TIMINGS):
        nodes = fleet.Fleet(self.membership, AlwaysUp(), silence_s=3600)
        self._start(nodes.run())
        await until(lambda: len(nodes.ready) == self._nodes)
        candidate = Leader("r", str(len(self.tasks)))
        router = scaler.Scaler(nodes, self.membership, provisioners, candidate, settings, timings=timings)
        router.fleet, router.task = nodes, self._start(router.run())
        await until(lambda: router.leader)
        return router

    def _start(self, job):
        self.tasks.append(asyncio.create_task(job))
        return self.tasks[-1]


@pytest.fixture
async def rig(monkeypatch):
    async with embedded_registry("secret") as endpoint:
        made = Rig(Membership(EtcdStore(endpoint, user=EMBEDDED_USER, password="secret"), "test"))
        monkeypatch.setattr(autoscaler, "Planner", made.planner)
        yield made
        for task in made.tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        await made.membership.close()


def roles(router, size=1):
    return Counter(view.assignment.role for view in router.fleet.views if view.member.tensor_parallel_size == size)


def told(router, kind):
    return [event for event in router.fleet.events.recent if event.kind == kind]


async def test_a_decision_reaches_the_nodes_and_every_router_and_outlives_the_leader(rig):
    rig.add(D, D, P)
    leader, follower = await rig.router(), await rig.router()
    assert (await rig.question())["counts"] == counts("prefill=1 decode=2")
    rig.decide("prefill=2 decode=1")
    await until(lambda: roles(follower) == {P: 2, D: 1})
    (decision,) = told(follower, "plan")
    assert decision.message == "prompts wait 2.5 s"
    assert decision.figures == {"wait_s": 2.5} and told(leader, "plan") == [decision]

    leader.task.cancel()
    await until(lambda: follower.leads)
    rig.decide("mixed=3")
    await until(lambda: roles(follower) == {M: 3})
    assert len(told(follower, "plan")) == 2


async def test_an_operator_who_writes_while_the_planner_decides_wins(rig):
    rig.add(P, D)
    router = await rig.router(pods := Pods(PoolStatus(2, "prefill=1 decode=1")))
    await router.start_autoscale(1, 8, None)

    async def interfere():
        pods.before_objecting = lambda: asyncio.sleep(0)
        await router.scale(counts("mixed=2"), None, pin=False)

    await rig.question()
    pods.before_objecting = interfere
    rig.decide("prefill=4 decode=4")
    await until(lambda: roles(router) == {M: 2})
    assert (await rig.question())["counts"] == counts("mixed=2")
    assert pods.pool.size == 2 and not told(router, "plan")


async def test_racing_operators_both_have_their_way(rig):
    rig.add(D, D, D, D)
    router = await rig.router()
    await asyncio.gather(*(router.pin(view, role) for view, role in zip(router.fleet.views, (P, P, M), strict=False)))
    wanted = await rig.membership.wanted("tp1")
    assert wanted.counts == counts("prefill=2 decode=1 mixed=1") and len(wanted.pinned) == 3


async def test_pinned_counts_are_not_planned_until_they_are_unpinned(rig):
    rig.add(P, D)
    router = await rig.router()
    await router.scale({M: 2, P: 0, D: 0}, None, pin=True)
    await until(lambda: roles(router) == {M: 2})
    rig.decide("prefill=1 decode=1")
    await asyncio.sleep(0.3)
    assert rig.answers
    await router.scale({}, None, pin=False)
    await until(lambda: roles(router) == {P: 1, D: 1})


async def test_nodes_that_an_operator_has_drained_or_given_a_role_stay_so(rig):
    rig.add(D, D, D, P)
    router = await rig.router(Pods(PoolStatus(4, "prefill=1 decode=3")))
    views = {name: link.view for name, link in router.fleet.links.items()}
    await router.start_autoscale(1, 6, None)
    await router.pin(views["node-0"], D)
    await router.fleet.assign(views["node-1"], lambda old: Assignment(old.role, drained=True))

    asked = await rig.question()
    assert asked["counts"] == counts("prefill=1 decode=2") and asked["minimums"] == counts("decode=1")
    assert views["node-1"] not in asked["nodes"]
    assert asked["total"] == range(1, 6)  # With the drained one that is 2 to 6: a pool of 1 would lose node-1.
    rig.decide("prefill=2 decode=1")
    await until(lambda: roles(router) == {P: 2, D: 2})
    assert (views["node-0"].assignment, views["node-1"].assignment) == (Assignment(D), Assignment(D, drained=True))
    rig.decide("prefill=3")
    await until(lambda: not rig.answers)
    assert (await rig.question())["counts"] == counts("prefill=2 decode=1")


async def test_autoscale_keeps_to_whole_pods_and_makes_do_when_there_is_no_room(rig):
    rig.add(P, D)
    router = await rig.router(pods := Pods(PoolStatus(2, "prefill=1 decode=1", step=2, max_nodes=9)))
    assert (await rig.question())["total"] is None
    assert (await router.start_autoscale(3, None, None))["tp1"].autoscale == Bounds(3, 8)
    await until(lambda: pods.pool.size == 4)
    asked = await rig.question()
    assert asked["total"] == range(4, 9, 2) and asked["counts"] == counts("prefill=2 decode=2")
    with pytest.raises(UserError, match="autoscale keeps to 3 to 8 nodes, and would undo prefill=1 decode=1"):
        await router.scale({P: 1, D: 1}, None, pin=False)
    with pytest.raises(UserError, match="5 to 5 nodes leaves no total that fills whole pods of 2"):
        await router.start_autoscale(5, 5, None)

    pods.room = 4
    rig.decide("prefill=2 decode=4")
    await until(lambda: "prefill=2 decode=4 does not fit: the quota" in told(router, "scale")[-1].message)
    assert (await rig.question())["total"] == range(4, 5, 2)
    await router.stop_autoscale(None)
    assert (await rig.question())["total"] is None


async def test_a_deployments_bounds_and_counts_each_apply_when_they_change(rig):
    rig.add(P, D)
    router = await rig.router(pods := Pods(PoolStatus(2, "prefill=1 decode=1", first_autoscale=Bounds(1, 4))))
    assert (await rig.question())["total"] == range(1, 5)
    await router.scale(counts("mixed=2"), None, pin=False)
    await router.stop_autoscale(None)
    assert (await rig.question())["total"] is None
    pods.pool = replace(pods.pool, first_autoscale=Bounds(2, 6))
    asked = await rig.question()
    assert asked["total"] == range(2, 7) and asked["counts"] == counts("mixed=2")
    pods.pool = replace(pods.pool, first_counts="prefill=1 decode=2")
    asked = await rig.question()
    assert asked["total"] == range(2, 7) and asked["counts"] == counts("prefill=1 decode=2")


async def test_measured_misses_reach_the_planner_and_are_told_with_what_stands_in_its_way(rig, monkeypatch):
    monkeypatch.setattr(misses, "_REPORT_AFTER_S", 0)
    rig.add(M)
    router = await rig.router(Pods(PoolStatus(1, "")))
    busy = {"backlog_tokens": 10**6, "step_floor_s": 0.007, "step_token_s": 25e-6}
    router.fleet.views[0].take_report(pb.Report(state="ready", **busy), 0)
    for ttft_s in (0.1, 2, 2, 2):
        router.fleet.metrics.latencies.first_token(time.monotonic() + 60, ttft_s)
    (event,) = await until(lambda: told(router, "slo"))
    assert event.message.startswith("75% of first tokens missed the TTFT target of 1,000 ms")
    assert event.message.endswith("More nodes would help. The planner cannot add nodes without `pdctl autoscale on`.")
    await rig.question()
    assert rig.miss.cause is misses.Cause.PREFILL_FULL


async def test_autoscale_is_refused_without_an_slo_or_a_way_to_start_nodes(rig):
    rig.add(M)
    with pytest.raises(UserError, match="needs an SLO"):
        await (await rig.router(settings=RouterSettings())).start_autoscale(1, 2, None)
    with pytest.raises(UserError, match="started by hand"):
        await (await rig.router()).start_autoscale(1, 2, None)
    with pytest.raises(UserError, match="give --max"):
        await (await rig.router(Pods(PoolStatus(1, "")))).start_autoscale(None, None, None)
    assert await rig.membership.wanted("tp1") is None


async def test_each_size_of_node_is_a_pool_whose_roles_switch_among_themselves(rig):
    rig.add(D, D, D)
    rig.add(P, P, size=2)
    router = await rig.router(settings=replace(SLO, min_prefill=3))
    await rig.question()
    small = next(asked for asked in rig.questions if len(asked["nodes"]) == 3)
    assert len(small["others"].nodes) == 2 and small["minimums"] == counts("prefill=1")

    stored = await router.scale({P: 2, D: 3}, None, pin=False)
    assert (stored["tp1"].counts, stored["tp2"].counts) == (counts("decode=3"), counts("prefill=2"))
    await router.scale({P: 1, D: 2}, "tp1", pin=False)
    await until(lambda: roles(router) == {P: 1, D: 2})
    assert roles(router, size=2) == {P: 2} and router.wanted_counts() == counts("prefill=3 decode=2")
    with pytest.raises(UserError, match="which pool is to have prefill=4: tp1 has prefill=1 decode=2; tp2 has"):
        await router.scale({P: 4}, None, pin=False)
    with pytest.raises(UserError, match="no pool 'tp4'; there are: tp1, tp2"):
        await router.scale({P: 4}, "tp4", pin=False)


@pytest.mark.parametrize("overdue", [False, True])
async def test_a_pool_s_planner_counts_on_what_another_has_just_decided_until_those_nodes_are_overdue(rig, overdue):
    rig.add(M, M)
    rig.add(M, size=2)
    pods = Pods(PoolStatus(2, "mixed=2"))
    router = await rig.router(pods, timings=replace(TIMINGS, max_start_s=0.05 if overdue else 600))
    await router.start_autoscale(1, 8, "tp1")
    await rig.question()

    def seen_by_tp2():
        return [asked["others"].counts for asked in rig.questions if len(asked["nodes"]) == 1]

    rig.questions.clear()
    rig.decide("prefill=1 decode=3", nodes=2)
    await until(lambda: pods.pool.size == 4)
    await rig.question()
    if overdue:
        await until(lambda: seen_by_tp2()[-1] == {P: 1, D: 1})
    else:
        assert seen_by_tp2().count({M: 2}) <= 1 and seen_by_tp2()[-1] == {P: 1, D: 3}


@pytest.mark.parametrize(
    ("minimums", "warning"),
    [
        ({"min_prefill": 2}, "--min-prefill 2 leaves none of the 2 nodes to decode"),
        ({"min_prefill": 1, "min_decode": 2}, "prefill=1 decode=2, come to more than the 2 nodes"),
        ({"min_prefill": 1, "min_decode": 1}, None),
    ],
)
async def test_minimums_that_do_not_fit_are_warned_of_once(rig, caplog, minimums, warning):
    rig.add(P, D)
    router = await rig.router(settings=replace(SLO, **minimums))
    await rig.question()
    warned = [record.message for record in caplog.records if (record.name, record.levelname) == EVENT_WARNING]
    assert [warning in message for message in warned] == [True] * bool(warning)
    assert set(warned) <= {event.message for event in told(router, "scale")}


async def test_the_planner_is_not_asked_to_divide_no_nodes(rig):
    """The one node that is wanted is drained, and another was started by hand."""
    rig.add(M, M)
    pods = Pods(PoolStatus(1, "mixed=1"))
    pods.leaving = lambda members, size: set()
    router = await rig.router(pods)
    await rig.question()
    await router.fleet.assign(router.fleet.views[0], lambda old: Assignment(old.role, drained=True))
    await until(lambda: router.fleet.views[0].assignment.drained)
    await pods.passes(3)
    assert all(any(asked["counts"].values()) for asked in rig.questions)


async def test_a_fault_in_scaling_is_told_once_and_leaves_the_router_running(rig, caplog):
    rig.add(P, D)
    router = await rig.router(pods := Pods(PoolStatus(2, "prefill=1 decode=1")))
    pods.leaving = lambda members, size: 1 / 0
    await pods.passes(3)
    del pods.leaving
    await rig.question()
    assert sum("internal error (ZeroDivisionError" in event.message for event in told(router, "scale")) == 1
    assert [record.exc_info[0] for record in caplog.records if record.name == scaler.__name__] == [ZeroDivisionError]
