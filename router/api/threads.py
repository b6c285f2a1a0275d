"""Keeps work that grows with a request's size off the event loop, which all streams share."""

from collections.abc import Callable
from typing import TypeVar

from pdserve.router.text.threads import FairThreads

T = TypeVar("T")

# Up to here, tokenizing holds the event loop for under a millisecond.
_MAX_INLINE_BYTES = 1024
_MAX_USUAL_BYTES = 2**19
_USUAL = FairThreads("text", threads=4, per_tenant=3)
# Huge requests wait for each other only. Tokenizing takes over a hundred times the text's size in memory.
_HUGE = FairThreads("huge-text", threads=1, per_tenant=1)


async def off_loop(work: Callable[[], T], size_bytes: int) -> T:
    if size_bytes <= _MAX_INLINE_BYTES:
        return work()
    return await (_USUAL if size_bytes <= _MAX_USUAL_BYTES else _HUGE).run(work)
