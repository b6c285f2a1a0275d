"""Adds the workers' counters and histograms to the first process's."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from pdserve.router.observability.metrics import Metrics


def count_metrics(metrics: Metrics) -> dict[str, float]:
    """A worker's share, by family, sample and labels."""
    # Every process sees the same nodes change, and one count of that is enough.
    of_nodes = {family.name for each in (metrics.role_changes, metrics.node_losses) for family in each.collect()}
    return {
        _name(family, sample.name, sample.labels): sample.value
        for family in metrics.registry.collect()
        if family.type in ("counter", "histogram") and family.name not in of_nodes
        for sample in family.samples
    }


class Summed(Collector):
    def __init__(self, own: CollectorRegistry, in_workers: Counter[str]) -> None:
        self._own = own
        self._in_workers = in_workers

    def collect(self) -> Iterator[Metric]:
        families = {family.name: family for family in self._own.collect()}
        left = dict(self._in_workers)
        for family in families.values():
            family.samples = [
                sample._replace(value=sample.value + left.pop(_name(family, sample.name, sample.labels), 0))
                for sample in family.samples
            ]
        for name, value in left.items():  # with labels that the first process has yet to use
            family_name, sample_name, labels = json.loads(name)
            families[family_name].add_sample(sample_name, labels, value)
        yield from families.values()


def _name(family: Metric, sample_name: str, labels: Mapping[str, str]) -> str:
    return json.dumps([family.name, sample_name, labels], sort_keys=True)
