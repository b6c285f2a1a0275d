"""Spreads a burst of small jobs over several turns of the event loop, so that other streams go on between them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

Job = Callable[[], None]

_CPU_PER_TURN_S = 0.005


class Backlog:
    """A job runs at once while this turn has time left. Otherwise it waits, and the tenants that wait take turns."""

    def __init__(self) -> None:
        self._waiting: dict[int, deque[Job]] = {}  # by tenant
        self._spent_s = 0.0
        self._next_turn: asyncio.Handle | None = None

    def run(self, tenant: int, job: Job) -> None:
        """`job` must not raise."""
        if self._waiting or self._spent_s >= _CPU_PER_TURN_S:
            self._waiting.setdefault(tenant, deque()).append(job)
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
        while self._waiting and self._spent_s < _CPU_PER_TURN_S:
            tenant = next(iter(self._waiting))
            jobs = self._waiting.pop(tenant)
            job = jobs.popleft()
            if jobs:
                self._waiting[tenant] = jobs  # now the last in line
            self._run_now(job)
