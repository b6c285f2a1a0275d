"""The nodes of one `pdctl up` or one pod: gives each a device, and adds and removes them."""

import asyncio
import logging
from collections import Counter
from dataclasses import replace

import psutil

from pdcluster.registry.records import Member
from pdcluster.settings import Role
from pdcluster.wire import node_pb2 as pb
from pdctl.supervisor import Child
from pdengine.backends.choice import count_gpus, runs_on_nvidia
from pdnode.config import NodeConfig
from router.fleet import Fleet
from router.scaling.provisioner import Pool

log = logging.getLogger(__name__)


class LocalPool:
    """A `Provisioner`. A node's share of a GPU is fixed when it starts, so GPUs have a fixed number of places."""

    def __init__(self, roles: list[Role], template: NodeConfig, fleet: Fleet, max_nodes: int | None = None) -> None:
        self._roles, self._template, self._fleet = roles, template, fleet
        engine = template.engine
        on_gpus = runs_on_nvidia(engine)
        gpus = count_gpus() if on_gpus and engine.device is None else 0
        places = max_nodes or max(len(roles), gpus)
        self._max_nodes = places if on_gpus or engine.device not in (None, "cpu") else max_nodes
        # Each node still sees the other GPUs, which CUDA IPC between cards needs.
        self._devices = [str(index % gpus) if gpus else engine.device for index in range(places)]
        self._sharing = Counter(self._devices)
        for device, count in self._sharing.items():
            if count > 1 and (on_gpus or device not in (None, "cpu")):
                log.warning("%d nodes must share GPU %s: each gets 1/%d of its memory", count, device, count)
        self._running: dict[Child, asyncio.Task[None]] = {}
        self._stopping: dict[Child, asyncio.Task[None]] = {}
        self._failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def reports(self) -> list[tuple[Member, pb.Report]]:
        views = [child.view for child in self._running]
        return [(view.member, view.report) for view in views if view and not view.unreachable]

    async def run(self) -> None:
        """Starts the first nodes, and raises if one of them cannot start."""
        for role in self._roles:
            self._start(role, must_start=True)
        await self._failed

    async def stop(self, drain_timeout_s: float) -> None:
        for child in list(self._running):
            self._stop(child, drain_timeout_s)
        await asyncio.gather(*self._stopping.values())

    async def inspect(self) -> Pool:
        pending = [
            f"a node has failed to start {child.failed_starts} times; the log of `pdctl up` says why"
            if child.failed_starts
            else "a node is loading the model"
            for child in self._running
            if child.view is None
        ]
        return Pool(len(self._running), first_counts="", pending=sorted(set(pending)))

    async def objection(self, size: int) -> str | None:
        if self._max_nodes and size > self._max_nodes:
            return f"there are places for {self._max_nodes} nodes; `pdctl up --max-nodes {size}` makes that many"
        each = max((child.memory_bytes() for child in self._running), default=0)
        needed, available = (size - len(self._running)) * each, psutil.virtual_memory().available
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
            self._start(Role.MIXED, must_start=False)  # The leader gives it a role as it joins.

    def _start(self, role: Role, *, must_start: bool) -> None:
        taken = {child.config.index for child in self._running}
        index = min(set(range(len(taken) + 1)) - taken)
        template, device = self._template, self._devices[index % len(self._devices)]
        port = template.node.node_port
        config = replace(
            template,
            role=role,
            index=index,
            engine=replace(template.engine, device=device, nodes_on_device=self._sharing[device]),
            node=replace(template.node, node_port=port and port + index, http_port=None),
        )
        child = Child(config, self._fleet)
        self._running[child] = asyncio.create_task(child.run(must_start=must_start))
        self._running[child].add_done_callback(self._pass_on_failure)

    def _stop(self, child: Child, drain_timeout_s: float) -> None:
        self._running.pop(child).cancel()
        self._stopping[child] = asyncio.create_task(child.stop(drain_timeout_s))
        self._stopping[child].add_done_callback(lambda _: self._stopping.pop(child))

    def _pass_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._failed.done():
            self._failed.set_exception(error)
