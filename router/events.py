"""What has happened to the cluster lately, as this router saw it."""

import itertools
import logging
import time
from collections import deque
from dataclasses import dataclass
from enum import StrEnum

log = logging.getLogger(__name__)

_KEPT = 1000


class Kind(StrEnum):
    NODE = "node"  # it joined, left, or changed its state
    DEATH = "death"
    FALLBACK = "fallback"
    ROLE = "role"
    SCALE = "scale"


@dataclass(frozen=True)
class Event:
    number: int
    time: float  # since the epoch
    kind: Kind
    message: str


class Events:
    def __init__(self) -> None:
        self.recent: deque[Event] = deque(maxlen=_KEPT)
        self._numbers = itertools.count(1)

    def add(self, kind: Kind, message: str) -> None:
        log.log(logging.WARNING if kind in (Kind.DEATH, Kind.FALLBACK) else logging.INFO, "%s", message)
        self.recent.append(Event(next(self._numbers), time.time(), kind, message))
