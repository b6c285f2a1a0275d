"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._tickets = count()

    def at(self, moment: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._due, (moment, next(self._tickets), action, arguments))

    def run(self) -> None:
        due = self._due
        while due:
            self.now, _, action, arguments = heapq.heappop(due)
            action(*arguments)

    def stop(self) -> None:
        self._due.clear()
