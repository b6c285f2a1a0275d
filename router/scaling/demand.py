"""What the load asks of the nodes, in nodes' worth of each phase, from the counters in their reports. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pdserve.common.settings import Role
from pdserve.common.steptime import MIN_STEP_TO_FLOOR, decode_budget_s
from pdserve.router.nodes.placement import MAX_SLACK_WAIT_S
from pdserve.router.nodes.view import NodeView

_LEAST_TOKENS_MOVED = 100_000  # The first loans also pay for connecting.
# Mixed nodes make few loans, so a path that was slow is forgotten in time, and tried again.
_MOVES_MEMORY_S = 3600.0
_KV_AIM = 0.9  # of a pool; the rest is headroom for growth


@dataclass(frozen=True)
class Demand:
    prefill_nodes: float  # that the prompts' arithmetic would keep busy
    decode_nodes: float  # the fewest that could make the answers within the gap, the pool and the batch
    decode_bound: str  # which of those three decides
    chunk_room: float  # the share of a step at the gap target that is left after the fixed costs of a step
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    backlog_s: float  # the arithmetic of the prompts that wait, in node-seconds
    waiting: int  # sequences and loans that have no blocks
    kv_share: float
    move_share: float  # the time to move a token's KV between nodes, against that to compute it; 0 if unknown
    chunk_nodes: float  # the part of `prefill_nodes` that falls on nodes that decode
    held_back_share: float  # of the time, for which a node that decodes had answers that it could not begin


class _FadingSums:
    """How far the nodes' counters have risen lately. A node counts from its second report on, so they come and go."""

    def __init__(self, columns: int, memory_s: float) -> None:
        self.sums = [0.0] * columns
        self.span_s = 0.0
        self._memory_s = memory_s
        self._counters: dict[str, Sequence[float]] = {}
        self._read_at: float | None = None

    def add(self, counters: dict[str, Sequence[float]], now: float) -> list[float]:
        elapsed_s = now - (now if self._read_at is None else self._read_at)
        before = self._counters
        self._read_at = now
        self._counters = counters
        fading = math.exp(-elapsed_s / self._memory_s)
        known = [(counters[name], before[name]) for name in counters if name in before]
        self.span_s = self.span_s * fading + elapsed_s
        self.sums = [
            max(0.0, total * fading + sum(new[column] - old[column] for new, old in known))
            for column, total in enumerate(self.sums)
        ]
        return self.sums


class Meter:
    def __init__(self, ttft_s: float, gap_s: float, memory_s: float) -> None:
        self._ttft_s = ttft_s
        self._gap_s = gap_s
        self._work = _FadingSums(4, memory_s)
        self._moves = _FadingSums(2, _MOVES_MEMORY_S)
        self._decoding = _FadingSums(2, memory_s)
        self._held_back_s = 0.0
        self._read_at: float | None = None

    def read(self, nodes: Sequence[NodeView], now: float) -> Demand | None:
        reports = [node.report for node in nodes]
        work = self._work.add({node.member.id: _work(node) for node in nodes}, now)
        tokens_moved, moving_s = self._moves.add({node.member.id: _moves(node) for node in nodes}, now)
        chunks_s, held_back_s = self._read_decoders(nodes, now)
        if not self._work.span_s or not any(r.step_floor_s for r in reports):
            return None
        prefill_nodes, prompt_tokens, output_tokens, keys = (total / self._work.span_s for total in work)

        floor_s = fmean(r.step_floor_s for r in reports)
        key_s = fmean(r.step_key_s for r in reports)
        overhead_s = fmean(r.step_overhead_s for r in reports)
        token_s = fmean(r.step_token_s for r in reports)
        pool_tokens = fmean(node.member.kv_blocks * node.member.fingerprint.block_size for node in nodes)
        overrun_s = fmean(node.overruns.usual_worst_s for node in decoding_nodes(nodes))
        # A target that no step can meet still needs an answer.
        step_s = max(decode_budget_s(self._gap_s, overrun_s), MIN_STEP_TO_FLOOR * floor_s)
        reserved_s = min(self._ttft_s, MAX_SLACK_WAIT_S)
        # A sequence makes a token in each step, so rates times the step are what the nodes hold at any moment.
        bounds = {
            "the gap": max(
                keys * key_s / (1 - floor_s / step_s),
                (keys * key_s + output_tokens * token_s) / (1 - min(overhead_s, floor_s) / step_s),
            ),
            # A prompt has its blocks on the node that will decode it while it waits for its KV.
            "KV memory": (keys * step_s + prompt_tokens * reserved_s) / (_KV_AIM * pool_tokens),
            "the batch size": output_tokens * step_s / max(1.0, fmean(r.max_num_seqs for r in reports)),
        }
        bound = max(bounds, key=bounds.__getitem__)
        return Demand(
            prefill_nodes=prefill_nodes,
            decode_nodes=bounds[bound],
            decode_bound=bound,
            chunk_room=1 - min(overhead_s, floor_s) / step_s,
            prompt_tokens_per_s=prompt_tokens,
            output_tokens_per_s=output_tokens,
            backlog_s=sum(r.backlog_tokens * r.step_token_s for r in reports),
            waiting=sum(r.waiting for r in reports),
            kv_share=sum(r.kv_blocks_in_use for r in reports) / sum(node.member.kv_blocks for node in nodes),
            move_share=moving_s / tokens_moved / token_s if tokens_moved >= _LEAST_TOKENS_MOVED else 0.0,
            chunk_nodes=chunks_s / self._decoding.span_s,
            held_back_share=held_back_s / self._decoding.span_s,
        )

    def start_from(self, other: "Meter") -> None:
        self._work.sums = other._work.sums
        self._work.span_s = other._work.span_s

    def _read_decoders(self, nodes: Sequence[NodeView], now: float) -> list[float]:
        """The time that the decoding nodes have lately spent on chunks, and the mean time with answers held back."""
        decoders = decoding_nodes(nodes)
        if decoders and self._read_at is not None:
            self._held_back_s += (now - self._read_at) * fmean(node.held_back > 0 for node in decoders)
        self._read_at = now
        counters: dict[str, Sequence[float]] = {node.member.id: (node.report.prefill_s, 0) for node in decoders}
        return self._decoding.add(counters | {"": (0, self._held_back_s)}, now)


def decoding_nodes(nodes: Sequence[NodeView]) -> Sequence[NodeView]:
    """With no other node, prefill nodes decode."""
    return [node for node in nodes if node.assignment.role is not Role.PREFILL] or nodes


def _work(node: NodeView) -> tuple[float, ...]:
    """With the backlog, the first two follow what arrives, and not just what the node gets through."""
    r = node.report
    backlog_tokens = r.backlog_tokens + r.unasked_tokens
    prefill_s = r.prefill_s + backlog_tokens * r.step_token_s
    return prefill_s, r.prompt_tokens_computed + backlog_tokens, r.decode_tokens, r.decode_keys


def _moves(node: NodeView) -> tuple[float, float]:
    """The tokens whose KV it has read, and the time that took."""
    paths = node.report.transfers.values()
    member = node.member
    tokens = sum(path.size_bytes / member.kv_block_bytes * member.fingerprint.block_size for path in paths)
    return tokens, sum(path.duration_s for path in paths)
