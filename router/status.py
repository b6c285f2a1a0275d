"""Describes the cluster for `pdctl status`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pdcluster.registry.records import Fingerprint
from router.dispatcher import Dispatcher
from router.scaling.scaler import Scaler
from router.stream import Milestone, Phase
from router.view import NodeView

_FROM_MEMBER = ("id", "host", "pod", "pid", "address", "backend", "gpus", "model", "revision", "max_model_len")
_FROM_REPORT = ("running", "waiting", "kv_blocks_in_use", "kv_bytes_received", "prompt_tokens_computed")
_MILESTONES = (Milestone.RESUMED, Milestone.MIGRATED, Milestone.PAUSED)


def describe_cluster(
    views: list[NodeView], dispatcher: Dispatcher, scaler: Scaler, in_workers: Mapping[str, int] = {}
) -> dict[str, Any]:
    fingerprints = Counter(view.member.fingerprint for view in views)
    streams = count_streams(dispatcher) + Counter(in_workers)
    nodes = [_describe_node(view, fingerprints.most_common(1)[0][0], streams) for view in views]
    counts = {name: streams[name] for name in ("streams", *(milestone.value for milestone in _MILESTONES))}
    return {
        "nodes": sorted(nodes, key=lambda node: (node["role"] != "prefill", node["role"], node["id"])),
        "wanted": scaler.wanted and scaler.wanted.counts,
        "router": {"leader": scaler.leader and scaler.leader.name, **counts},
    }


def _describe_node(view: NodeView, usual: Fingerprint, streams: Counter[str]) -> dict[str, Any]:
    return {
        **{name: getattr(view.member, name) for name in _FROM_MEMBER},
        "role": view.assignment.role,
        "reported_role": view.report.role,
        "state": view.state,
        "detail": view.detail,
        "differences": view.member.fingerprint.differences(usual),
        **{name: getattr(view.report, name) for name in _FROM_REPORT},
        "kv_blocks": view.member.kv_blocks,
        "kv_pool_bytes": view.member.kv_blocks * view.member.kv_block_bytes,
        "paths": dict(view.report.paths),
        "streams": {phase.value: streams[f"{view.member.id} {phase.value}"] for phase in Phase},
    }


def count_streams(dispatcher: Dispatcher) -> Counter[str]:
    """This process's streams: in all, by what has befallen them, and at each node that they depend on just now."""
    counts = Counter({milestone.value: dispatcher.milestones[milestone] for milestone in _MILESTONES})
    counts["streams"] = len(dispatcher.streams)
    for stream in dispatcher.streams:
        if attempt := stream.attempt:
            phase, nodes = attempt.phase, [attempt.link.view]
            if stream.successor:
                phase = Phase.MIGRATING
                nodes.append(stream.successor.link.view)
            elif phase in (Phase.PREFILLING, Phase.TRANSFERRING) and attempt.placement.prefiller:
                nodes.append(attempt.placement.prefiller)
            counts.update(f"{node.member.id} {phase.value}" for node in nodes)
    return counts
