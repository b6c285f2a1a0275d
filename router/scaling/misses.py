"""Compares measured latencies with the SLO, and works out why a target is missed and what would help.

This module does no I/O, and is given the time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean
from typing import NamedTuple

from pdserve.common.settings import Role
from pdserve.common.steptime import ITL_AIM, MIN_STEP_TO_FLOOR
from pdserve.common.wording import counted
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.live.latency import MISSES_WINDOW_S, Misses
from pdserve.router.scaling.demand import Demand, DemandMeter, decoding_nodes

# A target counts as missed when more than this share of the requests miss it, and at least this many.
_MISSED_SHARE = 0.05
_MIN_MISSES = 3
_DEMAND_MEMORY_S = 10.0
# A miss is reported once it has lasted this long, and so is its end.
_REPORT_AFTER_S = 30.0
# A lasting miss is reported again after the first of these times if its remedy has changed, or else after the second.
_REPEAT_CHANGED_AFTER_S = 60.0
_REPEAT_AFTER_S = 600.0
# The decoding nodes are the cause if the answers need this share of them, or if they hold answers back for this share
# of the time.
_DECODE_FULL_SHARE = 0.9
_HELD_BACK_SHARE = 0.2
# Prompts count as queued if each node's backlog is over this share of the TTFT target.
_BACKLOG_SHARE = 0.2
# Chunks do the streams no harm while they take less than this share of the decoding nodes' time.
_HARMLESS_CHUNK_SHARE = 0.05
# With an overrun of this share of the ITL target, even steps without chunks miss the target.
_HOPELESS_OVERRUN_SHARE = 0.75


@dataclass(frozen=True)
class Slo:
    ttft_s: float
    itl_s: float  # The ITL target.


class Cause(Enum):
    PREFILL_FULL = auto()
    DECODE_FULL = auto()
    CHUNKS = auto()  # Prompts are computed beside streams, whose steps then have no time to spare.
    OTHER = auto()  # Neither other roles nor more nodes would help.


@dataclass(frozen=True)
class Miss:
    cause: Cause
    since: float
    symptom: str  # Which target is missed, and how often.
    reason: str
    remedy: str


class _Diagnosis(NamedTuple):
    cause: Cause
    reason: str
    remedy: str


class SloWatch:
    def __init__(self, slo: Slo) -> None:
        self.miss: Miss | None = None
        self._slo = slo
        self._meter = DemandMeter(slo.ttft_s, slo.itl_s, memory_s=_DEMAND_MEMORY_S)
        self._missed_at = -math.inf
        self._reported: Miss | None = None
        self._reported_at = -math.inf

    def look(self, nodes: Sequence[NodeView], misses: Misses, now: float) -> None:
        """Updates `miss`. Call it about once a second, with the ready nodes."""
        demand = self._meter.read(nodes, now)
        ttft_share = _missed_share(misses.late_first_tokens, misses.first_tokens)
        itl_share = _missed_share(misses.slow_answers, misses.answers)
        if demand is None or max(ttft_share, itl_share) <= _MISSED_SHARE:
            self.miss = None
            return
        if ttft_share > itl_share:
            symptom = f"{ttft_share:.0%} of first tokens missed the TTFT target of {self._slo.ttft_s * 1000:,g} ms"
            diagnosis = self._diagnose_ttft(demand, nodes)
        else:
            symptom = f"{itl_share:.0%} of answers missed the ITL target of {self._slo.itl_s * 1000:,g} ms"
            diagnosis = self._diagnose_itl(demand, nodes)
        self.miss = Miss(
            cause=diagnosis.cause,
            since=self.miss.since if self.miss else now,
            symptom=f"{symptom} in the last {MISSES_WINDOW_S:g} s",
            reason=diagnosis.reason,
            remedy=diagnosis.remedy,
        )
        self._missed_at = now

    def news(self, now: float, scaling: str) -> str | None:
        """Returns a message for operators, if one is due. `scaling` says what keeps the planner from helping."""
        miss = self.miss
        if miss is None:
            if self._reported and now - self._missed_at >= _REPORT_AFTER_S:
                self._reported = None
                return f"the SLO has not been missed for {_REPORT_AFTER_S:g} s"
            return None
        has_same_remedy = self._reported is not None and self._reported.remedy == miss.remedy
        repeat_after_s = _REPEAT_AFTER_S if has_same_remedy else _REPEAT_CHANGED_AFTER_S
        if now - miss.since < _REPORT_AFTER_S or now - self._reported_at < repeat_after_s:
            return None
        self._reported = miss
        self._reported_at = now
        outlook = "Neither other roles nor more nodes would" if miss.cause is Cause.OTHER else scaling
        return f"{miss.symptom}, because {miss.reason}. {miss.remedy} would help. {outlook}."

    def _diagnose_ttft(self, demand: Demand, nodes: Sequence[NodeView]) -> _Diagnosis:
        if demand.held_back_share > _HELD_BACK_SHARE:
            return _decode_is_full(demand, nodes)
        if demand.move_share > 1 and any(node.assignment.role is Role.PREFILL for node in nodes):
            reason = f"moving a prompt's KV takes {demand.move_share:.1f} times as long as computing it"
            remedy = "A faster path between the nodes, or making them all mixed,"
            # This cause makes the planner give up prefill nodes, which is what a slow path calls for.
            return _Diagnosis(Cause.DECODE_FULL, reason, remedy)
        has_backlog = demand.backlog_s > _BACKLOG_SHARE * self._slo.ttft_s * len(nodes)
        if has_backlog or demand.prefill_nodes > len(nodes) / 2:
            reason = (
                f"prompts queue: {demand.prompt_tokens_per_s:,.0f} tokens a second need {demand.prefill_nodes:.1f} "
                f"nodes and the answers {demand.decode_nodes:.1f}, of {len(nodes)}"
            )
            return _Diagnosis(Cause.PREFILL_FULL, reason, remedy="More nodes")
        max_tokens = self._slo.ttft_s / fmean(node.report.step_token_s for node in nodes)
        reason = (
            f"prompts are too long for it or come many at once: the nodes are mostly free, but each computes at most "
            f"{max_tokens:,.0f} tokens in that time"
        )
        return _Diagnosis(Cause.OTHER, reason, remedy="A higher --slo-ttft-ms, or faster nodes,")

    def _diagnose_itl(self, demand: Demand, nodes: Sequence[NodeView]) -> _Diagnosis:
        itl_target_s = self._slo.itl_s
        decoders = decoding_nodes(nodes)
        floor_s = min(node.step_floor_s for node in decoders)
        if MIN_STEP_TO_FLOOR * floor_s > ITL_AIM * itl_target_s:
            reason = f"even a step with no prompt in it takes {floor_s * 1000:,.1f} ms"
            return _Diagnosis(Cause.OTHER, reason, remedy="A higher --slo-itl-ms, or faster nodes,")
        if demand.held_back_share > _HELD_BACK_SHARE or demand.decode_nodes > _DECODE_FULL_SHARE * len(decoders):
            return _decode_is_full(demand, nodes)
        worst_node = max(decoders, key=lambda node: node.overruns.usual_worst_s)
        overrun_s = worst_node.overruns.usual_worst_s
        delay = f"tokens from {worst_node.name} come up to {overrun_s * 1000:,.0f} ms later than planned"
        has_many_chunks = demand.chunk_nodes > _HARMLESS_CHUNK_SHARE * len(decoders)
        if has_many_chunks and overrun_s < _HOPELESS_OVERRUN_SHARE * itl_target_s:
            reason = f"prompts lengthen the steps of nodes that decode, and {delay}"
            return _Diagnosis(Cause.CHUNKS, reason, remedy="More prefill nodes")
        reason = f"the nodes have room, but their hosts, the router or the network stall: {delay}, and at times more"
        return _Diagnosis(Cause.OTHER, reason, remedy="Free cores for the nodes and routers, or a higher --slo-itl-ms,")


def _decode_is_full(demand: Demand, nodes: Sequence[NodeView]) -> _Diagnosis:
    reason = (
        f"decoding is at the limit that {demand.decode_bound} sets, with {demand.output_tokens_per_s:,.0f} tokens a "
        f"second on {counted(len(decoding_nodes(nodes)), 'node')}"
    )
    return _Diagnosis(Cause.DECODE_FULL, reason, remedy="More nodes that decode")


def _missed_share(missed: int, total: int) -> float:
    return missed / total if missed >= _MIN_MISSES else 0.0
