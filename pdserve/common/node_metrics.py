"""A node's Prometheus metrics. They come from its reports, so a router can show them as well as the node itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdserve.common.registry.records import Member
from pdserve.common.wire import node_pb2 as pb

Nodes = Callable[[], Iterable[tuple[Member, pb.Report]]]

_LABELS = ["model_name", "node"]


class _Node(NamedTuple):
    member: Member
    report: pb.Report

    @property
    def labels(self) -> list[str]:
        return [self.member.served_model_name, self.member.id]


class NodeMetrics(Collector):
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def collect(self) -> Iterator[Metric]:
        nodes = [_Node(member, report) for member, report in self._nodes()]
        yield from _load_metrics(nodes)
        yield from _work_metrics(nodes)
        yield from _speculation_metrics([node for node in nodes if node.report.accepted_drafts])
        yield from _transfer_metrics(nodes)
        info = GaugeMetricFamily(
            "pdserve:node_info", "Always 1. A label gives the node's role.", labels=[*_LABELS, "role"]
        )
        for node in nodes:
            info.add_metric([*node.labels, node.report.role], 1)
        yield info


def _load_metrics(nodes: list[_Node]) -> list[Metric]:
    running = _gauge("vllm:num_requests_running", "Sequences and loans that have their blocks.")
    waiting = _gauge("vllm:num_requests_waiting", "Sequences and loans that wait for blocks.")
    kv_usage = _gauge("vllm:kv_cache_usage_perc", "The share of the pool in use, 0 to 1.")
    backlog = _gauge("pdserve:backlog_tokens", "Prompt tokens that the node has yet to compute.")
    late_backlog = _gauge("pdserve:late_backlog_tokens", "Uncomputed tokens of prompts that miss the TTFT target.")
    for node in nodes:
        running.add_metric(node.labels, node.report.running)
        waiting.add_metric(node.labels, node.report.waiting)
        kv_usage.add_metric(node.labels, node.report.kv_blocks_in_use / node.member.kv_blocks)
        backlog.add_metric(node.labels, node.report.backlog_tokens)
        late_backlog.add_metric(node.labels, node.report.late_tokens)
    return [running, waiting, kv_usage, backlog, late_backlog]


def _work_metrics(nodes: list[_Node]) -> list[Metric]:
    preemptions = _counter("vllm:num_preemptions", "Sequences that gave up their blocks.")
    queries = _counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.")
    hits = _counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
    computed = _counter("pdserve:prompt_tokens_computed", "Prompt tokens that the node computed.")
    encoded = _counter("pdserve:media_items_encoded", "Images, tiles and groups of frames that the node encoded.")
    loan_failures = _counter("pdserve:loan_failures", "Loans that failed, so that the KV was computed.")
    for node in nodes:
        preemptions.add_metric(node.labels, node.report.preemptions)
        queries.add_metric(node.labels, node.report.cache_queried_tokens)
        hits.add_metric(node.labels, node.report.cache_hit_tokens)
        computed.add_metric(node.labels, node.report.prompt_tokens_computed)
        encoded.add_metric(node.labels, node.report.media_items_encoded)
        loan_failures.add_metric(node.labels, node.report.loan_failures)
    return [preemptions, queries, hits, computed, encoded, loan_failures]


def _speculation_metrics(nodes: list[_Node]) -> list[Metric]:
    drafts = _counter("vllm:spec_decode_num_drafts", "Times that a sequence had drafts checked.")
    draft_tokens = _counter("vllm:spec_decode_num_draft_tokens", "Draft tokens checked.")
    accepted = _counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were right.")
    accepted_by_position = _counter(
        "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted draft tokens, by draft position.", "position"
    )
    for node in nodes:
        drafts.add_metric(node.labels, node.report.drafts)
        draft_tokens.add_metric(node.labels, node.report.draft_tokens)
        accepted.add_metric(node.labels, sum(node.report.accepted_drafts))
        for position, count in enumerate(node.report.accepted_drafts):
            accepted_by_position.add_metric([*node.labels, str(position)], count)
    return [drafts, draft_tokens, accepted, accepted_by_position]


def _transfer_metrics(nodes: list[_Node]) -> list[Metric]:
    transfers = _counter("pdserve:kv_transfers", "Loans that were read and confirmed.", "path")
    size = _counter("pdserve:kv_transfer_bytes", "Bytes of KV transferred.", "path")
    duration = _counter("pdserve:kv_transfer_seconds", "The time spent transferring KV.", "path")
    for node in nodes:
        for path, totals in node.report.transfers.items():
            labels = [*node.labels, path]
            transfers.add_metric(labels, totals.loans)
            size.add_metric(labels, totals.size_bytes)
            duration.add_metric(labels, totals.duration_s)
    return [transfers, size, duration]


def _gauge(name: str, documentation: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, documentation, labels=_LABELS)


def _counter(name: str, documentation: str, *more_labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(name, documentation, labels=[*_LABELS, *more_labels])
