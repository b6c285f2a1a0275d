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
    failure of a clean-up. A clean-up's failure that cannot be raised as well is logged.
    """
    cleanup_failures: list[Exception] = []
    is_stopping = False

    async def run(job: Job) -> Exception | None:
        # A failure that reached the task group would cancel the other jobs again, in the middle of their clean-ups.
        try:
            await job
        except Exception as failure:
            if not is_stopping:
                return failure
            cleanup_failures.append(failure)
        return None

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(job)) for job in jobs]
            try:
                ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                is_stopping = True
            for task in running:
                task.cancel()
        # Jobs that fail in the same turn of the event loop share a cause, so one of their failures is enough.
        for task in tasks:
            if task in ended and (failure := task.result()):
                raise failure
        if cleanup_failures:
            raise cleanup_failures.pop(0)
    finally:
        for cleanup_failure in cleanup_failures:
            log.error("a job failed while it was being stopped", exc_info=cleanup_failure)
