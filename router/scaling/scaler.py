"""Takes operators' commands to the pools that they concern and, while this router leads, keeps each pool going."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pdserve.common.counts import Counts, format_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Leader, Member, Wanted
from pdserve.common.registry.store import RegistryError
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import Role, RouterSettings
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.events import Kind
from pdserve.router.scaling.autoscaler import Autoscaler
from pdserve.router.scaling.desired_state import with_autoscale, with_counts
from pdserve.router.scaling.misses import Miss, Slo, SloWatch
from pdserve.router.scaling.pool_scaler import PoolScaler
from pdserve.router.scaling.provisioner import Provisioner, ProvisionError, pool_name

log = logging.getLogger(__name__)

_PASS_INTERVAL_S = 1.0
_DRAIN_POLL_S = 0.1


class Scaler:
    def __init__(
        self,
        fleet: Fleet,
        membership: Membership,
        provisioners: Sequence[Provisioner],
        me: Leader,
        settings: RouterSettings,
    ) -> None:
        self.leader: Leader | None = None
        self.slo: Slo | None = None
        if settings.slo_ttft_ms and settings.slo_itl_ms:
            self.slo = Slo(settings.slo_ttft_ms / 1000, settings.slo_itl_ms / 1000)
        self._fleet = fleet
        self._membership = membership
        self._me = me
        self._settings = settings
        self._provisioners = {provisioner.name: provisioner for provisioner in provisioners}
        if len(self._provisioners) < len(provisioners):
            raise UserError("the last words of the StatefulSets' names, which name their pools, must differ")
        self._pools: dict[str, PoolScaler] = {}
        self._due = asyncio.Event()
        self._miss: Miss | None = None

    @property
    def leads(self) -> bool:
        return self.leader == self._me

    def pools(self) -> list[PoolScaler]:
        """Those with a provisioner or proved nodes. Where all are started by hand, also those that only want nodes."""
        names = {*self._provisioners, *(self.pool_of(view.member) for view in self._fleet.proved)}
        if not self._provisioners:
            names |= {name for name, pool in self._pools.items() if pool.counts and any(pool.counts.values())}
        pools = [self._pool(name) for name in sorted(names) or [pool_name(1)]]
        for pool in pools:
            pool.label = f"pool {pool.name}: " if len(pools) > 1 else ""
        return pools

    def pool_of(self, member: Member) -> str:
        owners = (name for name, provisioner in self._provisioners.items() if provisioner.owns(member))
        return next(owners, pool_name(member.tensor_parallel_size))

    def wanted_counts(self) -> Counts:
        """Over all pools; empty if no count is wanted."""
        known = [counts for pool in self.pools() if (counts := pool.counts)]
        return {role: sum(counts[role] for counts in known) for role in Role if known}

    async def run(self) -> None:
        duties = [self._membership.campaign(self._me, self._on_leader), self._follow_wanted(), self._lead()]
        if self.slo:
            duties.append(self._watch_slo(self.slo))
        await first_of(*duties)

    async def scale(self, named: Counts, name: str | None, pin: bool) -> dict[str, Wanted]:
        """Stores the counts, or raises `UserError` and changes nothing. A role that is not named keeps its count,
        except that naming both prefill and decode means no mixed nodes."""
        if Role.PREFILL in named and Role.DECODE in named:
            named = {Role.MIXED: 0} | named
        inspected = {pool: await pool.inspect() for pool in self.pools()}
        current = {pool: await pool.read(inspected[pool]) for pool in inspected}
        shares = _divide(named, {pool: current[pool].counts for pool in self._chosen(name)})
        desired_state = {
            pool: partial(with_counts, named=share, frozen=pin, planned=self.slo is not None)
            for pool, share in shares.items()
        }
        proposed = current | {pool: wish(current[pool]) for pool, wish in desired_state.items()}
        if not any(count for wanted in proposed.values() for count in wanted.counts.values()):
            raise UserError("the counts add up to 0, and a cluster needs a node")
        for pool in desired_state:
            if objection := await pool.objection(counts := proposed[pool].counts, inspected[pool]):
                raise UserError(f"{pool.label}{format_counts(counts)} does not fit: {objection}")
        return {pool.name: await pool.grant(wish, inspected[pool]) for pool, wish in desired_state.items()}

    async def start_autoscale(self, least: int | None, most: int | None, name: str | None) -> dict[str, Wanted]:
        if self.slo is None:
            raise UserError(
                "autoscale needs an SLO to scale for: start the routers with --slo-ttft-ms and --slo-itl-ms, "
                "or set the chart's slo.ttftMs and slo.itlMs"
            )
        pool, *others = self._chosen(name)
        if others:
            raise UserError(f"each pool has its own bounds, so choose one with --pool: {self._names()}")
        if (inspected := await pool.inspect()) is None:
            raise UserError(
                f"{pool.label}these nodes were started by hand, so the router can neither add nor remove any; "
                "autoscale works under `pdctl up` and on Kubernetes"
            )
        wish = partial(with_autoscale, least=least, most=most, pool=inspected)
        bounds = wish(await pool.read(inspected)).autoscale
        assert bounds is not None
        if objection := await pool.objection({Role.MIXED: bounds.most // inspected.step * inspected.step}, inspected):
            raise UserError(f"--max {bounds.most} does not fit: {objection}")
        return {pool.name: await pool.grant(wish, inspected)}

    async def stop_autoscale(self, name: str | None) -> dict[str, Wanted]:
        stopped = {}
        for pool in self._chosen(name):
            wanted = await pool.read(inspected := await pool.inspect())
            stopped[pool.name] = (
                await pool.grant(lambda old: replace(old, autoscale=None), inspected) if wanted.autoscale else wanted
            )
        return stopped

    async def pin(self, view: NodeView, role: Role) -> None:
        await self._pool(self.pool_of(view.member)).pin(view, role)

    async def progress(self) -> dict[str, Any]:
        """For each pool that has a record."""
        progress = {}
        for pool in self.pools():
            if goal := await pool.goal():
                waiting_for = goal.waiting_for()
                if waiting_for and (pool.trouble or not self.leader):
                    waiting_for.append(pool.trouble or "no router leads just now")
                progress[pool.name] = {
                    "wanted": goal.wanted.counts,
                    "serial": goal.wanted.serial,
                    "waiting_for": [pool.label + reason for reason in waiting_for],
                    "remarks": [pool.label + remark for remark in goal.remarks()],
                }
        return progress

    def _pool(self, name: str) -> PoolScaler:
        if name not in self._pools:
            provisioner = self._provisioners.get(name)
            steering = Autoscaler(self.slo, self._settings, provisioner) if self.slo else None
            self._pools[name] = PoolScaler(name, self.pool_of, self._fleet, self._membership, provisioner, steering)
        return self._pools[name]

    def _chosen(self, name: str | None) -> list[PoolScaler]:
        if not (chosen := [pool for pool in self.pools() if name in (None, pool.name)]):
            raise UserError(f"there is no pool {name!r}; there are: {self._names()}")
        return chosen

    def _names(self) -> str:
        return ", ".join(pool.name for pool in self.pools())

    def _on_leader(self, leader: Leader | None) -> None:
        if leader != self.leader:
            self.leader = leader
            for pool in self._pools.values():
                if pool.steering:
                    pool.steering.forget()
            self._due.set()

    async def _follow_wanted(self) -> None:
        async for records in self._membership.watch_wanted():
            for name, wanted in records.items():
                self._pool(name).take(wanted)
            self._due.set()

    async def _watch_slo(self, slo: Slo) -> None:
        """Every router tells of the misses of its own requests. The planner goes by the leader's."""
        watch = SloWatch(slo)
        while True:
            await asyncio.sleep(_PASS_INTERVAL_S)
            try:
                self._look_for_misses(watch, slo)
            except Exception:  # As in a pass, a fault of ours must not end the router.
                log.exception("the SLO could not be checked")

    def _look_for_misses(self, watch: SloWatch, slo: Slo) -> None:
        now = time.monotonic()
        pools = self.pools()
        ready = [view for pool in pools for view in pool.ready]
        watch.look(ready, self._fleet.metrics.latencies.misses(now, slo.ttft_s, slo.gap_s), now)
        self._miss = watch.miss
        if news := watch.news(now, scaling=". ".join(pool.label + pool.outlook() for pool in pools)):
            self._fleet.events.add(Kind.SLO, news, warn=watch.miss is not None)

    async def _lead(self) -> None:
        while True:
            self._due.clear()
            draining = [await self._pass(pool) for pool in self.pools()]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_POLL_S if any(draining) else _PASS_INTERVAL_S):
                    await self._due.wait()

    async def _pass(self, pool: PoolScaler) -> bool:
        """Returns whether it is waiting for nodes to drain."""
        try:
            peers = [peer for peer in self.pools() if peer is not pool]
            draining = self.leads and await pool.reconcile(peers, self._miss)
        except Exception as error:  # Even a fault of ours in scaling must not end the router, and its streams with it.
            foreseen = isinstance(error, RegistryError | ProvisionError | UserError)
            trouble = str(error) if foreseen else f"internal error ({error!r}); the leader's log has the cause"
            if pool.trouble != trouble:
                pool.note(f"scaling is held up: {trouble}")
                if not foreseen:
                    log.exception("a pass over pool %s failed", pool.name)
            pool.trouble = trouble
            return False
        pool.trouble = ""
        return draining


def _divide(named: Counts, pools: dict[PoolScaler, Counts]) -> dict[PoolScaler, Counts]:
    """With several pools, a role's count goes to the one pool that has the role."""
    if len(pools) == 1 or not named:
        return dict.fromkeys(pools, named)
    shares: defaultdict[PoolScaler, Counts] = defaultdict(dict)
    for role, count in named.items():
        having = [pool for pool, counts in pools.items() if counts[role]]
        if count and len(having) != 1:
            each = "; ".join(f"{pool.name} has {format_counts(counts)}" for pool, counts in pools.items())
            raise UserError(f"say with --pool which pool is to have {role}={count}: {each}")
        for pool in having:
            shares[pool][role] = count
    return shares or {pool: {} for pool in pools}
