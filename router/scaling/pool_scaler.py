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
from pdserve.router.observability.events import EventKind
from pdserve.router.scaling.autoscaler import Autoscaler
from pdserve.router.scaling.desired_state import as_declared, with_role
from pdserve.router.scaling.goal import Goal, pool_size
from pdserve.router.scaling.misses import Miss
from pdserve.router.scaling.planner import Others
from pdserve.router.scaling.provisioner import PoolStatus, Provisioner
from pdserve.router.scaling.roles import share_out

Change = Callable[[Wanted], Wanted]


class PoolScaler:
    def __init__(
        self,
        name: str,
        *,
        pool_of: Callable[[Member], str],
        fleet: Fleet,
        membership: Membership,
        provisioner: Provisioner | None,
        autoscaler: Autoscaler | None,
        max_start_s: float,
    ) -> None:
        self.name = name
        self.provisioner = provisioner  # None where nodes are started by hand
        self.autoscaler = autoscaler  # None without an SLO
        self.wanted: Wanted | None = None  # The record as it was last seen. It outlives a registry that loses it.
        self.label = ""  # Where there are several pools, this prefix tells their messages apart.
        self.last_error = ""  # why the last pass failed, if it did
        self._pool_of = pool_of
        self._fleet = fleet
        self._membership = membership
        self._max_start_s = max_start_s
        self._last_inspected: PoolStatus | None = None
        # The working nodes that the pool is to have, and when it last had that many.
        self._target = Counter[Role]()
        self._complete_at = -math.inf

    @property
    def views(self) -> list[NodeView]:
        return [view for view in self._fleet.proved if self._pool_of(view.member) == self.name]

    @property
    def counts(self) -> Counts | None:
        """The wanted counts: those of the record, or else those of the flags that started the nodes."""
        if self.wanted:
            return self.wanted.counts
        return self._last_inspected.roles if self._last_inspected else None

    @property
    def ready(self) -> list[NodeView]:
        return [view for view in self.views if view.state is NodeState.READY]

    def expected(self, now: float) -> Counter[Role]:
        """The working nodes that other pools' planners may count on."""
        if now - self._complete_at < self._max_start_s:
            return self._target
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
        if self.last_error:
            return f"Scaling is held up: {self.last_error}"
        if sum(wanted.counts.values()) > len(self.ready):
            return "Further nodes are starting"
        if sum(wanted.counts.values()) >= wanted.autoscale.max_nodes:
            return f"Autoscale is at its --max of {wanted.autoscale.max_nodes}"
        return "Autoscale adds a node if this goes on"

    def take(self, wanted: Wanted) -> None:
        """Takes a record from the registry's watch. Events come from here, so that every router has the same ones."""
        is_first = self.wanted is None
        old = self.wanted or Wanted(wanted.counts)
        self.wanted = wanted
        if wanted.decision and wanted.decision != old.decision:
            self._fleet.events.adopt(wanted.decision)
            self._fleet.metrics.decisions.inc()
        is_from_operator = wanted.serial != old.serial
        if is_first or (is_from_operator and wanted.counts != old.counts):
            self.note(f"the wanted counts are {format_counts(wanted.counts)}")
        if wanted.autoscale != old.autoscale:
            self.note(f"autoscale keeps to {wanted.autoscale}" if wanted.autoscale else "autoscale is off")
        if wanted.frozen != old.frozen:
            self.note("the counts are pinned" if wanted.frozen else "the counts are no longer pinned")

    def note(self, message: str) -> None:
        self._fleet.events.add(EventKind.SCALE, self.label + message)

    def warn(self, message: str) -> None:
        self._fleet.events.add(EventKind.SCALE, self.label + message, warn=True)

    async def inspect(self) -> PoolStatus | None:
        self._last_inspected = await self.provisioner.inspect() if self.provisioner else None
        return self._last_inspected

    async def read(self, pool: PoolStatus | None) -> Wanted:
        """Returns the record that a change would be applied to now."""
        stored = await self._membership.wanted(self.name)
        return self._effective(stored, pool) or self._implied()

    async def objection(self, counts: Counts, pool: PoolStatus | None) -> str | None:
        """Says why the counts cannot fit, if the provisioner knows that beforehand."""
        if pool is None or self.provisioner is None:
            return None
        return await self.provisioner.objection(pool_size(counts, pool))

    async def apply(self, change: Change, pool: PoolStatus | None) -> Wanted:
        """Applies an operator's change to the record as it is at that instant, and returns the new record."""

        def update(stored: Wanted | None) -> Wanted:
            wanted = change(self._effective(stored, pool) or self._implied())
            return replace(wanted, serial=wanted.serial + 1)

        updated = await self._membership.update_wanted(self.name, update)
        assert updated is not None
        return updated

    async def pin(self, view: NodeView, role: Role) -> None:
        """Keeps the leader from undoing `pdctl role`. That command also ends a drain, which is no choice of role."""
        if view.assignment.drained and view.assignment.role is role:
            return
        if self.autoscaler or self.wanted or await self._membership.wanted(self.name):
            node_ids = {node.member.id for node in self.views}
            await self.apply(lambda wanted: with_role(wanted, view, role, node_ids), pool=None)

    async def goal(self) -> Goal | None:
        pool = await self.inspect()
        return Goal.of(self.wanted, self.views, pool, self.provisioner) if self.wanted else None

    async def reconcile(self, peers: Sequence["PoolScaler"], miss: Miss | None = None) -> bool:
        """Makes one pass of the leader over this pool. Returns whether it is waiting for nodes to drain."""
        pool = await self.inspect()
        wanted = await self._membership.update_wanted(self.name, lambda stored: self._effective(stored, pool))
        # A router that has just started, or has lost touch, would take the nodes that it can't reach for missing.
        if not self._fleet.is_settled or (wanted is None and pool and pool.pending):
            return False
        goal = Goal.of(wanted or self._implied(), self.views, pool, self.provisioner)
        draining = wanted is not None and await self._pursue(goal)
        await self._plan(goal, wanted, peers, miss)
        return draining

    async def _pursue(self, goal: Goal) -> bool:
        """Assigns the roles, and resizes the pool once the leaving nodes are empty. Returns True until they are."""
        await self._assign_roles(goal)
        pool = goal.pool
        if pool is None or self.provisioner is None or pool.size == goal.size:
            return False
        if any(view.sequences or not view.assignment.drained for view in goal.leaving):
            return True
        await self.provisioner.resize(goal.size, [view.member for view in goal.leaving])
        message = f"the pool goes from {pool.size} to {counted(goal.size, 'node')}"
        if pool.tensor_parallel_size > 1:
            message += f" of tensor-parallel size {pool.tensor_parallel_size}"
        self.note(message)
        return False

    async def _assign_roles(self, goal: Goal) -> None:
        # All assignments are read before the first write, since an operator may change one during any write.
        seen = {view: view.assignment for view in (*goal.staying, *goal.leaving)}
        for view in goal.staying:
            old = seen[view]
            is_drained_by_operator = old.drained and not old.retiring
            new = Assignment(role=goal.changes.get(view, old.role), drained=is_drained_by_operator)
            await self._assign(view, old, new)
        for view in goal.leaving:
            old = seen[view]
            await self._assign(view, old, Assignment(role=old.role, drained=True, retiring=True))

    async def _assign(self, view: NodeView, old: Assignment, new: Assignment) -> None:
        """Replaces `old`. If an operator has changed it meanwhile, that stands, and the next pass starts from it."""
        if new != old:
            await self._fleet.assign(view, lambda stored: new if stored == old else stored)

    async def _plan(self, goal: Goal, basis: Wanted | None, peers: Sequence["PoolScaler"], miss: Miss | None) -> None:
        """Asks the autoscaler, and stores its decision. `basis` is the record from which this pass started."""
        autoscaler = self.autoscaler
        if autoscaler is None:
            return
        now = time.monotonic()
        self._target = Counter(share_out(goal.wanted.counts, goal.size)) - goal.drained()
        if len(self.ready) >= self._target.total():
            self._complete_at = now
        others = Others(
            nodes=[view for peer in peers for view in peer.ready],
            counts=sum((peer.expected(now) for peer in peers), Counter[Role]()),
        )
        last_warning = autoscaler.warning
        decision = autoscaler.decide(goal, others, now, miss)
        if autoscaler.warning and autoscaler.warning != last_warning:
            self.warn(autoscaler.warning)
        if decision is None:
            return
        counts = {role: decision.counts[role] for role in Role}
        if sum(counts.values()) > goal.size and (objection := await self.objection(counts, goal.pool)):
            autoscaler.found_no_room(now)
            raise UserError(f"the planner's {format_counts(counts)} does not fit: {objection}")
        figures = {name: float(value) for name, value in decision.figures.items() if math.isfinite(value)}
        event = Event(time=time.time(), kind=EventKind.PLAN, message=self.label + decision.reason, figures=figures)
        planned = replace(goal.wanted, counts=counts, decision=event)
        # Whatever an operator has stored since this pass began stands, and the decision is dropped.
        await self._membership.update_wanted(self.name, lambda stored: planned if stored == basis else None)
        # The next pool's planner is asked before the watch brings the new record.
        self._target = Counter(counts) - goal.drained()

    def _effective(self, stored: Wanted | None, pool: PoolStatus | None) -> Wanted | None:
        """Returns the stored record with what the deployment declares. One that the registry has lost is restored."""
        return as_declared(stored or self.wanted, pool)

    def _implied(self) -> Wanted:
        """Until there is a record, the nodes are wanted as they are."""
        roles = self.counts or Counter(view.assignment.role for view in self.views if not view.unreachable)
        return Wanted({role: roles[role] for role in Role})
