"""Keeps the wanted counts in the registry and, on the leading router, brings the cluster to them.

Each pass starts from what the registry and the provisioner say, so the next leader can finish what this one began.
"""

import asyncio
import contextlib
from collections import Counter
from typing import Any

from pdcluster.counts import Counts, format_counts, parse_counts
from pdcluster.errors import UserError
from pdcluster.process import first_of
from pdcluster.registry.membership import Membership
from pdcluster.registry.records import Assignment, Leader, Wanted
from pdcluster.registry.store import RegistryError
from pdcluster.settings import Role
from router.events import Kind
from router.fleet import Fleet
from router.scaling.goal import Goal, pool_size
from router.scaling.provisioner import Pool, Provisioner, ProvisionError
from router.view import NodeView

_PASS_INTERVAL_S = 1.0
_DRAIN_POLL_S = 0.1


class Scaler:
    def __init__(self, fleet: Fleet, membership: Membership, provisioner: Provisioner | None, me: Leader) -> None:
        self.wanted: Wanted | None = None  # the last seen; it outlives a registry that loses it
        self.leader: Leader | None = None
        self._fleet, self._membership, self._provisioner, self._me = fleet, membership, provisioner, me
        self._due = asyncio.Event()
        self._trouble = ""

    @property
    def leads(self) -> bool:
        return self.leader == self._me

    async def run(self) -> None:
        await first_of(self._membership.campaign(self._me, self._on_leader), self._follow_wanted(), self._lead())

    async def request(self, named: Counts) -> Counts:
        """Stores the counts, or raises `UserError` and changes nothing. A role that is not named keeps its count,
        except that naming both prefill and decode means no mixed nodes."""
        pool = await self._inspect()
        current = await self._read_wanted(pool)
        actual = Counter(view.assignment.role for view in self._fleet.views if not view.unreachable)
        counts = {role: (current.counts if current else actual)[role] for role in Role}
        if Role.PREFILL in named and Role.DECODE in named:
            counts[Role.MIXED] = 0
        counts |= named
        if not sum(counts.values()):
            raise UserError("the counts add up to 0, and a cluster needs a node")
        if pool and self._provisioner and (objection := await self._provisioner.objection(pool_size(counts, pool))):
            raise UserError(f"{format_counts(counts)} does not fit: {objection}")
        first_counts = pool.first_counts if pool else current.first_counts if current else ""
        await self._membership.set_wanted(Wanted(counts, first_counts))
        return counts

    async def pin(self, view: NodeView, role: Role) -> None:
        """Moves the wanted counts along with an operator's change of one node, which would otherwise be undone."""
        wanted, old = await self._membership.wanted(), view.assignment.role
        if wanted and old is not role:
            counts = wanted.counts | {old: max(0, wanted.counts[old] - 1), role: wanted.counts[role] + 1}
            pinned = {name: kept for name, kept in wanted.pinned.items() if name in self._fleet.links}
            await self._membership.set_wanted(Wanted(counts, wanted.first_counts, pinned | {view.member.id: role}))

    async def progress(self) -> dict[str, Any]:
        if self.wanted is None:
            return {"wanted": None, "waiting_for": [], "remarks": []}
        goal = Goal.of(self.wanted, self._fleet.views, await self._inspect(), self._provisioner)
        waiting_for = goal.waiting_for()
        if waiting_for and (self._trouble or not self.leader):
            waiting_for.append(self._trouble or "no router leads just now")
        return {"wanted": goal.wanted.counts, "waiting_for": waiting_for, "remarks": goal.remarks()}

    def _on_leader(self, leader: Leader | None) -> None:
        if leader != self.leader:
            self.leader = leader
            self._due.set()

    async def _follow_wanted(self) -> None:
        async for wanted in self._membership.watch_wanted():
            if wanted and (self.wanted is None or wanted.counts != self.wanted.counts):
                self._fleet.events.add(Kind.SCALE, f"the wanted counts are {format_counts(wanted.counts)}")
            self.wanted = wanted or self.wanted
            self._due.set()

    async def _lead(self) -> None:
        while True:
            self._due.clear()
            pause_s = _PASS_INTERVAL_S
            try:
                if self.leads and await self._reconcile():
                    pause_s = _DRAIN_POLL_S
                self._trouble = ""
            except (RegistryError, ProvisionError, UserError) as error:
                if self._trouble != str(error):
                    self._fleet.events.add(Kind.SCALE, f"scaling is held up: {error}")
                self._trouble = str(error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), pause_s)

    async def _reconcile(self) -> bool:
        """Returns whether it is waiting for nodes to drain."""
        pool = await self._inspect()
        # A router that has just started, or has lost touch, would take the nodes that it can't reach for missing.
        if (wanted := await self._read_wanted(pool)) is None or not self._fleet.is_settled:
            return False
        goal = Goal.of(wanted, self._fleet.views, pool, self._provisioner)
        for view in goal.staying:
            drained = view.assignment.drained and not view.assignment.retiring
            await self._assign(view, Assignment(goal.changes.get(view, view.assignment.role), drained))
        for view in goal.leaving:
            await self._assign(view, Assignment(view.assignment.role, drained=True, retiring=True))
        if pool is None or self._provisioner is None or pool.size == goal.size:
            return False
        if any(view.sequences or not view.assignment.drained for view in goal.leaving):
            return True
        await self._provisioner.resize(goal.size, [view.member for view in goal.leaving])
        self._fleet.events.add(Kind.SCALE, f"the pool goes from {pool.size} to {goal.size} nodes")
        return False

    async def _assign(self, view: NodeView, assignment: Assignment) -> None:
        if assignment != view.assignment:
            await self._fleet.assign(view, assignment)

    async def _inspect(self) -> Pool | None:
        return await self._provisioner.inspect() if self._provisioner else None

    async def _read_wanted(self, pool: Pool | None) -> Wanted | None:
        """Restores a record that the registry has lost, and replaces it when the deployment's own counts change."""
        stored = await self._membership.wanted()
        wanted = stored or self.wanted
        if pool and pool.first_counts and (wanted is None or wanted.first_counts != pool.first_counts):
            counts = dict.fromkeys(Role, 0) | parse_counts([pool.first_counts])
            if wanted is None and pool.size > pool_size(counts, pool):
                # All memory of an earlier scale is lost, which is no reason to remove nodes.
                counts[Role.DECODE] += pool.size - sum(counts.values())
            wanted = Wanted(counts, pool.first_counts)
        if wanted and wanted != stored:
            await self._membership.set_wanted(wanted)
        return wanted
