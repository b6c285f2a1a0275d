"""The nodes as this router sees them: follows the registry, and keeps a link to each."""

import asyncio
import contextlib
from collections.abc import Callable

from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Assignment, Member, NodeState
from pdserve.common.wire.channels import SILENCE_S, Credentials
from pdserve.router.nodes.link import RECONNECT_DELAY_S, NodeLink
from pdserve.router.nodes.view import CONNECTING, NodeView
from pdserve.router.observability.events import EventKind, Events
from pdserve.router.observability.metrics import Metrics

_ASSIGNMENT_TIMEOUT_S = 2.0  # how long a change of an assignment may take to come back through the watch


class Fleet:
    def __init__(
        self,
        membership: Membership,
        credentials: Credentials,
        concerns: Callable[[Member], bool] = lambda _: True,
        *,
        silence_s: float = SILENCE_S,
        reconnect_delay_s: float = RECONNECT_DELAY_S,
    ) -> None:
        """The fleet has only the members for which `concerns` holds. A node that is silent for `silence_s` is lost."""
        self.links: dict[str, NodeLink] = {}
        self.events = Events()
        self.metrics = Metrics()
        self.on_change: Callable[[], None] = lambda: None
        self._membership = membership
        self._credentials = credentials
        self._concerns = concerns
        self._silence_s = silence_s
        self._reconnect_delay_s = reconnect_delay_s
        self._members: dict[str, Member] | None = None  # None until the registry has answered
        self._assignments: dict[str, Assignment] = {}
        self._changed = asyncio.Event()

    @property
    def views(self) -> list[NodeView]:
        """Every registered node. Anyone who can write to the registry can add one, so decisions go by `proved`."""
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
        assignment = await self._membership.assign(view.member.id, change)
        if assignment is None:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ASSIGNMENT_TIMEOUT_S):
                await self.wait_until(lambda: view.assignment == assignment)
        return True

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._follow_members())
            self._tasks.create_task(self._follow_assignments())

    def reconcile(self) -> None:
        """Links to new nodes, brings the others up to date with the registry, and announces the change."""
        members = self._members or {}
        registered_ids = members.keys() & self._assignments.keys()
        for node_id in registered_ids - self.links.keys():
            self._add_link(NodeView(members[node_id], self._assignments[node_id]))
        for node_id, link in self.links.items():
            # A node that the registry has forgotten keeps its link and role, since the registry may be at fault.
            link.registered = node_id in members
            if link.registered and members[node_id] != link.view.member and not _has_proved(link.view):
                # A node's record never changes, so one of the two is false. This link ends, and a new one is
                # made for the present record.
                link.registered = False
            self._take_assignment(link.view, self._assignments.get(node_id, link.view.assignment))
        self._announce()

    async def _follow_members(self) -> None:
        async for members in self._membership.watch_members():
            self._members = {node_id: member for node_id, member in members.items() if self._concerns(member)}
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
            self.events.add(EventKind.ROLE, f"{view.name} changes from {old.role} to {new.role}")
        if new.retiring and not old.retiring:
            self.events.add(EventKind.SCALE, f"{view.name} is drained, to be removed")
        elif new.drained != old.drained:
            self.events.add(EventKind.ROLE, f"{view.name} is {'drained' if new.drained else 'given work again'}")

    def _add_link(self, view: NodeView) -> None:
        link = NodeLink(
            view,
            self._credentials,
            events=self.events,
            metrics=self.metrics,
            on_change=self._announce,
            silence_s=self._silence_s,
            reconnect_delay_s=self._reconnect_delay_s,
        )
        self.links[view.member.id] = link
        self._tasks.create_task(self._run_link(link))

    async def _run_link(self, link: NodeLink) -> None:
        await link.run()
        del self.links[link.view.member.id]
        self.reconcile()

    def _announce(self) -> None:
        self.on_change()
        self._changed.set()
        self._changed.clear()


def _has_proved(view: NodeView) -> bool:
    return bool(view.report.state)  # A link reads no report before the proof.
