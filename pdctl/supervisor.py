"""Runs the nodes of `pdctl up` as child processes, and starts again any that dies."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections import Counter
from dataclasses import replace

import msgspec

from pdcluster.errors import UserError
from pdcluster.process import first_of, spawn
from pdcluster.settings import Role
from pdengine.backends.choice import choose_backend, count_gpus
from pdnode.config import NodeConfig
from router.fleet import Fleet
from router.view import NodeView

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 30.0
_STOP_S = 5.0


def assign_devices(roles: list[Role], template: NodeConfig) -> list[NodeConfig]:
    """Gives each node a GPU, in turn. The others stay visible to it, which CUDA IPC between cards needs."""
    engine, port = template.engine, template.node.node_port
    gpus = count_gpus() if engine.device is None and choose_backend(engine) == "cuda" else 0
    devices = [str(index % gpus) if gpus else engine.device for index in range(len(roles))]
    sharing = Counter(devices)
    for device, count in sharing.items():
        if count > 1 and device not in (None, "cpu"):
            log.warning(
                "%d nodes must share GPU %s: each gets 1/%d of its memory, and they take turns", count, device, count
            )
    return [
        replace(
            template,
            role=role,
            engine=replace(engine, device=device, nodes_on_device=sharing[device]),
            node=replace(template.node, node_port=port and port + index),
        )
        for index, (role, device) in enumerate(zip(roles, devices, strict=True))
    ]


class Child:
    def __init__(self, config: NodeConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        self._process: asyncio.subprocess.Process | None = None
        self._view: NodeView | None = None

    async def run(self) -> None:
        """Raises if the node never comes up at all, since trying again would only repeat its error."""
        backoff_s = 0.0
        while True:
            before = self._view
            self._process = await spawn("pdnode", msgspec.json.encode(self._config))
            await first_of(self._process.wait(), self._find_in_fleet(self._process.pid))
            if self._view is None:
                raise UserError(f"the {self._config.role} node did not start")
            self._config = replace(self._config, role=self._view.assignment.role)
            backoff_s = min(2 * backoff_s + 1, _MAX_BACKOFF_S) if self._view is before else 0
            log.warning("a %s node ended with status %s; starting another", self._config.role, self._process.returncode)
            await asyncio.sleep(backoff_s)

    async def stop(self) -> None:
        if self._process is None:
            return
        for how in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                self._process.send_signal(how)
                await asyncio.wait_for(self._process.wait(), _STOP_S)

    async def _find_in_fleet(self, pid: int) -> None:
        def find() -> NodeView | None:
            host = socket.gethostname()
            return next(
                (view for view in self._fleet.views if (view.member.pid, view.member.host) == (pid, host)), None
            )

        await self._fleet.wait_until(find)
        self._view = find()
        await asyncio.Future()
