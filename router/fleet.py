"""The nodes as this router sees them: follows the registry, and keeps a link to each."""

import asyncio
from collections.abc import Callable

from pdcluster.registry.membership import Membership
from pdcluster.registry.records import PROTOCOL_VERSION, Assignment, Member, NodeState
from pdcluster.wire.channels import Credentials
from router.link import Link
from router.view import NodeView


class Fleet:
    def __init__(self, membership: Membership, credentials: Credentials) -> None:
        self.links: dict[str, Link] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._membership, self._credentials = membership, credentials
        self._members: dict[str, Member] = {}
        self._assignments: dict[str, Assignment] = {}
        self._tokenizer: str | None = None
        self._changed = asyncio.Event()

    @property
    def views(self) -> list[NodeView]:
        return [link.view for link in self.links.values()]

    @property
    def ready(self) -> list[NodeView]:
        return [view for view in self.views if view.state is NodeState.READY]

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def use_tokenizer(self, tokenizer_hash: str) -> None:
        self._tokenizer = tokenizer_hash
        self._reconcile()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """`condition` is tried whenever a node comes, goes, or changes its state or role."""
        while not condition():
            await self._changed.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._follow_members())
            self._tasks.create_task(self._follow_assignments())

    async def _follow_members(self) -> None:
        async for members in self._membership.watch_members():
            self._members = members
            self._reconcile()

    async def _follow_assignments(self) -> None:
        async for assignments in self._membership.watch_assignments():
            self._assignments = assignments
            self._reconcile()

    def _reconcile(self) -> None:
        for node_id in self._members.keys() & self._assignments.keys() - self.links.keys():
            view = NodeView(self._members[node_id], self._assignments[node_id])
            self.links[node_id] = Link(view, self._credentials, self._announce)
            self._tasks.create_task(self._keep(self.links[node_id]))
        for node_id, link in self.links.items():
            # What the registry has forgotten stays as it was: it may be the registry that is at fault.
            link.registered = node_id in self._members
            link.view.assignment = self._assignments.get(node_id, link.view.assignment)
            link.view.incompatible = self._objection_to(link.view.member)
        self._announce()

    async def _keep(self, link: Link) -> None:
        await link.run()
        del self.links[link.view.member.id]
        self._announce()

    def _objection_to(self, member: Member) -> str:
        if member.fingerprint.protocol != PROTOCOL_VERSION:
            return f"it speaks protocol {member.fingerprint.protocol}, and the router {PROTOCOL_VERSION}"
        if self._tokenizer not in (None, member.tokenizer):
            return f"the tokenizer of its model, {member.model}, is not the router's"
        return ""

    def _announce(self) -> None:
        self.on_change()
        self._changed.set()
        self._changed.clear()
