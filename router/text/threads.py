"""Runs work that grows with a request's size in threads, off the event loop that all streams share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

# The tenant of the request that the current task serves.
current_tenant: ContextVar[int] = ContextVar("current_tenant", default=0)


class FairThreadPool:
    """A thread pool that no single tenant can fill.

    A tenant has at most `per_tenant` jobs in the pool and its queue. Its other jobs wait outside, and delay nobody.
    """

    def __init__(self, name: str, *, threads: int, per_tenant: int) -> None:
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix=name)
        self._per_tenant = per_tenant
        # A tenant's semaphore lives only as long as the tenant has jobs.
        self._semaphores: WeakValueDictionary[int, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, work: Callable[[], T]) -> T:
        semaphore = self._semaphores.setdefault(current_tenant.get(), asyncio.Semaphore(self._per_tenant))
        await semaphore.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._executor, work)

        def on_done(_: object) -> None:
            semaphore.release()
            # If the caller has left, nobody else retrieves the exception, and asyncio would log it.
            running.exception()

        running.add_done_callback(on_done)
        # A thread cannot be stopped, so the job keeps its semaphore even if the client leaves.
        return await asyncio.shield(running)


# Tokenizing this much text holds the event loop for less than a millisecond.
_MAX_INLINE_BYTES = 1024
_MAX_ORDINARY_BYTES = 2**19
_ORDINARY_POOL = FairThreadPool("text", threads=4, per_tenant=3)
# Tokenizing takes over a hundred times the text's size in memory, so huge requests run one at a time. They wait only
# for each other.
_HUGE_POOL = FairThreadPool("huge-text", threads=1, per_tenant=1)


async def run_off_loop(work: Callable[[], T], size_bytes: int) -> T:
    """Runs `work`, which costs about as much as tokenizing `size_bytes` of text. Tiny work runs inline."""
    if size_bytes <= _MAX_INLINE_BYTES:
        return work()
    pool = _ORDINARY_POOL if size_bytes <= _MAX_ORDINARY_BYTES else _HUGE_POOL
    return await pool.run(work)
