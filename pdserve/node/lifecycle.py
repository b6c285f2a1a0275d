"""What a serving node does beside its calls: stay registered, follow its role, watch its engine, and drain."""

import asyncio
import logging
import random
import time

import psutil

from pdserve.common.errors import UserError
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Assignment, Member, NodeState
from pdserve.common.registry.store import RegistryError
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import HEARTBEAT_S, Credentials
from pdserve.common.wire.conversation import PeerLostError
from pdserve.decode_node.borrower import Borrower, LoanError
from pdserve.decode_node.lenders import Lenders
from pdserve.engine import messages as m
from pdserve.engine.client import EngineClient
from pdserve.node.reports import Reporter

log = logging.getLogger(__name__)

_GIVE_UP_ON_ENGINE_S = 60.0
_PATH_RETRY_S = 3.0
_PATH_CHECKS_S = 30.0
_PEERS_TO_TRY = 3
# A stopping node waits this long with nothing to do, for requests placed before the routers heard.
_QUIET_S = 1.0


class NodeLifecycle:
    def __init__(
        self, member: Member, role: Role, membership: Membership, credentials: Credentials, engine: EngineClient
    ) -> None:
        self.member = member
        self._membership = membership
        self._engine = engine
        self._assignment = Assignment(role)
        self._credentials = credentials
        self._startup_s = max(0.0, time.time() - psutil.Process().create_time())
        self._lenders = Lenders(credentials)
        self._stopping = self._has_path = False
        self._isolation = ""  # why no allowed path reaches a peer
        self.borrower = Borrower(engine, self._lenders)
        self.reporter = Reporter(self.describe)
        engine.on_status = self.reporter.on_status
        engine.send(m.SetRole(role))

    async def stay_registered(self) -> None:
        await self._membership.stay_registered(self.member, lambda: self._assignment)

    async def follow_assignment(self) -> None:
        async for assignments in self._membership.watch_assignments(self.member.id):
            assignment = assignments.get(self.member.id, self._assignment)
            if assignment != self._assignment:
                log.info("draining" if assignment.drained else f"the role is now {assignment.role}")
                self._assignment = assignment
                self._engine.send(m.SetRole(assignment.role))
                self.reporter.report_soon()

    async def watch_for_death(self) -> None:
        how = await self._engine.wait_for_death()
        await asyncio.sleep(0.05)  # lets the routers hear which sequences were in the step
        raise UserError(how)

    async def watch_for_hang(self) -> None:
        """Routers move streams off a stalled node at once. This ends it, so that it is restarted, if that lasts."""
        overdue_s = 0.0
        while overdue_s < _GIVE_UP_ON_ENGINE_S:
            await asyncio.sleep(HEARTBEAT_S)
            # Counted here and not read off the clock, which also ran while the whole node was frozen.
            overdue_s = 0.0 if self._engine.is_on_time() else overdue_s + HEARTBEAT_S
        raise UserError(f"the engine has made no progress for {overdue_s:.0f} s")

    async def check_paths(self) -> None:
        """With the transports limited, a node that none of them joins to its peers is not ready, rather than slow."""
        failures = []
        try:
            members = await self._membership.members()
        except RegistryError:
            return
        peers = [peer for peer in members if peer.fingerprint == self.member.fingerprint and peer != self.member]
        for peer in await self._first_genuine(peers):
            try:
                await self.borrower.prove_path(pb.Peer(id=peer.id, address=peer.address))
            except PeerLostError:
                continue  # A peer that is down says nothing about the path.
            except LoanError as error:
                failures.append(f"no allowed path to {peer.id}: {error}")
            else:
                self._has_path = True
                failures.clear()
                break
        if failures and not self._isolation:
            log.warning("not ready: %s", failures[0])
        self._isolation = failures[0] if failures else ""

    async def _first_genuine(self, peers: list[Member]) -> list[Member]:
        """The first few to prove themselves. Other records must neither isolate this node nor crowd out its peers."""
        genuine: list[Member] = []
        enough = asyncio.Event()

        async def ask(peer: Member) -> None:
            if await self._credentials.is_genuine(peer):
                genuine.append(peer)
            if len(genuine) >= _PEERS_TO_TRY:
                enough.set()

        async def ask_all() -> None:
            await asyncio.gather(*map(ask, random.sample(peers, len(peers))))

        await first_of(ask_all(), enough.wait())
        return genuine[:_PEERS_TO_TRY]

    async def recheck_paths(self, *, limited: bool) -> None:
        """Nodes that start together don't see each other at first. Later ones do the checking themselves."""
        until = time.monotonic() + _PATH_CHECKS_S
        while limited and not self._has_path and (self._isolation or time.monotonic() < until):
            await asyncio.sleep(_PATH_RETRY_S)
            await self.check_paths()
        await asyncio.Future()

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
        elif self._isolation:
            state = NodeState.ISOLATED
            detail = self._isolation
        load = {name: getattr(self._engine.load, name) for name in m.Load.__struct_fields__}
        report = pb.Report(state=state, detail=detail, role=self._assignment.role, startup_s=self._startup_s, **load)
        report.MergeFrom(self._lenders.report())
        return report
