"""Checks that a node with `--cache-transfer-protocol` can reach its peers by one of the allowed transports.

A node that cannot is reported as isolated, and gets no work. It would otherwise compute every prompt itself.
"""

import asyncio
import logging
import random
import time

from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Member
from pdserve.common.registry.store import RegistryError
from pdserve.common.runtime.tasks import first_of
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Credentials
from pdserve.common.wire.conversation import PeerLostError
from pdserve.decode_node.borrower import Borrower, LoanError

log = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 3.0
_WAIT_FOR_PEERS_S = 30.0
_PEERS_TO_TRY = 3


class PathCheck:
    def __init__(self, member: Member, membership: Membership, credentials: Credentials, borrower: Borrower) -> None:
        self.failure = ""  # Says why no allowed path reaches a peer, while that is so.
        self._member = member
        self._membership = membership
        self._credentials = credentials
        self._borrower = borrower
        self._has_path = False

    async def check(self) -> None:
        try:
            members = await self._membership.members()
        except RegistryError:
            return
        peers = [peer for peer in members if peer.fingerprint == self._member.fingerprint and peer != self._member]
        failure = ""
        for peer in await self._first_genuine(peers):
            try:
                await self._borrower.prove_path(pb.Peer(id=peer.id, address=peer.address))
            except PeerLostError:
                continue  # A peer that is down says nothing about the path.
            except LoanError as error:
                failure = failure or f"no allowed path to {peer.id}: {error}"
            else:
                self._has_path = True
                failure = ""
                break
        if failure and not self.failure:
            log.warning("not ready: %s", failure)
        self.failure = failure

    async def recheck(self) -> None:
        """Goes on checking for a while, since nodes that start together do not see each other at first.

        A node that comes later checks the path from its own side.
        """
        until = time.monotonic() + _WAIT_FOR_PEERS_S
        while not self._has_path and (self.failure or time.monotonic() < until):
            await asyncio.sleep(_RETRY_INTERVAL_S)
            await self.check()

    async def _first_genuine(self, peers: list[Member]) -> list[Member]:
        """Returns the first few peers to prove the cluster token.

        Forged records must neither isolate this node nor crowd out its real peers.
        """
        genuine: list[Member] = []
        has_enough = asyncio.Event()

        async def ask(peer: Member) -> None:
            if await self._credentials.is_genuine(peer):
                genuine.append(peer)
            if len(genuine) >= _PEERS_TO_TRY:
                has_enough.set()

        async def ask_all() -> None:
            await asyncio.gather(*map(ask, random.sample(peers, len(peers))))

        await first_of(ask_all(), has_enough.wait())
        return genuine[:_PEERS_TO_TRY]
