"""Takes operators' commands to the pools that they concern and, while this router leads, keeps each pool going."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from pdserve.common.arithmetic import round_down
from pdserve.common.counts import Counts, format_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Leader, Member, Wanted
from pdserve.common.registry.store import RegistryError
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import Role, RouterSettings
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.events import EventKind
from pdserve.router.scaling.autoscaler import Autoscaler
from pdserve.router.scaling.desired_state import with_autoscale, with_counts
from pdserve.router.scaling.misses import Miss, Slo, SloWatch
from pdserve.router.scaling.pool_scaler import PoolScaler
from pdserve.router.scaling.provisioner import Provisioner, ProvisionError, pool_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScalingTimings:
    pass_interval_s: float = 1.0
    draining_pass_interval_s: float = 0.1
    min_plan_interval_s: float = 0.9  # The planner is asked about once a second, however often the passes come.
    max_start_s: float = 600.0  # Nodes that take longer to start may never come, so other pools stop counting on them.


DEFAULT_TIMINGS = ScalingTimings()


class Scaler:
    def __init__(
        self,
        fleet: Fleet,
        membership: Membership,
        provisioners: Sequence[Provisioner],
        me: Leader,
        settings: RouterSettings,
        *,
        timings: ScalingTimings = DEFAULT_TIMINGS,
    ) -> None:
        self.leader: Leader | None = None
        self.slo: Slo | None = None
        if settings.slo_ttft_ms and settings.slo_itl_ms:
            self.slo = Slo(settings.slo_ttft_ms / 1000, settings.slo_itl_ms / 1000)
        self._fleet = fleet
        self._membership = membership
        self._me = me
        self._settings = settings
        self._timings = timings
        self._provisioners = {provisioner.name: provisioner for provisioner in provisioners}
        if len(self._provisioners) < len(provisioners):
            raise UserError("the last words of the StatefulSets' names, which name their pools, must differ")
        self._pools: dict[str, PoolScaler] = {}
        self._pass_is_due = asyncio.Event()
        self._miss: Miss | None = None

    @property
    def leads(self) -> bool:
        return self.leader == self._me

    def pools(self) -> list[PoolScaler]:
        """Returns the pools that have a provisioner or proved nodes.

        Where all nodes are started by hand, a pool that has none but wants some is included too.
        """
        names = {*self._provisioners, *(self.pool_of(view.member) for view in self._fleet.proved)}
        if not self._provisioners:
            names |= {name for name, pool in self._pools.items() if pool.counts and any(pool.counts.values())}
        pools = [self._pool(name) for name in sorted(names) or [pool_name(tensor_parallel_size=1)]]
        for pool in pools:
            pool.label = f"pool {pool.name}: " if len(pools) > 1 else ""
        return pools

    def pool_of(self, member: Member) -> str:
        for name, provisioner in self._provisioners.items():
            if provisioner.owns(member):
                return name
        return pool_name(member.tensor_parallel_size)

    def wanted_counts(self) -> Counts:
        """Returns the sum over all pools. It is empty if no pool has wanted counts."""
        known = [pool.counts for pool in self.pools() if pool.counts]
        if not known:
            return {}
        return {role: sum(counts[role] for counts in known) for role in Role}

    async def run(self) -> None:
        jobs = [self._membership.campaign(self._me, self._on_leader), self._follow_wanted(), self._lead()]
        if self.slo:
            jobs.append(self._watch_slo(self.slo))
        await first_of(*jobs)

    async def scale(self, named: Counts, name: str | None, pin: bool) -> dict[str, Wanted]:
        """Stores the counts for the pool `name`, or for whichever has each role. A `UserError` changes nothing.

        A role that is not named keeps its count, except that naming both prefill and decode means no mixed nodes.
        """
        if Role.PREFILL in named and Role.DECODE in named:
            named = {Role.MIXED: 0} | named
        inspected = {pool: await pool.inspect() for pool in self.pools()}
        current = {pool: await pool.read(inspected[pool]) for pool in inspected}
        shares = _divide(named, {pool: current[pool].counts for pool in self._select_pools(name)})
        changes = {
            pool: partial(with_counts, named=share, frozen=pin, planned=self.slo is not None)
            for pool, share in shares.items()
        }
        proposed = current | {pool: change(current[pool]) for pool, change in changes.items()}
        if not any(count for wanted in proposed.values() for count in wanted.counts.values()):
            raise UserError("the counts add up to 0, and a cluster needs a node")
        for pool in changes:
            counts = proposed[pool].counts
            if objection := await pool.objection(counts, inspected[pool]):
                raise UserError(f"{pool.label}{format_counts(counts)} does not fit: {objection}")
        return {pool.name: await pool.apply(change, inspected[pool]) for pool, change in changes.items()}

    async def start_autoscale(
        self, min_nodes: int | None, max_nodes: int | None, name: str | None
    ) -> dict[str, Wanted]:
        if self.slo is None:
            raise UserError(
                "autoscale needs an SLO to scale for: start the routers with --slo-ttft-ms and --slo-itl-ms, "
                "or set the chart's slo.ttftMs and slo.itlMs"
            )
        pool, *others = self._select_pools(name)
        if others:
            raise UserError(f"each pool has its own bounds, so choose one with --pool: {self._pool_names()}")
        inspected = await pool.inspect()
        if inspected is None:
            raise UserError(
                f"{pool.label}these nodes were started by hand, so the router can neither add nor remove any; "
                "autoscale works under `pdctl up` and on Kubernetes"
            )
        change = partial(with_autoscale, min_nodes=min_nodes, max_nodes=max_nodes, pool=inspected)
        bounds = change(await pool.read(inspected)).autoscale
        assert bounds is not None
        largest_counts = {Role.MIXED: round_down(bounds.max_nodes, inspected.step)}
        if objection := await pool.objection(largest_counts, inspected):
            raise UserError(f"--max {bounds.max_nodes} does not fit: {objection}")
        return {pool.name: await pool.apply(change, inspected)}

    async def stop_autoscale(self, name: str | None) -> dict[str, Wanted]:
        records = {}
        for pool in self._select_pools(name):
            inspected = await pool.inspect()
            wanted = await pool.read(inspected)
            if wanted.autoscale:
                wanted = await pool.apply(lambda old: replace(old, autoscale=None), inspected)
            records[pool.name] = wanted
        return records

    async def pin(self, view: NodeView, role: Role) -> None:
        await self._pool(self.pool_of(view.member)).pin(view, role)

    async def progress(self) -> dict[str, Any]:
        """Says how far each pool that has a record has got towards it."""
        progress = {}
        for pool in self.pools():
            if goal := await pool.goal():
                waiting_for = goal.waiting_for()
                if waiting_for and (pool.last_error or not self.leader):
                    waiting_for.append(pool.last_error or "no router leads just now")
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
            autoscaler = None
            if self.slo:
                min_interval_s = self._timings.min_plan_interval_s
                autoscaler = Autoscaler(self.slo, self._settings, provisioner, min_interval_s=min_interval_s)
            self._pools[name] = PoolScaler(
                name,
                pool_of=self.pool_of,
                fleet=self._fleet,
                membership=self._membership,
                provisioner=provisioner,
                autoscaler=autoscaler,
                max_start_s=self._timings.max_start_s,
            )
        return self._pools[name]

    def _select_pools(self, name: str | None) -> list[PoolScaler]:
        """Returns the pool of that name, or all pools for None."""
        pools = [pool for pool in self.pools() if name is None or pool.name == name]
        if not pools:
            raise UserError(f"there is no pool {name!r}; there are: {self._pool_names()}")
        return pools

    def _pool_names(self) -> str:
        return ", ".join(pool.name for pool in self.pools())

    def _on_leader(self, leader: Leader | None) -> None:
        if leader != self.leader:
            self.leader = leader
            for pool in self._pools.values():
                if pool.autoscaler:
                    pool.autoscaler.reset_planner()
            self._pass_is_due.set()

    async def _follow_wanted(self) -> None:
        async for records in self._membership.watch_wanted():
            for name, wanted in records.items():
                self._pool(name).take(wanted)
            self._pass_is_due.set()

    async def _watch_slo(self, slo: Slo) -> None:
        """Every router announces the misses of its own requests. The planner goes by the leader's."""
        watch = SloWatch(slo)
        while True:
            await asyncio.sleep(self._timings.pass_interval_s)
            try:
                self._look_for_misses(watch, slo)
            except Exception:  # As in a pass, a fault of ours must not end the router.
                log.exception("the SLO could not be checked")

    def _look_for_misses(self, watch: SloWatch, slo: Slo) -> None:
        now = time.monotonic()
        pools = self.pools()
        ready = [view for pool in pools for view in pool.ready]
        watch.look(ready, self._fleet.metrics.latencies.misses(now, slo.ttft_s, slo.itl_s), now)
        self._miss = watch.miss
        outlook = ". ".join(pool.label + pool.outlook() for pool in pools)
        if news := watch.news(now, scaling=outlook):
            self._fleet.events.add(EventKind.SLO, news, warn=watch.miss is not None)

    async def _lead(self) -> None:
        while True:
            self._pass_is_due.clear()
            draining = [await self._run_pass(pool) for pool in self.pools()]
            interval_s = self._timings.draining_pass_interval_s if any(draining) else self._timings.pass_interval_s
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    await self._pass_is_due.wait()

    async def _run_pass(self, pool: PoolScaler) -> bool:
        """Reconciles the pool if this router leads. Returns whether the pool is waiting for nodes to drain."""
        try:
            peers = [peer for peer in self.pools() if peer is not pool]
            draining = self.leads and await pool.reconcile(peers, self._miss)
        except Exception as error:  # Even a fault of ours in scaling must not end the router, and its streams with it.
            is_foreseen = isinstance(error, RegistryError | ProvisionError | UserError)
            message = str(error) if is_foreseen else f"internal error ({error!r}); the leader's log has the cause"
            if pool.last_error != message:
                pool.note(f"scaling is held up: {message}")
                if not is_foreseen:
                    log.exception("a pass over pool %s failed", pool.name)
            pool.last_error = message
            return False
        pool.last_error = ""
        return draining


def _divide(named: Counts, pools: dict[PoolScaler, Counts]) -> dict[PoolScaler, Counts]:
    """With several pools, a role's count goes to the one pool that has the role."""
    if len(pools) == 1 or not named:
        return dict.fromkeys(pools, named)
    shares: defaultdict[PoolScaler, Counts] = defaultdict(dict)
    for role, count in named.items():
        pools_with_role = [pool for pool, counts in pools.items() if counts[role]]
        if count and len(pools_with_role) != 1:
            present = "; ".join(f"{pool.name} has {format_counts(counts)}" for pool, counts in pools.items())
            raise UserError(f"say with --pool which pool is to have {role}={count}: {present}")
        for pool in pools_with_role:
            shares[pool][role] = count
    return shares or {pool: {} for pool in pools}
