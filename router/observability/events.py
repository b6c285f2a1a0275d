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

_KEPT = 1000
_STORED = 200


class Kind(StrEnum):
    NODE = "node"  # it joined, left, or changed its state
    DEATH = "death"
    FALLBACK = "fallback"
    ROLE = "role"
    SCALE = "scale"
    PLAN = "plan"
    SLO = "slo"  # it has been missed for long, or is no longer


class Events:
    def __init__(self) -> None:
        self.recent: deque[Event] = deque(maxlen=_KEPT)

    def add(self, kind: Kind, message: str, *, warn: bool = False) -> None:
        self._append(Event(time.time(), kind, message), warn=warn or kind in (Kind.DEATH, Kind.FALLBACK))

    def in_order(self) -> list[Event]:
        """Those of earlier leaders may have come after this router's own."""
        return sorted(self.recent, key=lambda event: event.time)

    def adopt(self, event: Event) -> None:
        """For one that came from the leader, and may have come with its history too."""
        if event not in self.recent:
            self._append(event)

    async def share(self, membership: Membership, leads: Callable[[], bool]) -> None:
        """Starts from the events that a leader has stored, and stores the latest while this router leads."""
        inherited = False
        stored = None
        while True:
            with contextlib.suppress(RegistryError):
                if not inherited:
                    earlier = await membership.history() or History([])
                    own = [event for event in self.recent if event not in earlier.events]
                    self.recent = deque([*earlier.events, *own], _KEPT)
                    inherited = True
                if leads() and self.recent and (newest := self.recent[-1]) is not stored:
                    await membership.set_history(History(list(self.recent)[-_STORED:]))
                    stored = newest
            await asyncio.sleep(1)

    def _append(self, event: Event, *, warn: bool = False) -> None:
        log.log(logging.WARNING if warn else logging.INFO, "%s", event.message)
        self.recent.append(event)
