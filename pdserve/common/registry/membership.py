"""The cluster's keys in the registry: the nodes, their roles, the wanted counts, the leader and the token."""

import asyncio
import contextlib
import logging
import random
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import TypeVar

import msgspec

from pdserve.common.errors import UserError
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.records import FORMAT_VERSION, Assignment, History, Leader, Member, SharedToken, Wanted
from pdserve.common.registry.store import RegistryError, Store
from pdserve.common.settings import ClusterSettings, is_blank

log = logging.getLogger(__name__)

# Routers go on using a node that answers though its lease has lapsed, so a short lease costs nothing.
LEASE_TTL_S = 5
_FIRST_CONTACT_S = 10.0
# A registry with no token may have just lost it. Running members put it back within this time.
_TOKEN_GRACE_S = 3.0

Record = TypeVar("Record", Member, Assignment, SharedToken, Wanted, Leader, History)


class Membership:
    def __init__(self, store: Store, cluster_name: str) -> None:
        self._store = store
        self._prefix = f"/pdserve/{cluster_name}/"
        self._shared_token: bytes | None = None

    @classmethod
    def connect(cls, settings: ClusterSettings) -> "Membership":
        if not settings.etcd:
            raise UserError("--etcd is required; `pdctl up` runs a cluster without it")
        store = EtcdStore(
            settings.etcd,
            user=settings.etcd_user,
            password=settings.etcd_password,
            ca_file=settings.etcd_ca_file,
            cert_file=settings.etcd_cert_file,
            key_file=settings.etcd_key_file,
        )
        if store.exposed_endpoints and not settings.cluster_token:
            raise UserError(
                "give every router and node the same --cluster-token (PDCTL_CLUSTER_TOKEN), a long random secret. "
                f"One cannot be shared safely through etcd at {store.exposed_endpoints[0]}, which is neither on "
                "loopback nor reached over TLS with a login or client certificate"
            )
        return cls(store, settings.cluster_name)

    async def close(self) -> None:
        await self._store.close()

    async def first_contact(self, token: str | None) -> str:
        """Waits briefly for the registry. Returns `token`, or else the one that members share through it."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _FIRST_CONTACT_S
        key = self._prefix + "token"
        is_failing = False
        while True:
            try:
                if token:
                    await self._store.get(key)  # This only shows that the registry answers.
                    return token
                if await self._store.get(key) is None:
                    await asyncio.sleep(_TOKEN_GRACE_S)
                proposal = msgspec.json.encode(SharedToken(secrets.token_urlsafe(32)))
                self._shared_token = await self._store.create(key, proposal)
            except RegistryError as error:
                if loop.time() > deadline:
                    raise UserError(str(error)) from error
                if not is_failing:
                    log.warning("waiting up to %g s for etcd", _FIRST_CONTACT_S)
                is_failing = True
                await asyncio.sleep(0.5)
                continue
            shared = _decode(key, self._shared_token, SharedToken)
            if shared and not is_blank(shared.token):
                return shared.token
            raise UserError(f"the registry's key {key} is not in a format that this release reads")

    async def members(self) -> list[Member]:
        values = await self._store.list(self._prefix + "members/")
        members = [_decode(key, value, Member) for key, value in values.items()]
        return [member for member in members if member]

    def watch_members(self) -> AsyncGenerator[dict[str, Member], None]:
        return self._watch("members/", Member)

    def watch_assignments(self, node_id: str = "") -> AsyncGenerator[dict[str, Assignment], None]:
        return self._watch("roles/" + node_id, Assignment)

    async def assign(self, node_id: str, change: Callable[[Assignment], Assignment]) -> Assignment | None:
        """Changes a node's assignment. Returns the one that is stored then, or None if the node is not registered."""
        return await self._update(f"roles/{node_id}", Assignment, lambda stored: stored and change(stored))

    async def wanted(self, pool: str) -> Wanted | None:
        return await self._get(f"wanted/{pool}", Wanted)

    async def update_wanted(self, pool: str, change: Callable[[Wanted | None], Wanted | None]) -> Wanted | None:
        return await self._update(f"wanted/{pool}", Wanted, change)

    async def history(self) -> History | None:
        return await self._get("events", History)

    async def set_history(self, history: History) -> None:
        await self._store.put(self._prefix + "events", msgspec.json.encode(history))

    def watch_wanted(self) -> AsyncGenerator[dict[str, Wanted], None]:
        return self._watch("wanted/", Wanted)

    async def campaign(self, me: Leader, on_leader: Callable[[Leader | None], None]) -> None:
        """Takes the leader's key whenever it is free, and tells `on_leader` who has it.

        While the registry is down, and when this ends, `on_leader` is given None.
        """
        key = self._prefix + "leader"

        async def claim(lease: int, is_new: bool) -> None:
            holder = await self._store.create(key, msgspec.json.encode(me), lease)
            on_leader(_decode(key, holder, Leader))

        try:
            await self._hold_lease(claim, on_failure=lambda: on_leader(None))
        finally:
            on_leader(None)

    async def stay_registered(self, member: Member, assignment: Callable[[], Assignment]) -> None:
        """Keeps a node in the registry until cancelled, and puts it back as it stands if the registry loses it."""

        async def register(lease: int, is_new: bool) -> None:
            if is_new:
                await self._store.put(f"{self._prefix}roles/{member.id}", msgspec.json.encode(assignment()), lease)
                await self._store.put(f"{self._prefix}members/{member.id}", msgspec.json.encode(member), lease)

        await self._hold_lease(register, on_failure=lambda: None)

    async def _hold_lease(self, use: Callable[[int, bool], Awaitable[None]], on_failure: Callable[[], None]) -> None:
        """Keeps a lease until cancelled, and calls `use(lease, is_new)` after each refresh.

        A lease that is gone is replaced. Its replacement counts as new until `use` has succeeded with it.
        """
        lease = 0
        is_new = True
        is_failing = False
        try:
            while True:
                try:
                    if not (lease and await self._store.refresh(lease)):
                        if self._shared_token:  # The registry may have lost the token together with the lease.
                            await self._store.create(self._prefix + "token", self._shared_token)
                        lease = await self._store.grant(LEASE_TTL_S)
                        is_new = True
                    await use(lease, is_new)
                    is_new = False
                    if is_failing:
                        log.info("the registry is back")
                    is_failing = False
                except RegistryError as error:
                    if not is_failing:
                        log.warning("serving goes on without the registry: %s", error)
                    is_failing = True
                    on_failure()
                # Jitter keeps a large cluster from registering all at once after an outage.
                await asyncio.sleep(random.uniform(0.15, 0.3) * LEASE_TTL_S)
        finally:
            if lease:
                with contextlib.suppress(RegistryError, TimeoutError):
                    async with asyncio.timeout(1):
                        await self._store.revoke(lease)

    async def _get(self, name: str, kind: type[Record]) -> Record | None:
        value = await self._store.get(self._prefix + name)
        return None if value is None else _decode(self._prefix + name, value, kind)

    async def _update(
        self, name: str, kind: type[Record], change: Callable[[Record | None], Record | None]
    ) -> Record | None:
        """Stores what `change` makes of a record, unless that is None. If another writes first, it starts again."""
        key = self._prefix + name
        while True:
            old = await self._store.get(key)
            stored = None if old is None else _decode(key, old, kind)
            changed = change(stored)
            if changed is None or changed == stored:
                return stored
            new = msgspec.json.encode(changed)
            if old is None:
                is_stored = await self._store.create(key, new) == new
            else:
                is_stored = await self._store.replace(key, new, expected=old)
            if is_stored:
                return changed

    async def _watch(self, prefix: str, kind: type[Record]) -> AsyncGenerator[dict[str, Record], None]:
        """Yields the records under `prefix`, by the last part of their keys. Only changed values are decoded again."""
        folder = self._prefix + prefix.partition("/")[0] + "/"
        last_view: Mapping[str, bytes] = {}
        records: dict[str, Record | None] = {}
        async with contextlib.aclosing(self._store.watch(self._prefix + prefix)) as views:
            async for view in views:
                records = {
                    key: records[key] if last_view.get(key) == value else _decode(key, value, kind)
                    for key, value in view.items()
                }
                last_view = dict(view)
                yield {key.removeprefix(folder): record for key, record in records.items() if record}


def _decode(key: str, value: bytes, kind: type[Record]) -> Record | None:
    """Returns None, with a warning, for a value that this release cannot use."""
    try:
        record = msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError as error:
        log.warning("ignoring the registry's key %r: %s", key, error)
        return None
    if record.version != FORMAT_VERSION:
        log.warning("ignoring the registry's key %r: it has format %d, not %d", key, record.version, FORMAT_VERSION)
        return None
    node_id = key.split("/", maxsplit=4)[-1]  # A member's key is /pdserve/CLUSTER_NAME/members/ID.
    if isinstance(record, Member) and node_id != record.id:
        # A copy of a node's record would pass that node's proof, and the node would count twice.
        log.warning("ignoring the registry's key %r: it holds the record of %r", key, record.id)
        return None
    return record
