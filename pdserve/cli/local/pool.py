"""The nodes of one `pdctl up` or one pod: a pool for each tensor-parallel size, which adds and removes them."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from pdserve.cli.local.places import Place, Places
from pdserve.cli.local.supervisor import Child, FirstWeights
from pdserve.common.registry.records import Member
from pdserve.common.runtime.machine import available_memory_bytes
from pdserve.common.settings import EngineSettings, Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.engine.backends.choice import count_gpus, runs_on_nvidia
from pdserve.node.config import NodeConfig
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.scaling.provisioner import Pool, ProvisionError, pool_name


class LocalNodes:
    def __init__(
        self,
        roles: list[Role],
        template: NodeConfig,
        fleet: Fleet,
        max_nodes: int | None = None,
        role_sizes: Mapping[Role, int | None] = {},
    ) -> None:
        """`role_sizes` has the tensor-parallel sizes of the roles that start with another than the template's."""
        sizes = [role_sizes.get(role) or template.engine.tensor_parallel_size for role in roles]
        places = Places(_devices(template.engine), sizes, max_nodes)
        self._failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        first_weights = FirstWeights()
        self.pools = {size: LocalPool(size, template, fleet, places, first_weights, self._failed) for size in sizes}
        # The largest go first, so that each gets GPUs that lie side by side.
        self._first = sorted(zip(sizes, roles, strict=True), key=lambda node: -node[0])

    def reports(self) -> list[tuple[Member, pb.Report]]:
        return [report for pool in self.pools.values() for report in pool.reports()]

    async def run(self) -> None:
        """Starts the first nodes, and raises if one of them cannot start."""
        for size, role in self._first:
            self.pools[size].start(role, must_start=True)
        await self._failed

    async def stop(self, drain_timeout_s: float) -> None:
        await asyncio.gather(*(pool.stop(drain_timeout_s) for pool in self.pools.values()))


def _devices(engine: EngineSettings) -> list[str]:
    """Each node still sees the GPUs that it is not given, which CUDA IPC between cards needs."""
    if engine.device is None:
        return [str(index) for index in range(count_gpus())] if runs_on_nvidia(engine) else []
    return [] if engine.device == "cpu" else [device.strip() for device in engine.device.split(",")]


class LocalPool:
    """A `Provisioner`."""

    def __init__(
        self,
        size: int,
        template: NodeConfig,
        fleet: Fleet,
        places: Places,
        first_weights: FirstWeights,
        failed: asyncio.Future[None],
    ) -> None:
        self.name = pool_name(size)
        self._size = size
        self._template = template
        self._fleet = fleet
        self._places = places
        self._failed = failed
        self._first_weights = first_weights
        self._running: dict[Child, asyncio.Task[None]] = {}
        self._stopping: dict[Child, asyncio.Task[None]] = {}
        self._place_of: dict[Child, Place] = {}

    def owns(self, member: Member) -> bool:
        return member.tensor_parallel_size == self._size

    def reports(self) -> list[tuple[Member, pb.Report]]:
        views = [child.view for child in self._running]
        return [(view.member, view.report) for view in views if view and not view.unreachable]

    async def stop(self, drain_timeout_s: float) -> None:
        for child in list(self._running):
            self._stop(child, drain_timeout_s)
        await asyncio.gather(*self._stopping.values())

    async def inspect(self) -> Pool:
        pending = [
            f"a node has failed to start {child.failed_starts} times: {child.last_ending}"
            if child.failed_starts
            else "a node is loading the model"
            for child in self._running
            if child.view is None
        ]
        roles = Counter(child.view.assignment.role if child.view else child.config.role for child in self._running)
        return Pool(
            len(self._running),
            first_counts="",
            pending=sorted(set(pending)),
            most=self._places.room(self._size),
            tensor_parallel_size=self._size,
            roles={role: roles[role] for role in Role},
        )

    async def objection(self, size: int) -> str | None:
        if objection := self._places.objection(self._size, size):
            return objection
        each = max((child.memory_bytes() for child in self._running), default=0)
        needed = (size - len(self._running)) * each
        available = available_memory_bytes()
        if needed > available:
            return f"the new nodes need about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free"
        return None

    def leaving(self, members: list[Member], size: int) -> set[str]:
        up = {child.view.member.id for child in self._running if child.view}
        going = {child.view.member.id for child in self._stopping if child.view}
        return going | set([member.id for member in members if member.id in up][: max(0, len(up) - size)])

    async def resize(self, size: int, leaving: list[Member]) -> None:
        drained = [child for child in self._running if child.view and child.view.member in leaving]
        starting = [child for child in self._running if child.view is None]
        for child in (drained + starting)[: max(0, len(self._running) - size)]:
            self._stop(child, self._template.cluster.drain_timeout_s)
        if len(self._running) < size and self._stopping:
            await asyncio.wait(self._stopping.values())  # for their devices and ports
        while len(self._running) < size:
            self.start(Role.MIXED, must_start=False)  # The leader gives it a role as it joins.

    def start(self, role: Role, *, must_start: bool) -> None:
        if (place := self._places.take(self._size)) is None:
            raise ProvisionError("nodes of another pool hold the places that this one needs")
        engine = self._template.engine
        node = self._template.node
        device = ",".join(place.devices) or engine.device
        config = replace(
            self._template,
            role=role,
            index=place.index,
            engine=replace(engine, device=device, nodes_on_device=place.share, tensor_parallel_size=self._size),
            node=replace(node, node_port=node.node_port and node.node_port + place.index, http_port=None),
        )
        child = Child(config, self._fleet, self._first_weights)
        self._place_of[child] = place
        self._running[child] = asyncio.create_task(child.run(must_start=must_start))
        self._running[child].add_done_callback(self._pass_on_failure)

    def _stop(self, child: Child, drain_timeout_s: float) -> None:
        self._running.pop(child).cancel()
        self._stopping[child] = asyncio.create_task(child.stop(drain_timeout_s))
        self._stopping[child].add_done_callback(self._pass_on_failure)
        self._stopping[child].add_done_callback(lambda _: self._forget(child))

    def _forget(self, child: Child) -> None:
        del self._stopping[child]
        self._places.give_back(self._place_of.pop(child))

    def _pass_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._failed.done():
            self._failed.set_exception(error)
