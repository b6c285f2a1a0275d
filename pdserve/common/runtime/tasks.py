"""Runs several jobs side by side for as long as all of them go on."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

log = logging.getLogger(__name__)

Job = Coroutine[Any, Any, object]


async def first_of(*jobs: Job) -> None:
    """Runs the jobs until one ends, then cancels the others and waits for their clean-ups.

    Callers catch single exceptions, so the first failure is raised as itself and not in a group. That may be the
    failure of a clean-up. A failure that cannot be raised, such as one beside a cancellation, is logged.
    """
    job_failures: list[Exception] = []
    cleanup_failures: list[Exception] = []
    is_stopping = False

    async def run(job: Job) -> None:
        # A failure that reached the task group would cancel the other jobs again, in the middle of their clean-ups.
        try:
            await job
        except Exception as failure:
            failures = cleanup_failures if is_stopping else job_failures
            failures.append(failure)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(job)) for job in jobs]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                is_stopping = True
                for task in tasks:
                    task.cancel()
                # The group would ignore a further cancellation. This passes it on to a clean-up that is stuck.
                await asyncio.gather(*tasks, return_exceptions=True)
        # Jobs that fail in the same turn of the event loop share a cause, so one of their failures is enough.
        del job_failures[1:]
        if failures := job_failures or cleanup_failures:
            raise failures.pop(0)
    finally:
        for unraised in job_failures + cleanup_failures:
            log.error("a job failed while it was being stopped", exc_info=unraised)
