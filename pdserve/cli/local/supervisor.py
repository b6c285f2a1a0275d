"""Runs a node as a child process, and starts it again if it dies."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from dataclasses import dataclass, replace

import psutil

from pdserve.common.errors import UserError
from pdserve.common.runtime.memfd import make_memfd
from pdserve.common.runtime.process import describe_exit, spawn
from pdserve.common.runtime.tasks import first_of
from pdserve.node.config import NodeConfig
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.view import NodeView

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 30.0
_EXIT_S = 5.0


@dataclass
class FirstWeights:
    """What the first node of a `pdctl up` or pod loaded. Every later one must load the same, or it does not start."""

    identity: str = ""


class Child:
    def __init__(self, config: NodeConfig, fleet: Fleet, first_weights: FirstWeights) -> None:
        self.config = config
        self.view: NodeView | None = None  # of the process that runs now, once it has registered
        self.failed_starts = 0
        self.last_ending = ""  # why the process before this one ended
        self._fleet = fleet
        self._first_weights = first_weights
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, *, must_start: bool) -> None:
        """With `must_start`, raises if the node never comes up, since trying again would only repeat its error."""
        while True:
            self.last_ending = await self._run_once()
            if self.view:
                self.config = replace(self.config, role=self.view.assignment.role)
                self.view = None
                self.failed_starts = 0
                must_start = False
            elif must_start:
                raise UserError(f"a node did not start: {self.last_ending}")
            else:
                self.failed_starts += 1
            log.warning("starting another %s node, since the last one ended: %s", self.config.role, self.last_ending)
            await asyncio.sleep(min(2 ** min(self.failed_starts, 8) - 1, _MAX_BACKOFF_S))

    async def stop(self, drain_timeout_s: float) -> None:
        """To be called once `run` has been cancelled."""
        if self._process is None:
            return
        for how, patience_s in ((signal.SIGTERM, drain_timeout_s + _EXIT_S), (signal.SIGKILL, _EXIT_S)):
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                self._process.send_signal(how)
                async with asyncio.timeout(patience_s):
                    await self._process.wait()

    def memory_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            if self._process:
                front = psutil.Process(self._process.pid)
                return sum(process.memory_info().rss for process in (front, *front.children(recursive=True)))
        return 0

    async def _run_once(self) -> str:
        """Returns why the process ended. Nodes tend to fail for one cause, so the parent is the one to say it."""
        with os.fdopen(make_memfd("pdserve-error"), "rb") as error:
            config = replace(self.config, weights=self._first_weights.identity)
            self._process = await spawn("pdserve.node", config, error_fd=error.fileno())
            await first_of(self._process.wait(), self._find_in_fleet(self._process.pid))
            error.seek(0)
            return error.read().decode() or f"it {describe_exit(await self._process.wait())}"

    async def _find_in_fleet(self, pid: int) -> None:
        # A dead node's record lasts a few seconds, and in a restarted container it can have this very pid.
        def find() -> NodeView | None:
            ours = (
                view for view in self._fleet.views if (view.member.pid, view.member.host) == (pid, socket.gethostname())
            )
            return next((view for view in ours if not view.unreachable), None)

        await self._fleet.wait_until(find)
        self.view = find()
        if self.view and not self._first_weights.identity:
            self._first_weights.identity = self.view.member.fingerprint.weights
        await asyncio.Future()
