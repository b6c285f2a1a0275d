"""Controls when an answer's work gives way to other requests, and when a quiet stream shows that it is alive."""

import asyncio
import time
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Pacing:
    # A quiet stream gets a comment after one to two of these intervals. Proxies commonly close it after 30 or 60 s.
    keep_alive_s: float = 5.0
    # The choices of one request may work for this long before other requests get to run.
    time_slice_s: float = 0.005


class TimeSlicer:
    """A lock for tasks such as one request's choices. It yields to the event loop whenever they have used a slice."""

    def __init__(self, slice_s: float) -> None:
        self._slice_s = slice_s
        self._lock = asyncio.Lock()
        self._spent_s = 0.0
        self._entered_at = 0.0

    async def __aenter__(self) -> None:
        await self._lock.acquire()
        if self._spent_s >= self._slice_s:
            self._spent_s = 0.0
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                self._lock.release()
                raise
        self._entered_at = time.perf_counter()

    async def __aexit__(self, *_: object) -> None:
        self._spent_s += time.perf_counter() - self._entered_at
        self._lock.release()

    async def close(self) -> None:
        """Waits until the choice that holds the lock has released it, and lets no other choice take it."""
        await self._lock.acquire()
