"""A node's Prometheus metrics. They come from its reports, so a router can show them as well as the node itself."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdserve.common.registry.records import Member
from pdserve.common.wire import node_pb2 as pb

Nodes = Callable[[], Iterable[tuple[Member, pb.Report]]]
Reading = Callable[[Member, pb.Report], float]

_LABELS = ["model_name", "node"]
_GAUGES: list[tuple[str, str, Reading]] = [
    ("vllm:num_requests_running", "Sequences and loans that have their blocks.", lambda _, r: r.running),
    ("vllm:num_requests_waiting", "Sequences and loans that wait for blocks.", lambda _, r: r.waiting),
    (
        "vllm:kv_cache_usage_perc",
        "The share of the pool in use, 0 to 1.",
        lambda m, r: r.kv_blocks_in_use / m.kv_blocks,
    ),
    ("pdserve:backlog_tokens", "Prompt tokens that the node has yet to compute.", lambda _, r: r.backlog_tokens),
    ("pdserve:late_backlog_tokens", "Those of prompts that miss the TTFT target.", lambda _, r: r.late_tokens),
]
_COUNTERS: list[tuple[str, str, Reading]] = [
    ("vllm:num_preemptions", "Sequences that gave up their blocks.", lambda _, r: r.preemptions),
    ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", lambda _, r: r.cache_queried_tokens),
    ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", lambda _, r: r.cache_hit_tokens),
    ("pdserve:prompt_tokens_computed", "Prompt tokens that the node computed.", lambda _, r: r.prompt_tokens_computed),
    ("pdserve:loan_failures", "Loans that failed, so that the KV was computed.", lambda _, r: r.loan_failures),
]
_OF_DRAFTS: list[tuple[str, str, Reading]] = [
    ("vllm:spec_decode_num_drafts", "Times that a sequence had drafts checked.", lambda _, r: r.drafts),
    ("vllm:spec_decode_num_draft_tokens", "Draft tokens checked.", lambda _, r: r.draft_tokens),
    ("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were right.", lambda _, r: sum(r.accepted_drafts)),
]
_BY_PATH = [
    ("pdserve:kv_transfers", "Loans that were read and confirmed.", "loans"),
    ("pdserve:kv_transfer_bytes", "Their bytes.", "size_bytes"),
    ("pdserve:kv_transfer_seconds", "The time that their bytes took to move.", "duration_s"),
]


class NodeMetrics(Collector):
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def collect(self) -> Iterator[Metric]:
        nodes = [([member.served_model_name, member.id], member, report) for member, report in self._nodes()]
        drafting = [node for node in nodes if node[2].accepted_drafts]
        tables = [(GaugeMetricFamily, _GAUGES, nodes), (CounterMetricFamily, _COUNTERS, nodes)]
        for kind, table, those in [*tables, (CounterMetricFamily, _OF_DRAFTS, drafting)]:
            for name, meaning, read in table:
                family = kind(name, meaning, labels=_LABELS)
                for labels, member, report in those:
                    family.add_metric(labels, read(member, report))
                yield family
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        meaning = "The same, by their place among the drafts."
        family = CounterMetricFamily(name, meaning, labels=[*_LABELS, "position"])
        for labels, _, report in drafting:
            for position, count in enumerate(report.accepted_drafts):
                family.add_metric([*labels, str(position)], count)
        yield family
        for name, meaning, field in _BY_PATH:
            family = CounterMetricFamily(name, meaning, labels=[*_LABELS, "path"])
            for labels, _, report in nodes:
                for path, totals in report.transfers.items():
                    family.add_metric([*labels, path], getattr(totals, field))
            yield family
        info = GaugeMetricFamily("pdserve:node_info", "1, with the node's role.", labels=[*_LABELS, "role"])
        for labels, _, report in nodes:
            info.add_metric([*labels, report.role], 1)
        yield info
