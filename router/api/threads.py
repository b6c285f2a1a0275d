"""Keeps work that grows with a request's size off the event loop, which all streams share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Up to here, tokenizing holds the event loop for under a millisecond.
_MAX_INLINE_BYTES = 1024
_MAX_USUAL_BYTES = 2**20
_USUAL = ThreadPoolExecutor(4, thread_name_prefix="text")
# Huge requests wait for each other only. Tokenizing takes over a hundred times the text's size in memory.
_HUGE = ThreadPoolExecutor(1, thread_name_prefix="huge-text")


async def off_loop(work: Callable[[], T], size_bytes: int) -> T:
    if size_bytes <= _MAX_INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_USUAL if size_bytes <= _MAX_USUAL_BYTES else _HUGE, work)
