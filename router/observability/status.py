"""Describes the cluster for `pdctl status`."""

from collections import Counter
from typing import Any

import msgspec

from pdserve.common.registry.records import Wanted
from pdserve.common.settings import Role
from pdserve.router.nodes.versions import model_id, on_standby
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.pool_scaler import PoolScaler
from pdserve.router.scaling.scaler import Scaler
from pdserve.router.streams.dispatcher import Dispatcher
from pdserve.router.streams.milestones import Milestone
from pdserve.router.streams.stream import Phase

_FROM_MEMBER = ("id", "host", "pod", "pid", "address", "backend", "gpus", "model", "revision", "max_model_len")
_FROM_REPORT = (
    "running",
    "waiting",
    "kv_blocks_in_use",
    "kv_bytes_received",
    "prompt_tokens_computed",
    "media_items_encoded",
)
_MILESTONES = (Milestone.RESUMED, Milestone.MIGRATED, Milestone.PAUSED)


def describe_cluster(
    views: list[NodeView], dispatcher: Dispatcher, scaler: Scaler, worker_streams: Counter[str]
) -> dict[str, Any]:
    streams = count_streams(dispatcher) + worker_streams
    pools = scaler.pools()
    # Pools hold only proved nodes. The others are listed, but have no say in which fingerprint is the usual one.
    fingerprints = Counter(view.member.fingerprint for pool in pools for view in pool.views)
    usual_fingerprint = max(fingerprints, key=fingerprints.__getitem__, default=None)
    pinned_ids = {node_id for pool in pools if pool.wanted for node_id in pool.wanted.pinned}
    standby_reasons = on_standby(views)
    nodes = [
        {
            **_describe_node(view),
            "pool": scaler.pool_of(view.member),
            "pinned": view.member.id in pinned_ids,
            "differences": view.member.fingerprint.differences(usual_fingerprint) if usual_fingerprint else [],
            "streams": {phase.value: streams[_phase_key(view, phase)] for phase in Phase},
            "standby": standby_reasons.get(view.member.id, ""),
        }
        for view in views
    ]
    counts = {milestone.value: streams[milestone.value] for milestone in _MILESTONES}
    return {
        "nodes": sorted(nodes, key=lambda node: (node["role"] != "prefill", node["role"], node["id"])),
        "wanted": scaler.wanted_counts() or None,
        "pools": [_describe_pool(pool) for pool in pools],
        "slo": scaler.slo and {"ttft_s": scaler.slo.ttft_s, "gap_s": scaler.slo.itl_s},
        "router": {"leader": scaler.leader and scaler.leader.name, "streams": streams["streams"], **counts},
    }


def _describe_pool(pool: PoolScaler) -> dict[str, Any]:
    wanted = pool.wanted or Wanted(dict.fromkeys(Role, 0))
    members = [view.member for view in pool.views if not view.unreachable]
    return {
        "name": pool.name,
        "nodes": len(members),
        "gpus": sum(len(member.gpus) for member in members),
        "wanted": pool.counts,
        "pinned": wanted.frozen,
        "autoscale": wanted.autoscale and {"min": wanted.autoscale.min_nodes, "max": wanted.autoscale.max_nodes},
        "decision": msgspec.to_builtins(wanted.decision),
    }


def _describe_node(view: NodeView) -> dict[str, Any]:
    member = view.member
    return {
        **{name: getattr(member, name) for name in _FROM_MEMBER},
        "model_id": model_id(member),
        "tensor_parallel_size": member.tensor_parallel_size,
        "role": view.assignment.role,
        "reported_role": view.report.role,
        "state": view.state,
        "detail": view.detail,
        **{name: getattr(view.report, name) for name in _FROM_REPORT},
        "kv_blocks": member.kv_blocks,
        "kv_pool_bytes": member.kv_blocks * member.kv_block_bytes,
        "paths": dict(view.report.paths),
    }


def _phase_key(view: NodeView, phase: Phase) -> str:
    return f"{view.member.id} {phase.value}"


def count_streams(dispatcher: Dispatcher) -> Counter[str]:
    """Counts this process's streams: in all, by milestone, and by their phase at each node that they depend on."""
    counts = Counter({milestone.value: dispatcher.milestones[milestone] for milestone in _MILESTONES})
    counts["streams"] = len(dispatcher.streams)
    for stream in dispatcher.streams:
        if attempt := stream.attempt:
            phase = attempt.phase
            nodes = [attempt.link.view]
            if stream.successor:
                phase = Phase.MIGRATING
                nodes.append(stream.successor.link.view)
            elif phase in (Phase.PREFILLING, Phase.TRANSFERRING) and attempt.placement.prefiller:
                nodes.append(attempt.placement.prefiller)
            counts.update(_phase_key(node, phase) for node in nodes)
    return counts
