"""Works out how many nodes the prompts and the answers need, from the counters in the nodes' reports.

This module does no I/O, and is given the time.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from pdserve.common.cache_shape import MARGIN_TOKENS, window_slack
from pdserve.common.settings import Role
from pdserve.common.steptime import MIN_STEP_TO_FLOOR, decode_budget_s
from pdserve.router.nodes.placement import MAX_SLACK_WAIT_S
from pdserve.router.nodes.view import NodeView

# The speed of KV transfers is trusted only after this many tokens, because the first loans also pay for connecting.
_MIN_TOKENS_MOVED = 100_000
# Mixed nodes make few loans, so a slow path must be forgotten after some time, or it would never be tried again.
_TRANSFERS_MEMORY_S = 3600.0
# Answers may fill this share of a KV pool. The rest is headroom for their growth.
MAX_KV_SHARE = 0.9


@dataclass(frozen=True)
class Demand:
    """Its numeric fields are also published as the figures of a decision."""

    prefill_nodes: float  # The nodes that the prompts' arithmetic would keep busy.
    decode_nodes: float  # The fewest nodes that could decode within the ITL target, the KV pool and the batch size.
    decode_bound: str  # Which of those three limits decides `decode_nodes`.
    chunk_room: float  # The share of a step's budget that is left after the step's fixed cost.
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    backlog_s: float  # The arithmetic of the waiting prompts, in node-seconds.
    waiting: int  # The sequences and loans that have no blocks yet.
    kv_share: float  # The share of all KV blocks that is in use.
    move_share: float  # The time to transfer a token's KV, over the time to compute it. It is 0 while unknown.
    chunk_nodes: float  # The part of `prefill_nodes` that falls on nodes that decode.
    held_back_share: float  # The share of the time for which a decoding node had answers that it could not begin.


class _DecayingSums:
    """Sums the increases of the nodes' counters, with exponential decay.

    A node counts from its second report on, so nodes may join and leave.
    """

    def __init__(self, num_counters: int, memory_s: float) -> None:
        self.sums = [0.0] * num_counters
        self.span_s = 0.0  # The elapsed time, with the same decay. A sum divided by it is a rate.
        self._memory_s = memory_s
        self._counters: Mapping[str, Sequence[float]] = {}
        self._read_at: float | None = None

    def add(self, counters: Mapping[str, Sequence[float]], now: float) -> list[float]:
        """Takes the present counters by node id, and returns the sums."""
        elapsed_s = 0.0 if self._read_at is None else now - self._read_at
        previous = self._counters
        self._read_at = now
        self._counters = counters
        decay = math.exp(-elapsed_s / self._memory_s)
        known_ids = [node_id for node_id in counters if node_id in previous]
        self.span_s = self.span_s * decay + elapsed_s
        sums = []
        for index, total in enumerate(self.sums):
            increase = sum(counters[node_id][index] - previous[node_id][index] for node_id in known_ids)
            sums.append(max(0.0, total * decay + increase))
        self.sums = sums
        return sums


class DemandMeter:
    """Measures the demand of about the last `memory_s` seconds."""

    def __init__(self, ttft_target_s: float, itl_target_s: float, memory_s: float) -> None:
        self._ttft_target_s = ttft_target_s
        self._itl_target_s = itl_target_s
        self._work = _DecayingSums(num_counters=4, memory_s=memory_s)
        self._transfers = _DecayingSums(num_counters=3, memory_s=_TRANSFERS_MEMORY_S)
        self._chunks = _DecayingSums(num_counters=1, memory_s=memory_s)
        self._held_back = _DecayingSums(num_counters=1, memory_s=memory_s)
        self._held_back_s = 0.0
        self._read_at: float | None = None

    def read(self, nodes: Sequence[NodeView], now: float) -> Demand | None:
        """Returns None until some time has passed and a node has reported its speed."""
        reports = [node.report for node in nodes]
        decoders = decoding_nodes(nodes)
        work = self._work.add({node.member.id: _work_counters(node) for node in nodes}, now)
        transfer_counters = {node.member.id: _transfer_counters(node) for node in nodes}
        tokens_moved, keys_moved, moving_s = self._transfers.add(transfer_counters, now)
        (chunks_s,) = self._chunks.add({node.member.id: [node.report.prefill_s] for node in decoders}, now)
        held_back_s = self._read_held_back_s(decoders, now)
        if not self._work.span_s or not any(report.step_floor_s for report in reports):
            return None
        prefill_nodes, prompt_tokens_per_s, output_tokens_per_s, keys_per_s = (
            total / self._work.span_s for total in work
        )

        floor_s = fmean(report.step_floor_s for report in reports)
        overhead_s = min(fmean(report.step_overhead_s for report in reports), floor_s)
        token_s = fmean(report.step_token_s for report in reports)
        key_s = fmean(report.step_key_s for report in reports)
        overrun_s = fmean(node.overruns.usual_worst_s for node in decoders)
        # If no step can meet the target, count with the shortest step that has room for a batch.
        step_s = max(decode_budget_s(self._itl_target_s, overrun_s), MIN_STEP_TO_FLOOR * floor_s)
        chunk_room = 1 - overhead_s / step_s

        # A step is bound either by reading the weights or by its arithmetic, and reads its KV on top of that.
        nodes_if_memory_bound = keys_per_s * key_s / (1 - floor_s / step_s)
        nodes_if_compute_bound = (keys_per_s * key_s + output_tokens_per_s * token_s) / chunk_room
        # A sequence gets one token a step, so a rate times the step's length is what the nodes hold at any moment.
        running_sequences = output_tokens_per_s * step_s
        # Memory is counted in keys, as `WorkCounter` defines them.
        running_keys = keys_per_s * step_s + running_sequences * fmean(map(_held_beyond_read, nodes))
        # While a prompt waits for its KV, it already holds the blocks for its loan on the node that will decode it.
        keys_per_token = keys_moved / tokens_moved if tokens_moved >= _MIN_TOKENS_MOVED else 1.0
        reserved_keys = prompt_tokens_per_s * min(self._ttft_target_s, MAX_SLACK_WAIT_S) * keys_per_token
        pool_keys = fmean(node.member.kv_blocks * node.member.fingerprint.block_size for node in nodes)
        max_num_seqs = max(1.0, fmean(report.max_num_seqs for report in reports))
        nodes_by_bound = {
            "the ITL target": max(nodes_if_memory_bound, nodes_if_compute_bound),
            "KV memory": (running_keys + reserved_keys) / (MAX_KV_SHARE * pool_keys),
            "the batch size": running_sequences / max_num_seqs,
        }
        decode_bound = max(nodes_by_bound, key=nodes_by_bound.__getitem__)
        return Demand(
            prefill_nodes=prefill_nodes,
            decode_nodes=nodes_by_bound[decode_bound],
            decode_bound=decode_bound,
            chunk_room=chunk_room,
            prompt_tokens_per_s=prompt_tokens_per_s,
            output_tokens_per_s=output_tokens_per_s,
            backlog_s=sum(report.backlog_tokens * report.step_token_s for report in reports),
            waiting=sum(report.waiting for report in reports),
            kv_share=sum(report.kv_blocks_in_use for report in reports) / sum(node.member.kv_blocks for node in nodes),
            move_share=moving_s / tokens_moved / token_s if tokens_moved >= _MIN_TOKENS_MOVED else 0.0,
            chunk_nodes=chunks_s / self._chunks.span_s,
            held_back_share=held_back_s / self._held_back.span_s,
        )

    def restart_from(self, other: "DemandMeter") -> None:
        """Replaces the load that this meter remembers with the other's."""
        self._work.sums = other._work.sums
        self._work.span_s = other._work.span_s

    def _read_held_back_s(self, decoders: Sequence[NodeView], now: float) -> float:
        """The recent time for which a decoding node held answers back, as a mean over those nodes."""
        if decoders and self._read_at is not None:
            self._held_back_s += (now - self._read_at) * fmean(node.held_back > 0 for node in decoders)
        self._read_at = now
        (recent_s,) = self._held_back.add({"all nodes": [self._held_back_s]}, now)
        return recent_s


def decoding_nodes(nodes: Sequence[NodeView]) -> Sequence[NodeView]:
    """The decode and mixed nodes. If there are none, the prefill nodes decode."""
    return [node for node in nodes if node.assignment.role is not Role.PREFILL] or nodes


def _work_counters(node: NodeView) -> tuple[float, float, float, float]:
    """The node's prefill time, prompt tokens, output tokens and keys read for them.

    The first two include the backlog, so that they follow what arrives and not just what the node gets through.
    """
    report = node.report
    backlog_tokens = report.backlog_tokens + report.unasked_tokens
    prefill_s = report.prefill_s + backlog_tokens * report.step_token_s
    prompt_tokens = report.prompt_tokens_computed + backlog_tokens
    return prefill_s, prompt_tokens, report.decode_tokens, report.decode_keys


def _held_beyond_read(node: NodeView) -> int:
    """The keys that a decode holds, less those that its step counts: a window has slack, and a state counts twice."""
    counter = node.counter
    return counter.window_blocks * window_slack(MARGIN_TOKENS) + counter.state_size - counter.state_keys


def _transfer_counters(node: NodeView) -> tuple[float, float, float]:
    """The tokens that the node's loans have spared it, the loans' size in keys, and the time that it read them for."""
    paths = node.report.transfers.values()
    member = node.member
    keys = sum(path.size_bytes / member.kv_block_bytes * member.fingerprint.block_size for path in paths)
    tokens = keys if member.cache_shape.resumes_anywhere else sum(path.tokens for path in paths)
    return tokens, keys, sum(path.duration_s for path in paths)
