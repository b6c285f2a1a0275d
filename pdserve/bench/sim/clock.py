"""Simulated time, and the events that are due in it."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = count()  # Events of the same moment run in the order in which they were added.

    def at(self, moment: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (moment, next(self._numbers), action, arguments))

    def run(self) -> None:
        events = self._events
        while events:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)

    def stop(self) -> None:
        self._events.clear()
