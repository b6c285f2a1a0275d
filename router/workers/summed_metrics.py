"""Adds the workers' counters and histograms to those of the first process."""

import json
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from pdserve.router.observability.metrics import Metrics


def count_metrics(metrics: Metrics) -> dict[str, float]:
    """Returns a worker's share of each series, by a key that names its family, sample and labels."""
    # Every process sees the same changes of the nodes, so only the first process's count of them is shown.
    node_families = {
        family.name for counter in (metrics.role_changes, metrics.node_losses) for family in counter.collect()
    }
    return {
        _series_key(family, sample.name, sample.labels): sample.value
        for family in metrics.registry.collect()
        if family.type in ("counter", "histogram") and family.name not in node_families
        for sample in family.samples
    }


class SummedMetrics(Collector):
    def __init__(self, registry: CollectorRegistry, worker_sums: Mapping[str, float]) -> None:
        self._registry = registry
        self._worker_sums = worker_sums

    def collect(self) -> Iterator[Metric]:
        families = {family.name: family for family in self._registry.collect()}
        remaining = dict(self._worker_sums)
        for family in families.values():
            for index, sample in enumerate(family.samples):
                in_workers = remaining.pop(_series_key(family, sample.name, sample.labels), 0)
                family.samples[index] = sample._replace(value=sample.value + in_workers)
        # The remaining series have labels that the first process has not used yet.
        for key, value in remaining.items():
            family_name, sample_name, labels = json.loads(key)
            families[family_name].add_sample(sample_name, labels, value)
        yield from families.values()


def _series_key(family: Metric, sample_name: str, labels: Mapping[str, str]) -> str:
    return json.dumps([family.name, sample_name, labels], sort_keys=True)
