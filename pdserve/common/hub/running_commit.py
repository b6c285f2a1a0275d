"""Finds the hub commit that a cluster serves, so that a new member takes it even if the branch has moved since."""

import asyncio
import logging
from collections import Counter

from pdserve.common.errors import UserError
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.store import RegistryError
from pdserve.common.settings import DEFAULT_MODEL, ModelSettings
from pdserve.common.wire.channels import Credentials

log = logging.getLogger(__name__)

_NODES_ASKED_AT_ONCE = 16


async def running_commit(settings: ModelSettings, membership: Membership, credentials: Credentials) -> str | None:
    """Returns the most common commit among the running nodes that have the same --model and --revision, if any."""
    model = settings.model or DEFAULT_MODEL
    try:
        members = await membership.members()
    except RegistryError as error:
        raise UserError(f"cannot read which commit of {model} the running nodes have: {error}") from error
    peers = [
        member
        for member in members
        if member.revision and member.model == model and member.requested_revision == (settings.revision or "")
    ]
    counts = Counter(peer.revision for peer in peers)
    peers.sort(key=lambda peer: (-counts[peer.revision], peer.started_at))
    # A node must confirm its record. A record alone must not choose the weights, because a repository on the hub also
    # holds strangers' pull requests.
    for first in range(0, len(peers), _NODES_ASKED_AT_ONCE):
        batch = peers[first : first + _NODES_ASKED_AT_ONCE]
        verdicts = await asyncio.gather(*(credentials.is_genuine(peer) for peer in batch))
        if any(verdicts):
            commit = batch[verdicts.index(True)].revision
            log.info("taking %s at commit %s, as the running nodes have it; --revision chooses another", model, commit)
            return commit
    return None
