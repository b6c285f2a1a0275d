"""Starts and stops the nodes of one `pdctl up` or one pod. Nodes of one tensor-parallel size form a pool."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from pdserve.cli.local.places import Place, Places
from pdserve.cli.local.supervisor import ExpectedWeights, NodeProcess
from pdserve.common.registry.records import Member
from pdserve.common.runtime.machine import available_memory_bytes
from pdserve.common.settings import EngineSettings, Role
from pdserve.common.wire import node_pb2
from pdserve.engine.backends.choice import count_gpus, runs_on_nvidia
from pdserve.node.config import NodeConfig
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.scaling.provisioner import PoolStatus, ProvisionError, pool_name


class LocalNodes:
    def __init__(
        self,
        roles: list[Role],
        template: NodeConfig,
        fleet: Fleet,
        max_nodes: int | None = None,
        tp_sizes: Mapping[Role, int | None] = {},
    ) -> None:
        """`tp_sizes` overrides the template's tensor-parallel size for the initial nodes of some roles."""
        sizes = [tp_sizes.get(role) or template.engine.tensor_parallel_size for role in roles]
        places = Places(_devices(template.engine), sizes, max_nodes)
        expected_weights = ExpectedWeights()
        self._failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.pools = {
            size: LocalPool(
                tp_size=size,
                template=template,
                fleet=fleet,
                places=places,
                expected_weights=expected_weights,
                failed=self._failed,
            )
            for size in sizes
        }
        # The largest nodes start first, so that each gets adjacent GPUs.
        self._initial_nodes = sorted(zip(sizes, roles, strict=True), key=lambda node: node[0], reverse=True)

    def reports(self) -> list[tuple[Member, node_pb2.Report]]:
        return [report for pool in self.pools.values() for report in pool.reports()]

    async def run(self) -> None:
        """Starts the initial nodes, and raises if one of them cannot start."""
        for size, role in self._initial_nodes:
            self.pools[size].start(role, must_start=True)
        await self._failed

    async def stop(self, drain_timeout_s: float) -> None:
        await asyncio.gather(*(pool.stop(drain_timeout_s) for pool in self.pools.values()))


def _devices(engine: EngineSettings) -> list[str]:
    """Returns the GPUs to divide among the nodes. Every node still sees all GPUs, as CUDA IPC between cards needs."""
    if engine.device == "cpu":
        return []
    if engine.device is not None:
        return [device.strip() for device in engine.device.split(",")]
    if runs_on_nvidia(engine):
        return [str(index) for index in range(count_gpus())]
    return []


class LocalPool:
    """The `Provisioner` of the local nodes of one tensor-parallel size. In its methods, `size` counts nodes."""

    def __init__(
        self,
        *,
        tp_size: int,
        template: NodeConfig,
        fleet: Fleet,
        places: Places,
        expected_weights: ExpectedWeights,
        failed: asyncio.Future[None],
    ) -> None:
        self.name = pool_name(tp_size)
        self._tp_size = tp_size
        self._template = template
        self._fleet = fleet
        self._places = places
        self._failed = failed
        self._expected_weights = expected_weights
        self._running: dict[NodeProcess, asyncio.Task[None]] = {}
        self._stopping: dict[NodeProcess, asyncio.Task[None]] = {}
        self._place_of: dict[NodeProcess, Place] = {}

    def owns(self, member: Member) -> bool:
        return member.tensor_parallel_size == self._tp_size

    def reports(self) -> list[tuple[Member, node_pb2.Report]]:
        views = [process.view for process in self._running]
        return [(view.member, view.report) for view in views if view and not view.unreachable]

    async def stop(self, drain_timeout_s: float) -> None:
        for process in list(self._running):
            self._stop(process, drain_timeout_s)
        await asyncio.gather(*self._stopping.values())

    async def inspect(self) -> PoolStatus:
        pending = set()
        roles: Counter[Role] = Counter()
        for process in self._running:
            roles[process.role] += 1
            if process.view is not None:
                continue
            if process.failed_starts:
                pending.add(f"a node has failed to start {process.failed_starts} times: {process.last_exit_reason}")
            else:
                pending.add("a node is loading the model")
        return PoolStatus(
            size=len(self._running),
            first_counts="",
            pending=sorted(pending),
            max_nodes=self._places.room(self._tp_size),
            tensor_parallel_size=self._tp_size,
            roles={role: roles[role] for role in Role},
        )

    async def objection(self, size: int) -> str | None:
        if objection := self._places.objection(self._tp_size, size):
            return objection
        bytes_per_node = max((process.memory_bytes() for process in self._running), default=0)
        needed = (size - len(self._running)) * bytes_per_node
        available = available_memory_bytes()
        if needed > available:
            return f"the new nodes need about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free"
        return None

    def leaving(self, members: list[Member], size: int) -> set[str]:
        running_ids = {process.view.member.id for process in self._running if process.view}
        stopping_ids = {process.view.member.id for process in self._stopping if process.view}
        candidates = [member.id for member in members if member.id in running_ids]
        num_surplus = max(0, len(running_ids) - size)
        return stopping_ids | set(candidates[:num_surplus])

    async def resize(self, size: int, leaving: list[Member]) -> None:
        drained = [process for process in self._running if process.view and process.view.member in leaving]
        starting = [process for process in self._running if process.view is None]
        num_surplus = max(0, len(self._running) - size)
        for process in (drained + starting)[:num_surplus]:
            self._stop(process, self._template.cluster.drain_timeout_s)
        if len(self._running) < size and self._stopping:
            await asyncio.wait(self._stopping.values())  # The new nodes need the devices and ports of these.
        while len(self._running) < size:
            self.start(Role.MIXED, must_start=False)  # The leading router gives the node its role when it joins.

    def start(self, role: Role, *, must_start: bool) -> None:
        place = self._places.take(self._tp_size)
        if place is None:
            raise ProvisionError("nodes of another pool hold the places that this one needs")
        process = NodeProcess(self._node_config(role, place), self._fleet, self._expected_weights)
        task = asyncio.create_task(process.run(must_start=must_start))
        task.add_done_callback(self._report_failure)
        self._place_of[process] = place
        self._running[process] = task

    def _node_config(self, role: Role, place: Place) -> NodeConfig:
        template = self._template
        engine = replace(
            template.engine,
            device=",".join(place.devices) or template.engine.device,
            nodes_on_device=place.share,
            tensor_parallel_size=self._tp_size,
        )
        port = template.node.node_port
        if port:  # Without a fixed port, each node picks a free one.
            port += place.index
        node = replace(template.node, node_port=port, http_port=None)  # This process serves the probes of all nodes.
        return replace(template, role=role, index=place.index, engine=engine, node=node)

    def _stop(self, process: NodeProcess, drain_timeout_s: float) -> None:
        self._running.pop(process).cancel()
        task = asyncio.create_task(process.stop(drain_timeout_s))
        task.add_done_callback(self._report_failure)
        task.add_done_callback(lambda _: self._release_place(process))
        self._stopping[process] = task

    def _release_place(self, process: NodeProcess) -> None:
        del self._stopping[process]
        self._places.give_back(self._place_of.pop(process))

    def _report_failure(self, task: asyncio.Task[None]) -> None:
        """Makes `LocalNodes.run` raise the first error of any node's task."""
        if task.cancelled():
            return
        error = task.exception()
        if error and not self._failed.done():
            self._failed.set_exception(error)
