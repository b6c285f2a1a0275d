"""Keeps one pool's record in the registry and, on the leading router, brings the pool's nodes to it.

Each pass starts from what the registry and the provisioner say, so the next leader can finish what this one began.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pdserve.common.counts import Counts, format_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Assignment, Event, Member, NodeState, Wanted
from pdserve.common.settings import Role
from pdserve.common.wording import counted
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.events import Kind
from pdserve.router.scaling.autoscaler import Autoscaler
from pdserve.router.scaling.desired_state import as_declared, with_role
from pdserve.router.scaling.goal import Goal, pool_size
from pdserve.router.scaling.misses import Miss
from pdserve.router.scaling.planner import Others
from pdserve.router.scaling.provisioner import Pool, Provisioner
from pdserve.router.scaling.roles import share_out

Wish = Callable[[Wanted], Wanted]

_LONGEST_START_S = 600.0  # Nodes that take longer may never come, so other pools no longer count on them.


class PoolScaler:
    def __init__(
        self,
        name: str,
        pool_of: Callable[[Member], str],
        fleet: Fleet,
        membership: Membership,
        provisioner: Provisioner | None,
        steering: Autoscaler | None,
    ) -> None:
        self.name = name
        self.provisioner = provisioner
        self.steering = steering
        self.wanted: Wanted | None = None  # the last seen; it outlives a registry that loses it
        self.label = ""  # tells its events from another pool's
        self.trouble = ""
        self._pool_of = pool_of
        self._fleet = fleet
        self._membership = membership
        self._pool: Pool | None = None  # as last inspected
        self._aim = Counter[Role]()
        self._complete_at = -math.inf

    @property
    def views(self) -> list[NodeView]:
        return [view for view in self._fleet.proved if self._pool_of(view.member) == self.name]

    @property
    def counts(self) -> Counts | None:
        """Those that are wanted: by the record, or else by the flags that started the nodes."""
        return self.wanted.counts if self.wanted else self._pool.roles if self._pool else None

    @property
    def ready(self) -> list[NodeView]:
        return [view for view in self.views if view.state is NodeState.READY]

    def expected(self, now: float) -> Counter[Role]:
        """The working nodes that other pools' planners may count on."""
        if now - self._complete_at < _LONGEST_START_S:
            return self._aim
        return Counter(view.assignment.role for view in self.ready)

    def outlook(self) -> str:
        """What the planner can do about a missed SLO in this pool, as a sentence without its full stop."""
        wanted = self.wanted
        if wanted and wanted.frozen:
            return "The planner can do nothing until `pdctl scale --unpin`"
        if self.provisioner is None:
            return "The planner cannot add nodes, since these were started by hand"
        if wanted is None or wanted.autoscale is None:
            return "The planner cannot add nodes without `pdctl autoscale on`"
        if self.trouble:
            return f"Scaling is held up: {self.trouble}"
        if sum(wanted.counts.values()) > len(self.ready):
            return "Further nodes are starting"
        if sum(wanted.counts.values()) >= wanted.autoscale.most:
            return f"Autoscale is at its --max of {wanted.autoscale.most}"
        return "Autoscale adds a node if this goes on"

    def take(self, wanted: Wanted) -> None:
        """Notes what the registry's watch brings, so that every router tells of the same changes."""
        before = self.wanted
        self.wanted = wanted
        old = before or Wanted(wanted.counts)
        if wanted.decision and wanted.decision != old.decision:
            self._fleet.events.adopt(wanted.decision)
            self._fleet.metrics.decisions.inc()
        if before is None or (wanted.counts != old.counts and wanted.serial != old.serial):
            self.note(f"the wanted counts are {format_counts(wanted.counts)}")
        if wanted.autoscale != old.autoscale:
            self.note(f"autoscale keeps to {wanted.autoscale}" if wanted.autoscale else "autoscale is off")
        if wanted.frozen != old.frozen:
            self.note("the counts are pinned" if wanted.frozen else "the counts are no longer pinned")

    def note(self, message: str) -> None:
        self._fleet.events.add(Kind.SCALE, self.label + message)

    def warn(self, message: str) -> None:
        self._fleet.events.add(Kind.SCALE, self.label + message, warn=True)

    async def inspect(self) -> Pool | None:
        self._pool = await self.provisioner.inspect() if self.provisioner else None
        return self._pool

    async def read(self, pool: Pool | None) -> Wanted:
        return self._standing(await self._membership.wanted(self.name), pool) or self._implied()

    async def objection(self, counts: Counts, pool: Pool | None) -> str | None:
        return await self.provisioner.objection(pool_size(counts, pool)) if pool and self.provisioner else None

    async def grant(self, wish: Wish, pool: Pool | None) -> Wanted:
        """Applies an operator's wish to the record as it is at that instant."""

        def change(stored: Wanted | None) -> Wanted:
            wanted = wish(self._standing(stored, pool) or self._implied())
            return replace(wanted, serial=wanted.serial + 1)

        granted = await self._membership.update_wanted(self.name, change)
        assert granted is not None
        return granted

    async def pin(self, view: NodeView, role: Role) -> None:
        """Keeps the leader from undoing `pdctl role`. That command also ends a drain, which is no choice of role."""
        if view.assignment.drained and view.assignment.role is role:
            return
        if self.steering or self.wanted or await self._membership.wanted(self.name):
            nodes = {each.member.id for each in self.views}
            await self.grant(lambda wanted: with_role(wanted, view, role, nodes), None)

    async def goal(self) -> Goal | None:
        pool = await self.inspect()
        return Goal.of(self.wanted, self.views, pool, self.provisioner) if self.wanted else None

    async def reconcile(self, peers: Sequence["PoolScaler"], miss: Miss | None = None) -> bool:
        """Returns whether it is waiting for nodes to drain."""
        pool = await self.inspect()
        wanted = await self._membership.update_wanted(self.name, lambda stored: self._standing(stored, pool))
        # A router that has just started, or has lost touch, would take the nodes that it can't reach for missing.
        if not self._fleet.is_settled or (wanted is None and pool and pool.pending):
            return False
        goal = Goal.of(wanted or self._implied(), self.views, pool, self.provisioner)
        draining = wanted is not None and await self._pursue(goal)
        await self._plan(goal, wanted, peers, miss)
        return draining

    async def _pursue(self, goal: Goal) -> bool:
        steps = []
        for view in goal.staying:
            drained = view.assignment.drained and not view.assignment.retiring
            steps.append((view, view.assignment, Assignment(goal.changes.get(view, view.assignment.role), drained)))
        for view in goal.leaving:
            steps.append((view, view.assignment, Assignment(view.assignment.role, drained=True, retiring=True)))
        for step in steps:
            await self._assign(*step)
        if (pool := goal.pool) is None or self.provisioner is None or pool.size == goal.size:
            return False
        if any(view.sequences or not view.assignment.drained for view in goal.leaving):
            return True
        await self.provisioner.resize(goal.size, [view.member for view in goal.leaving])
        each = f" of tensor-parallel size {pool.tensor_parallel_size}" if pool.tensor_parallel_size > 1 else ""
        self.note(f"the pool goes from {pool.size} to {counted(goal.size, 'node')}{each}")
        return False

    async def _assign(self, view: NodeView, seen: Assignment, new: Assignment) -> None:
        """An operator's change since `seen` stands, and the next pass starts from it."""
        if new != seen:
            await self._fleet.assign(view, lambda stored: new if stored == seen else stored)

    async def _plan(self, goal: Goal, basis: Wanted | None, peers: Sequence["PoolScaler"], miss: Miss | None) -> None:
        if self.steering is None:
            return
        now = time.monotonic()
        self._aim = Counter(share_out(goal.wanted.counts, goal.size)) - goal.drained()
        if len(self.ready) >= self._aim.total():
            self._complete_at = now
        theirs = sum((peer.expected(now) for peer in peers), Counter[Role]())
        others = Others([view for peer in peers for view in peer.ready], theirs)
        told = self.steering.caution
        decision = self.steering.decide(goal, others, now, miss)
        if self.steering.caution not in ("", told):
            self.warn(self.steering.caution)
        if decision is None:
            return
        counts = {role: decision.counts[role] for role in Role}
        if sum(counts.values()) > goal.size and (objection := await self.objection(counts, goal.pool)):
            self.steering.found_no_room(now)
            raise UserError(f"the planner's {format_counts(counts)} does not fit: {objection}")
        figures = {name: float(value) for name, value in decision.figures.items() if math.isfinite(value)}
        event = Event(time.time(), Kind.PLAN, self.label + decision.reason, figures)
        planned = replace(goal.wanted, counts=counts, decision=event)
        # Whatever an operator has stored since this pass began stands, and the decision is dropped.
        await self._membership.update_wanted(self.name, lambda stored: planned if stored == basis else None)
        self._aim = Counter(counts) - goal.drained()  # The next pool's planner is asked before the watch brings this.

    def _standing(self, stored: Wanted | None, pool: Pool | None) -> Wanted | None:
        """Restores a record that the registry has lost."""
        return as_declared(stored or self.wanted, pool)

    def _implied(self) -> Wanted:
        """Until there is a record, the nodes are wanted as they are."""
        roles = self.counts or Counter(view.assignment.role for view in self.views if not view.unreachable)
        return Wanted({role: roles[role] for role in Role})
