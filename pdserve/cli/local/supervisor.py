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
from pdserve.common.settings import Role
from pdserve.node.config import NodeConfig
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.view import NodeView

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 30.0
_EXIT_TIMEOUT_S = 5.0


@dataclass
class ExpectedWeights:
    """Identifies the weights that the first node of a `pdctl up` or pod loaded. A node with others does not start."""

    identity: str = ""


class NodeProcess:
    def __init__(self, config: NodeConfig, fleet: Fleet, expected_weights: ExpectedWeights) -> None:
        self.config = config
        self.view: NodeView | None = None  # It is None until the current process has registered.
        self.failed_starts = 0
        self.last_exit_reason = ""
        self._fleet = fleet
        self._expected_weights = expected_weights
        self._process: asyncio.subprocess.Process | None = None

    @property
    def role(self) -> Role:
        return self.view.assignment.role if self.view else self.config.role

    async def run(self, *, must_start: bool) -> None:
        """Keeps the node running, with exponential backoff between failed starts.

        With `must_start`, it raises if the first start fails, since another try would only repeat the error.
        """
        while True:
            self.last_exit_reason = await self._run_once()
            if self.view:
                self.config = replace(self.config, role=self.role)
                self.view = None
                self.failed_starts = 0
                must_start = False
            elif must_start:
                raise UserError(f"a node did not start: {self.last_exit_reason}")
            else:
                self.failed_starts += 1
            log.warning("starting another %s node, since the last one ended: %s", self.role, self.last_exit_reason)
            backoff_s = 2 ** min(self.failed_starts, 8) - 1
            await asyncio.sleep(min(backoff_s, _MAX_BACKOFF_S))

    async def stop(self, drain_timeout_s: float) -> None:
        """Lets the node drain, and kills it if it overruns. Cancel `run` first, or it starts another process."""
        await self._signal_and_wait(signal.SIGTERM, timeout_s=drain_timeout_s + _EXIT_TIMEOUT_S)
        await self._signal_and_wait(signal.SIGKILL, timeout_s=_EXIT_TIMEOUT_S)

    def memory_bytes(self) -> int:
        """Returns the resident memory of the node's process and its descendants."""
        if self._process is None:
            return 0
        try:
            parent = psutil.Process(self._process.pid)
            processes = [parent, *parent.children(recursive=True)]
            return sum(process.memory_info().rss for process in processes)
        except psutil.Error:
            return 0

    async def _signal_and_wait(self, signal_number: signal.Signals, *, timeout_s: float) -> None:
        if self._process is None:
            return
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            self._process.send_signal(signal_number)
            async with asyncio.timeout(timeout_s):
                await self._process.wait()

    async def _run_once(self) -> str:
        """Runs one process, and returns why it ended.

        The node writes its error to a file and does not print it. Nodes tend to fail for the same cause, which the
        parent can then report once.
        """
        with os.fdopen(make_memfd("pdserve-error"), "rb") as error_file:
            config = replace(self.config, weights=self._expected_weights.identity)
            self._process = await spawn("pdserve.node", config, error_fd=error_file.fileno())
            await first_of(self._process.wait(), self._watch_for_registration(self._process.pid))
            error_file.seek(0)
            return error_file.read().decode() or f"it {describe_exit(await self._process.wait())}"

    async def _watch_for_registration(self, pid: int) -> None:
        """Sets `view` once the process has registered. It never returns, so that only the process ends `_run_once`."""
        await self._fleet.wait_until(lambda: self._find_view(pid))
        self.view = self._find_view(pid)
        if self.view and not self._expected_weights.identity:
            self._expected_weights.identity = self.view.member.fingerprint.weights
        await asyncio.Future()

    def _find_view(self, pid: int) -> NodeView | None:
        host = socket.gethostname()
        for view in self._fleet.views:
            # A dead node's record lasts a few seconds, and in a restarted container it can have the same pid.
            if view.member.pid == pid and view.member.host == host and not view.unreachable:
                return view
        return None
