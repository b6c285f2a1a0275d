"""Spreads a burst of small jobs over several turns of the event loop, so that other streams go on between them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

Job = Callable[[], None]


class Backlog:
    """A job runs at once while this turn has CPU time left. Otherwise it waits, and the waiting tenants take turns."""

    def __init__(self, cpu_per_turn_s: float) -> None:
        self._cpu_per_turn_s = cpu_per_turn_s
        self._jobs_by_tenant: dict[int, deque[Job]] = {}
        self._spent_s = 0.0
        self._next_turn: asyncio.Handle | None = None

    def run(self, tenant: int, job: Job) -> None:
        """`job` must not raise."""
        if self._jobs_by_tenant or self._spent_s >= self._cpu_per_turn_s:
            self._jobs_by_tenant.setdefault(tenant, deque()).append(job)
        else:
            self._run_now(job)

    def _run_now(self, job: Job) -> None:
        if self._next_turn is None:
            self._next_turn = asyncio.get_running_loop().call_soon(self._begin_turn)
        began = time.thread_time()
        job()
        self._spent_s += time.thread_time() - began

    def _begin_turn(self) -> None:
        self._spent_s = 0.0
        self._next_turn = None
        while self._jobs_by_tenant and self._spent_s < self._cpu_per_turn_s:
            tenant = next(iter(self._jobs_by_tenant))
            jobs = self._jobs_by_tenant.pop(tenant)
            job = jobs.popleft()
            if jobs:
                self._jobs_by_tenant[tenant] = jobs  # Adding the tenant again makes it the last in line.
            self._run_now(job)
