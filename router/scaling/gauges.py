"""The Prometheus gauges of the cluster's desired state, and of the figures behind the planner's last decision."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdserve.router.scaling.scaler import Scaler


class ScalingGauges(Collector):
    def __init__(self, scaler: Scaler) -> None:
        self._scaler = scaler

    def collect(self) -> Iterator[Metric]:
        scaler = self._scaler
        counts = GaugeMetricFamily("pdserve:wanted_nodes", "The wanted counts, if any are set.", labels=["role"])
        slo = GaugeMetricFamily("pdserve:slo_seconds", "The targets, if any are set.", labels=["target"])
        bounds = GaugeMetricFamily("pdserve:autoscale_nodes", "Autoscale's bounds.", labels=["pool", "bound"])
        figures = GaugeMetricFamily(
            "pdserve:planner_figure",
            "The measurements on which the planner based its last decision.",
            labels=["pool", "figure"],
        )
        for role, count in scaler.wanted_counts().items():
            counts.add_metric([role], count)
        if scaler.slo:
            slo.add_metric(["ttft"], scaler.slo.ttft_s)
            slo.add_metric(["itl"], scaler.slo.itl_s)
        for pool in scaler.pools():
            wanted = pool.wanted
            if wanted and wanted.autoscale:
                bounds.add_metric([pool.name, "min"], wanted.autoscale.min_nodes)
                bounds.add_metric([pool.name, "max"], wanted.autoscale.max_nodes)
            if wanted and wanted.decision:
                for name, value in wanted.decision.figures.items():
                    figures.add_metric([pool.name, name], value)
        yield from (counts, slo, bounds, figures)
        yield GaugeMetricFamily("pdserve:leader", "1 on the leading router.", scaler.leads)
