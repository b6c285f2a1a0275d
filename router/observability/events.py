"""What has happened to the cluster lately, as this router saw it."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from enum import StrEnum

from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Event, History
from pdserve.common.registry.store import RegistryError

log = logging.getLogger(__name__)

_MAX_EVENTS = 1000
_MAX_STORED_EVENTS = 200
_STORE_INTERVAL_S = 1.0


class EventKind(StrEnum):
    NODE = "node"  # A node joined, left, or changed its state.
    DEATH = "death"
    FALLBACK = "fallback"
    ROLE = "role"
    SCALE = "scale"
    PLAN = "plan"
    SLO = "slo"  # The SLO has been missed for long, or is met again.


class Events:
    def __init__(self) -> None:
        self.recent: deque[Event] = deque(maxlen=_MAX_EVENTS)

    def add(self, kind: EventKind, message: str, *, warn: bool = False) -> None:
        event = Event(time=time.time(), kind=kind, message=message)
        self._append(event, warn=warn or kind in (EventKind.DEATH, EventKind.FALLBACK))

    def in_order(self) -> list[Event]:
        """Sorts the events by time, since those of a leader may have arrived after later ones of this router's own."""
        return sorted(self.recent, key=lambda event: event.time)

    def adopt(self, event: Event) -> None:
        """Adds an event that came from the leader, unless it has already come with the leader's history."""
        if event not in self.recent:
            self._append(event)

    async def share(self, membership: Membership, leads: Callable[[], bool]) -> None:
        """Starts from the events that a leader has stored, and stores the latest while this router leads."""
        has_history = False
        last_stored = None
        while True:
            with contextlib.suppress(RegistryError):
                if not has_history:
                    history = await membership.history() or History([])
                    own = [event for event in self.recent if event not in history.events]
                    self.recent = deque([*history.events, *own], maxlen=_MAX_EVENTS)
                    has_history = True
                newest = self.recent[-1] if self.recent else None
                if leads() and newest is not last_stored:
                    await membership.set_history(History(list(self.recent)[-_MAX_STORED_EVENTS:]))
                    last_stored = newest
            await asyncio.sleep(_STORE_INTERVAL_S)

    def _append(self, event: Event, *, warn: bool = False) -> None:
        log.log(logging.WARNING if warn else logging.INFO, "%s", event.message)
        self.recent.append(event)
