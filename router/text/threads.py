"""A pool of threads that no one key can fill."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

current_tenant: ContextVar[int] = ContextVar("current_tenant", default=0)  # that of the request being served


class FairThreads:
    """A tenant has at most `per_tenant` jobs in the pool or its queue. Its others wait apart, behind nobody else's."""

    def __init__(self, name: str, *, threads: int, per_tenant: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._per_tenant = per_tenant
        self._places: WeakValueDictionary[int, asyncio.Semaphore] = WeakValueDictionary()  # of the tenants with jobs

    async def run(self, work: Callable[[], T]) -> T:
        places = self._places.setdefault(current_tenant.get(), asyncio.Semaphore(self._per_tenant))
        await places.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._pool, work)

        def leave(_: object) -> None:
            places.release()
            running.exception()  # A caller that has left has no use for it, and asyncio would log it.

        running.add_done_callback(leave)
        # A thread cannot be stopped, so its place stays taken when the client leaves.
        return await asyncio.shield(running)
