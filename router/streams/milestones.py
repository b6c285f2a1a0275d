"""The events in a stream's life that the router counts. The status and the metrics show the same counts."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector


class Milestone(StrEnum):
    ANSWERED = "answered"  # The stream has its first token.
    RESUMED = "resumed"
    MIGRATED = "migrated"
    PAUSED = "paused"
    ENDED = "ended"


class MilestoneMetrics(Collector):
    def __init__(self, counts: Counter[Milestone]) -> None:
        self._counts = counts

    def collect(self) -> Iterator[Metric]:
        resumed = self._counts[Milestone.RESUMED]
        migrated = self._counts[Milestone.MIGRATED]
        yield CounterMetricFamily("pdserve:resumes", "Streams sent on after their node was lost.", resumed)
        yield CounterMetricFamily("pdserve:migrations", "Streams moved with their KV.", migrated)
