"""A serving node's background work: it stays registered, follows its role, watches its engine, and drains."""

import asyncio
import logging
import time

import psutil

from pdserve.common.errors import UserError
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Assignment, Member, NodeState
from pdserve.common.settings import Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import HEARTBEAT_S, Credentials
from pdserve.decode_node.borrower import Borrower
from pdserve.decode_node.lenders import Lenders
from pdserve.engine import messages
from pdserve.engine.client import EngineClient
from pdserve.node.paths import PathCheck
from pdserve.node.reports import Reporter

log = logging.getLogger(__name__)

_GIVE_UP_ON_ENGINE_S = 60.0
# A stopping node waits this long with nothing to do, for requests that routers placed before they knew.
_QUIET_S = 1.0


class NodeLifecycle:
    def __init__(
        self, member: Member, role: Role, membership: Membership, credentials: Credentials, engine: EngineClient
    ) -> None:
        self.member = member
        self._membership = membership
        self._engine = engine
        self._assignment = Assignment(role)
        self._startup_s = max(0.0, time.time() - psutil.Process().create_time())
        self._lenders = Lenders(credentials)
        self._stopping = False
        self.borrower = Borrower(engine, self._lenders)
        self.paths = PathCheck(member, membership, credentials, self.borrower)
        self.reporter = Reporter(self.describe)
        engine.on_status = self.reporter.on_status
        engine.send(messages.SetRole(role))

    async def stay_registered(self) -> None:
        await self._membership.stay_registered(self.member, lambda: self._assignment)

    async def follow_assignment(self) -> None:
        async for assignments in self._membership.watch_assignments(self.member.id):
            assignment = assignments.get(self.member.id, self._assignment)
            if assignment != self._assignment:
                log.info("draining" if assignment.drained else f"the role is now {assignment.role}")
                self._assignment = assignment
                self._engine.send(messages.SetRole(assignment.role))
                self.reporter.report_soon()

    async def watch_for_death(self) -> None:
        how = await self._engine.wait_for_death()
        await asyncio.sleep(0.05)  # This lets the routers hear which sequences were in the step.
        raise UserError(how)

    async def watch_for_hang(self) -> None:
        """Ends a node that stays stalled, so that it is restarted. Routers move its streams long before that."""
        overdue_s = 0.0
        while overdue_s < _GIVE_UP_ON_ENGINE_S:
            await asyncio.sleep(HEARTBEAT_S)
            # The time is counted in heartbeats, since the clock also runs while the whole node is frozen.
            overdue_s = 0.0 if self._engine.is_on_time() else overdue_s + HEARTBEAT_S
        raise UserError(f"the engine has made no progress for {overdue_s:.0f} s")

    async def drain_on(self, stop: asyncio.Event, timeout_s: float) -> None:
        """Returns once the routers have moved or finished this node's sequences and its loans have ended."""
        await stop.wait()
        self._stopping = True
        self.reporter.report_soon()
        try:
            async with asyncio.timeout(timeout_s):
                await self._engine.wait_until_unused(_QUIET_S if self.reporter.is_watched else 0.05)
        except TimeoutError:
            log.warning("stopping after %g s with work left, which the routers will resume elsewhere", timeout_s)

    def describe(self) -> pb.Report:
        state = NodeState.READY
        detail = ""
        if overdue_s := self._engine.vitals.overdue_s():
            state = NodeState.STALLED
            detail = f"its engine is {overdue_s:.0f} s overdue"
            detail += "".join(f"; rank {rank} is silent" for rank in self._engine.vitals.silent_followers())
        elif self._stopping:
            state = NodeState.STOPPING
        elif self.paths.failure:
            state = NodeState.ISOLATED
            detail = self.paths.failure
        load = {name: getattr(self._engine.load, name) for name in messages.Load.__struct_fields__}
        report = pb.Report(state=state, detail=detail, role=self._assignment.role, startup_s=self._startup_s, **load)
        report.MergeFrom(self._lenders.report())
        return report
