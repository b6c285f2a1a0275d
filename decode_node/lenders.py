"""Keeps one channel to each lender, counts its loans, and briefly avoids one that could not be reached."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Credentials, NodeChannel
from pdserve.common.wire.conversation import PeerLostError

# Without a ban, each request would wait out a silent lender again. The first loan after the ban tests the lender.
_BAN_S = 3.0
_IDLE_S = 300.0


@dataclass
class _Connection:
    channel: NodeChannel | None = None
    loans: int = 0
    used_at: float = 0.0
    banned_until: float = 0.0
    path: str = ""


class Lenders:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._connections: dict[str, _Connection] = {}
        self._totals = pb.Report()

    def report(self) -> pb.Report:
        """Returns a report with only the fields that are about borrowing."""
        report = pb.Report(
            paths={name: connection.path for name, connection in self._connections.items() if connection.path}
        )
        report.MergeFrom(self._totals)
        return report

    def note_path(self, lender: pb.Peer, path: str) -> None:
        if connection := self._connections.get(lender.id):
            connection.path = path

    def note_loan(self, lender: pb.Peer, outcome: pb.Notice) -> None:
        if outcome.detail:
            self._totals.loan_failures += 1
            self._totals.last_loan_failure = f"a failed loan from {lender.id}: {outcome.detail}"
        elif outcome.path:
            self.note_path(lender, outcome.path)
            totals = self._totals.transfers[outcome.path]
            totals.loans += 1
            totals.tokens += outcome.tokens
            totals.size_bytes += outcome.size_bytes
            totals.duration_s += outcome.duration_s

    @contextlib.asynccontextmanager
    async def channel_to(self, lender: pb.Peer) -> AsyncIterator[NodeChannel]:
        if lender.id not in self._connections:
            await self._forget_idle()
        connection = self._connections.setdefault(lender.id, _Connection())
        if time.monotonic() < connection.banned_until:
            raise PeerLostError("it was lost a moment ago")
        connection.channel = connection.channel or self._credentials.connect(lender.id, lender.address)
        connection.loans += 1
        try:
            yield connection.channel
            # The next loan then finds a call whose token proofs are done. Each loan that ends leaves one such call.
            connection.channel.prepare("Borrow")
        except PeerLostError:
            connection.banned_until = time.monotonic() + _BAN_S
            raise
        finally:
            connection.loans -= 1
            connection.used_at = time.monotonic()
            # After a cut in the network, an old channel can take minutes to notice that its peer is back.
            if not connection.loans and connection.used_at < connection.banned_until:
                broken = connection.channel
                connection.channel = None
                await broken.close()

    async def _forget_idle(self) -> None:
        long_ago = time.monotonic() - _IDLE_S
        idle = [
            name
            for name, connection in self._connections.items()
            if not connection.loans and connection.used_at < long_ago
        ]
        for connection in [self._connections.pop(name) for name in idle]:
            if connection.channel:
                await connection.channel.close()
