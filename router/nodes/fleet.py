"""The nodes as this router sees them: follows the registry, and keeps a link to each."""

import asyncio
import contextlib
from collections.abc import Callable

from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Assignment, Member, NodeState
from pdserve.common.wire.channels import Credentials
from pdserve.router.nodes.link import Link
from pdserve.router.nodes.view import CONNECTING, NodeView
from pdserve.router.observability.events import Events, Kind
from pdserve.router.observability.metrics import Metrics

_ECHO_S = 2.0


class Fleet:
    def __init__(
        self, membership: Membership, credentials: Credentials, concerns: Callable[[Member], bool] = lambda _: True
    ) -> None:
        self.links: dict[str, Link] = {}
        self.events = Events()
        self.metrics = Metrics()
        self.on_change: Callable[[], None] = lambda: None
        self._membership = membership
        self._credentials = credentials
        self._concerns = concerns
        self._members: dict[str, Member] | None = None
        self._assignments: dict[str, Assignment] = {}
        self._changed = asyncio.Event()

    @property
    def views(self) -> list[NodeView]:
        """Every registered node, for showing. Anyone who can write to the registry can add to these."""
        return [link.view for link in self.links.values()]

    @property
    def proved(self) -> list[NodeView]:
        """The nodes that have proved the token and their record, whether or not they still answer."""
        return [view for view in self.views if _has_proved(view)]

    @property
    def ready(self) -> list[NodeView]:
        return [view for view in self.views if view.state is NodeState.READY]

    @property
    def is_settled(self) -> bool:
        """Whether every registered node has been tried."""
        if self._members is None or self._members.keys() - self.links.keys():
            return False
        return all(view.unreachable != CONNECTING for view in self.views)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """`condition` is tried whenever a node comes, goes, or changes its state or role."""
        while not condition():
            await self._changed.wait()

    async def assign(self, view: NodeView, change: Callable[[Assignment], Assignment]) -> bool:
        """Returns once the change has come back through our own watch, or False if the node is not registered."""
        if (assignment := await self._membership.assign(view.member.id, change)) is None:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ECHO_S):
                await self.wait_until(lambda: view.assignment == assignment)
        return True

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._follow_members())
            self._tasks.create_task(self._follow_assignments())

    def reconcile(self) -> None:
        members = self._members or {}
        for node_id in members.keys() & self._assignments.keys() - self.links.keys():
            view = NodeView(members[node_id], self._assignments[node_id])
            self.links[node_id] = Link(view, self._credentials, self.events, self.metrics, self._announce)
            self._tasks.create_task(self._keep(self.links[node_id]))
        for node_id, link in self.links.items():
            # What the registry has forgotten stays as it was: it may be the registry that is at fault.
            link.registered = node_id in members
            if link.registered and members[node_id] != link.view.member and not _has_proved(link.view):
                # A node's record never changes, so one of the two is false. `_keep` will link to the present one.
                link.registered = False
            self._take_assignment(link.view, self._assignments.get(node_id, link.view.assignment))
        self._announce()

    async def _follow_members(self) -> None:
        async for members in self._membership.watch_members():
            self._members = {name: member for name, member in members.items() if self._concerns(member)}
            self.reconcile()

    async def _follow_assignments(self) -> None:
        async for assignments in self._membership.watch_assignments():
            self._assignments = assignments
            self.reconcile()

    def _take_assignment(self, view: NodeView, new: Assignment) -> None:
        old = view.assignment
        view.assignment = new
        if new.role is not old.role:
            self.metrics.role_changes.inc()
            self.events.add(Kind.ROLE, f"{view.name} changes from {old.role} to {new.role}")
        if new.retiring and not old.retiring:
            self.events.add(Kind.SCALE, f"{view.name} is drained, to be removed")
        elif new.drained != old.drained:
            self.events.add(Kind.ROLE, f"{view.name} is {'drained' if new.drained else 'given work again'}")

    async def _keep(self, link: Link) -> None:
        await link.run()
        del self.links[link.view.member.id]
        self.reconcile()

    def _announce(self) -> None:
        self.on_change()
        self._changed.set()
        self._changed.clear()


def _has_proved(view: NodeView) -> bool:
    return bool(view.report.state)  # A link reads no report before the proof.
