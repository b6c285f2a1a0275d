"""Keeps one channel to each lender, counts its loans, and briefly avoids one that could not be reached."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Credentials, NodeChannel
from pdserve.common.wire.conversation import PeerLostError

# Without a ban, each request would wait out the silence again. The first loan after it is the probe.
_BAN_S = 3.0
_IDLE_S = 300.0


@dataclass
class _Entry:
    channel: NodeChannel | None = None
    loans: int = 0
    used_at: float = 0.0
    banned_until: float = 0.0
    path: str = ""


class Lenders:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._entries: dict[str, _Entry] = {}
        self._totals = pb.Report()

    def report(self) -> pb.Report:
        """The fields of a report that are about borrowing."""
        report = pb.Report(paths={name: entry.path for name, entry in self._entries.items() if entry.path})
        report.MergeFrom(self._totals)
        return report

    def note_path(self, lender: pb.Peer, path: str) -> None:
        if entry := self._entries.get(lender.id):
            entry.path = path

    def note_loan(self, lender: pb.Peer, outcome: pb.Notice) -> None:
        if outcome.detail:
            self._totals.loan_failures += 1
            self._totals.last_loan_failure = f"a failed loan from {lender.id}: {outcome.detail}"
        elif outcome.path:
            self.note_path(lender, outcome.path)
            totals = self._totals.transfers[outcome.path]
            totals.loans += 1
            totals.size_bytes += outcome.size_bytes
            totals.duration_s += outcome.duration_s

    @contextlib.asynccontextmanager
    async def channel_to(self, lender: pb.Peer) -> AsyncIterator[NodeChannel]:
        if lender.id not in self._entries:
            await self._forget_idle()
        entry = self._entries.setdefault(lender.id, _Entry())
        if time.monotonic() < entry.banned_until:
            raise PeerLostError("it was lost a moment ago")
        entry.channel = entry.channel or self._credentials.connect(lender.id, lender.address)
        entry.loans += 1
        try:
            yield entry.channel
            # The next loan then finds a call whose proofs are done. Loans that overlap each leave one.
            entry.channel.prepare("Borrow")
        except PeerLostError:
            entry.banned_until = time.monotonic() + _BAN_S
            raise
        finally:
            entry.loans -= 1
            entry.used_at = time.monotonic()
            # A connection across a link that was cut can take minutes to notice that it is back.
            if not entry.loans and entry.used_at < entry.banned_until:
                broken = entry.channel
                entry.channel = None
                await broken.close()

    async def _forget_idle(self) -> None:
        long_ago = time.monotonic() - _IDLE_S
        idle = [name for name, entry in self._entries.items() if not entry.loans and entry.used_at < long_ago]
        for entry in [self._entries.pop(name) for name in idle]:
            if entry.channel:
                await entry.channel.close()
