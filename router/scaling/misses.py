"""Holds measured latencies against the SLO, and works out why a target is missed and what would help. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean

from pdserve.common.settings import Role
from pdserve.common.steptime import GAP_AIM, MIN_STEP_TO_FLOOR
from pdserve.common.wording import counted
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.live.latency import MISSES_WINDOW_S, Misses
from pdserve.router.scaling.demand import Demand, Meter, decoding_nodes

# A target counts as missed when more than this share of requests miss it, and no fewer than this many.
_MISSED_SHARE = 0.05
_MIN_MISSES = 3
_DEMAND_MEMORY_S = 10.0
_LONG_S = 30.0  # A miss is told when it has lasted this long, and so is its end.
_RETELL_CAUSE_S = 60.0
_RETELL_S = 600.0
_FULL = 0.9  # the share of the decoding nodes' room at which they are the cause
_OFTEN = 0.2  # a share of the time
_CHUNK_SHARE = 0.05  # of the decoding nodes' time; less prefill than this does their streams no harm
# With an overrun of this share of the ITL target, even steps without chunks miss it.
_HOPELESS_OVERRUN = 0.75


@dataclass(frozen=True)
class Slo:
    ttft_s: float
    gap_s: float


class Cause(Enum):
    PREFILL_FULL = auto()
    DECODE_FULL = auto()
    CHUNKS = auto()  # prompts are computed beside streams, whose steps then have no time to spare
    OTHER = auto()  # Neither roles nor more nodes would help.


@dataclass(frozen=True)
class Miss:
    cause: Cause
    since: float
    symptom: str  # names the target
    reason: str
    remedy: str


class SloWatch:
    def __init__(self, slo: Slo) -> None:
        self.miss: Miss | None = None
        self._slo = slo
        self._meter = Meter(slo.ttft_s, slo.gap_s, _DEMAND_MEMORY_S)
        self._missed_at = -math.inf
        self._told: Miss | None = None
        self._told_at = -math.inf

    def look(self, nodes: Sequence[NodeView], misses: Misses, now: float) -> None:
        """Call it about once a second, with the ready nodes."""
        demand = self._meter.read(nodes, now)
        ttft_share = _share(misses.late_first_tokens, misses.first_tokens)
        itl_share = _share(misses.slow_answers, misses.answers)
        if demand is None or max(ttft_share, itl_share) <= _MISSED_SHARE:
            self.miss = None
            return
        if ttft_share > itl_share:
            target = f"{ttft_share:.0%} of first tokens missed the TTFT target of {self._slo.ttft_s * 1000:,g} ms"
            cause, reason, remedy = self._why_late(demand, nodes)
        else:
            target = f"{itl_share:.0%} of answers missed the ITL target of {self._slo.gap_s * 1000:,g} ms"
            cause, reason, remedy = self._why_slow(demand, nodes)
        since = self.miss.since if self.miss else now
        self.miss = Miss(cause, since, f"{target} in the last {MISSES_WINDOW_S:g} s", reason, remedy)
        self._missed_at = now

    def news(self, now: float, scaling: str) -> str | None:
        """A message for operators, if one is due. `scaling` says what stands in the way of other counts."""
        miss = self.miss
        if miss is None:
            if self._told and now - self._missed_at >= _LONG_S:
                self._told = None
                return f"the SLO has not been missed for {_LONG_S:g} s"
            return None
        is_same = self._told is not None and self._told.remedy == miss.remedy
        if now - miss.since < _LONG_S or now - self._told_at < (_RETELL_S if is_same else _RETELL_CAUSE_S):
            return None
        self._told = miss
        self._told_at = now
        outlook = "Neither other roles nor more nodes would" if miss.cause is Cause.OTHER else scaling
        return f"{miss.symptom}, because {miss.reason}. {miss.remedy} would help. {outlook}."

    def _why_late(self, demand: Demand, nodes: Sequence[NodeView]) -> tuple[Cause, str, str]:
        if demand.held_back_share > _OFTEN:
            return _decode_is_full(demand, nodes)
        if demand.move_share > 1:
            reason = f"moving a prompt's KV takes {demand.move_share:.1f} times as long as computing it"
            if any(node.assignment.role is Role.PREFILL for node in nodes):
                return Cause.DECODE_FULL, reason, "A faster path between the nodes, or making them all mixed,"
        if demand.backlog_s > _OFTEN * self._slo.ttft_s * len(nodes) or demand.prefill_nodes > len(nodes) / 2:
            reason = (
                f"prompts queue: {demand.prompt_tokens_per_s:,.0f} tokens a second need {demand.prefill_nodes:.1f} "
                f"nodes and the answers {demand.decode_nodes:.1f}, of {len(nodes)}"
            )
            return Cause.PREFILL_FULL, reason, "More nodes"
        tokens = self._slo.ttft_s / fmean(node.report.step_token_s for node in nodes)
        reason = (
            f"prompts are too long for it or come many at once: the nodes are mostly free, but each computes at most "
            f"{tokens:,.0f} tokens in that time"
        )
        return Cause.OTHER, reason, "A higher --slo-ttft-ms, or faster nodes,"

    def _why_slow(self, demand: Demand, nodes: Sequence[NodeView]) -> tuple[Cause, str, str]:
        gap_s = self._slo.gap_s
        decoders = decoding_nodes(nodes)
        is_full = demand.held_back_share > _OFTEN or demand.decode_nodes > _FULL * len(decoders)
        floor_s = min(node.step_floor_s for node in decoders)
        if MIN_STEP_TO_FLOOR * floor_s > GAP_AIM * gap_s:
            reason = f"even a step with no prompt in it takes {floor_s * 1000:,.1f} ms"
            return Cause.OTHER, reason, "A higher --slo-itl-ms, or faster nodes,"
        if is_full:
            return _decode_is_full(demand, nodes)
        worst = max(decoders, key=lambda node: node.overruns.usual_worst_s)
        overrun_s = worst.overruns.usual_worst_s
        delay = f"tokens from {worst.name} come up to {overrun_s * 1000:,.0f} ms later than planned"
        if demand.chunk_nodes > _CHUNK_SHARE * len(decoders) and overrun_s < _HOPELESS_OVERRUN * gap_s:
            return Cause.CHUNKS, f"prompts lengthen the steps of nodes that decode, and {delay}", "More prefill nodes"
        reason = f"the nodes have room, but their hosts, the router or the network stall: {delay}, and at times more"
        return Cause.OTHER, reason, "Free cores for the nodes and routers, or a higher --slo-itl-ms,"


def _decode_is_full(demand: Demand, nodes: Sequence[NodeView]) -> tuple[Cause, str, str]:
    reason = (
        f"decoding is at the limit that {demand.decode_bound} sets, with {demand.output_tokens_per_s:,.0f} tokens a "
        f"second on {counted(len(decoding_nodes(nodes)), 'node')}"
    )
    return Cause.DECODE_FULL, reason, "More nodes that decode"


def _share(missed: int, total: int) -> float:
    return missed / total if missed >= _MIN_MISSES else 0.0
