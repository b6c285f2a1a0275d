"""The router's Prometheus metrics. They have vLLM's names where vLLM measures the same thing."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdserve.common.node_metrics import NodeMetrics
from pdserve.common.registry.records import NodeState
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.live.latency import Latencies
from pdserve.router.observability.token_metrics import ITL_BUCKETS_S, TokenMetrics

_BUCKETS_S = (0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.latencies = Latencies()
        self.ttft = self._histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.tokens = TokenMetrics()
        self.registry.register(self.tokens)
        self.tpot = self._histogram(
            "vllm:request_time_per_output_token_seconds", "A request's mean gap between tokens.", ITL_BUCKETS_S
        )
        self.e2e_latency = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self.phases = {
            "queue": self._histogram("vllm:request_queue_time_seconds", "Waiting for a node and for its blocks."),
            "prefill": self._histogram("vllm:request_prefill_time_seconds", "Waiting for the KV to be computed."),
            "transfer": self._histogram("pdserve:request_transfer_time_seconds", "Moving the prompt's KV."),
            "decode": self._histogram("vllm:request_decode_time_seconds", "From the first token to the last."),
        }
        self.prompt_tokens = self._counter("vllm:prompt_tokens", "Prompt tokens of answered requests.", "model_name")
        self.finished = self._counter("vllm:request_success", "Requests that ended.", "model_name", "finished_reason")
        self.failed = self._counter("pdserve:request_failures", "Requests that got a 429 or a 5xx.", "cause")
        self.role_changes = self._counter("pdserve:role_changes", "Role changes that this router saw.")
        self.decisions = self._counter("pdserve:planner_decisions", "The planner's decisions that this router saw.")
        self.node_losses = self._counter("pdserve:node_losses", "Nodes that this router lost without warning.")
        for cause in ("overloaded", "unavailable", "error"):  # A rate needs the zero before the first failure.
            self.failed.labels(cause)

    def watch(self, views: Callable[[], list[NodeView]]) -> None:
        """Adds the metrics of the nodes, which only the first process shows."""
        self.registry.register(
            NodeMetrics(lambda: [(view.member, view.report) for view in views() if not view.unreachable])
        )
        self.registry.register(_FleetMetrics(views))

    def _histogram(self, name: str, documentation: str, buckets: tuple[float, ...] = _BUCKETS_S) -> Any:
        return Histogram(name, documentation, ["model_name"], buckets=buckets, registry=self.registry)

    def _counter(self, name: str, documentation: str, *labels: str) -> Any:
        return Counter(name, documentation, labels, registry=self.registry)


class _FleetMetrics(Collector):
    def __init__(self, views: Callable[[], list[NodeView]]) -> None:
        self._views = views

    def collect(self) -> Iterator[Metric]:
        counts = collections.Counter((view.assignment.role, view.state) for view in self._views())
        nodes = GaugeMetricFamily("pdserve:nodes", "Nodes, as this router sees them.", labels=["role", "state"])
        for role in Role:
            for state in NodeState:
                nodes.add_metric([role, state], counts[role, state])
        yield nodes
        documentation = "How much later than planned a node's tokens reach this router."
        overruns = GaugeMetricFamily("pdserve:step_overrun_seconds", documentation, labels=["node"])
        for view in self._views():
            overruns.add_metric([view.member.id], view.overruns.usual_worst_s)
        yield overruns
