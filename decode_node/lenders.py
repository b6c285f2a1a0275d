"""Keeps one channel to each lender, and briefly avoids a lender that could not be reached."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pdcluster.wire import node_pb2 as pb
from pdcluster.wire.channels import Credentials, NodeChannel
from pdcluster.wire.conversation import PeerLostError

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

    @property
    def paths(self) -> dict[str, str]:
        return {lender_id: entry.path for lender_id, entry in self._entries.items() if entry.path}

    def note_path(self, lender: pb.Peer, path: str) -> None:
        self._entries[lender.id].path = path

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
        except PeerLostError:
            entry.banned_until = time.monotonic() + _BAN_S
            raise
        finally:
            entry.loans -= 1
            entry.used_at = time.monotonic()
            # A connection across a link that was cut can take minutes to notice that it is back.
            if not entry.loans and entry.used_at < entry.banned_until:
                broken, entry.channel = entry.channel, None
                await broken.close()

    async def _forget_idle(self) -> None:
        long_ago = time.monotonic() - _IDLE_S
        idle = [name for name, entry in self._entries.items() if not entry.loans and entry.used_at < long_ago]
        for entry in [self._entries.pop(name) for name in idle]:
            if entry.channel:
                await entry.channel.close()
