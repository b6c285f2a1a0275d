"""Lets the choices of one request work one at a time, and lets the event loop turn when they have held it for long."""

import asyncio
import time

_SLICE_S = 0.005


class Turns:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._spent_s = 0.0
        self._began = 0.0

    async def __aenter__(self) -> None:
        await self._lock.acquire()
        if self._spent_s >= _SLICE_S:
            self._spent_s = 0.0
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                self._lock.release()
                raise
        self._began = time.perf_counter()

    async def end(self) -> None:
        """Waits for the turn in progress, and lets no other begin."""
        await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._spent_s += time.perf_counter() - self._began
        self._lock.release()
