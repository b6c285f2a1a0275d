"""Decides how many nodes each role should have, from what the nodes report. It does no I/O, and is given the time.

The planner normally goes by the last half minute, and waits until a conclusion has held for a while. Only when
requests queue does it act on the last few seconds.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import NamedTuple

from pdserve.common.counts import Counts, format_counts
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.bursts import Bursts
from pdserve.router.scaling.demand import MAX_KV_SHARE, Demand, DemandMeter, decoding_nodes
from pdserve.router.scaling.misses import Cause, Miss, Slo

# How far back the demand is measured while requests queue, and how long a conclusion must then hold.
_URGENT_MEMORY_S = 2.0
_URGENT_WAIT_S = 1.0
# A queue is urgent if a new prompt would wait for more than this share of the TTFT target.
_URGENT_QUEUE_SHARE = 0.25
# Nodes count as full if they hold answers back for more than this share of the time.
_HELD_BACK_SHARE = 0.3

# A backlog counts as the rate that would clear it in this time.
_DRAIN_S = 5.0
# Decode nodes take the prompts that prefill nodes cannot, but no prefill node takes a stream. Too few prefill nodes is
# therefore the safer error, and answers weigh more than prompts.
_ANSWER_WEIGHT = 1.5
# Measured misses move that weight by this factor a second, within these bounds. It then fades back.
_WEIGHT_STEP = 1.03
_MIN_WEIGHT = 0.5
_MAX_WEIGHT = 4.0
_WEIGHT_MEMORY_S = 300.0
# One prefill node too few costs a percent or two of goodput, and one too many can cost a fifth. So a move leaves the
# answers _DECODE_MARGIN times the nodes that they need. Below _MIN_DECODE_MARGIN, a prefill node is taken back.
_DECODE_MARGIN = 1.5
_MIN_DECODE_MARGIN = 1.3
# After the planner has taken a prefill node back, it adds none for this long.
_COOLDOWN_S = 20.0
# The split stays as it is while the ideal one is within this many nodes, or within this share of all nodes.
_DEAD_BAND_NODES = 0.85
_DEAD_BAND_SHARE = 0.06
# If every prompt goes to a prefill node, a move must relieve the busier role by this share.
_MIN_GAIN = 0.08
# With this share of a step free for chunks, a mixed node prefills as well as a prefill node.
_AMPLE_CHUNK_ROOM = 0.98
_MAX_LINK_UTILIZATION = 0.8
# Below this utilization, the load says nothing about the split.
_IDLE_UTILIZATION = 0.03

_TARGET_UTILIZATION = 0.75
# Bursts are recorded from a demand with next to no memory.
_INSTANT_MEMORY_S = 0.1
# A miss that the model of the load does not explain adds a node, once it has lasted this much longer than a start.
_MISS_WAIT_S = 25.0
_MAX_STARTUP_S = 600.0
# For the total, a backlog counts as the rate that would clear it in this time. New nodes cannot help sooner.
_DRAIN_BY_GROWTH_S = 60.0


@dataclass(frozen=True)
class Timings:
    """How long the planner takes to follow a load under which no request queues."""

    calm_memory_s: float = 30.0  # How far back the demand is measured.
    calm_wait_s: float = 10.0  # How long a conclusion must hold.
    shrink_wait_s: float = 120.0  # The total shrinks only to the largest need of this long a time.
    max_burst_memory_s: float = 3600.0  # No burst is remembered for longer.


DEFAULT_TIMINGS = Timings()


@dataclass(frozen=True)
class Decision:
    counts: Counts
    reason: str
    figures: dict[str, float]


@dataclass(frozen=True)
class Others:
    """The other pools. They share the load, but have planners of their own."""

    nodes: Sequence[NodeView]  # Their ready nodes.
    counts: Counter[Role]  # The counts that they are heading for, so that two pools do not both answer one need.


NO_OTHERS = Others((), Counter())


class _Split(NamedTuple):
    prefill: int  # How many nodes of all pools should prefill.
    reason: str  # It is empty if the load gives no reason for any split.


class _Need(NamedTuple):
    nodes: float  # How many nodes all pools should have.
    reason: str  # It is empty if the present load decides.


class _PastNeed(NamedTuple):
    at: float
    nodes: float


class _Direction(NamedTuple):
    """Whether the prefill count and the pool's size each go up, go down or stay."""

    prefill: int
    size: int


class Planner:
    """`strict` says that every prompt goes to a prefill node, however busy that is."""

    def __init__(self, slo: Slo, minimums: Counts, *, strict: bool = False, timings: Timings = DEFAULT_TIMINGS) -> None:
        self.minimums = minimums
        self._timings = timings
        self._slo = slo
        self._strict = strict
        # With `strict`, decode nodes take no prompts, so prefill nodes must clear a backlog within the TTFT target.
        self._drain_s = min(slo.ttft_s / 2, _DRAIN_S) if strict else _DRAIN_S
        self._calm_meter = DemandMeter(slo.ttft_s, slo.itl_s, memory_s=timings.calm_memory_s)
        self._urgent_meter = DemandMeter(slo.ttft_s, slo.itl_s, memory_s=_URGENT_MEMORY_S)
        self._instant_meter = DemandMeter(slo.ttft_s, slo.itl_s, memory_s=_INSTANT_MEMORY_S)
        self._sizer = _Sizer(timings)
        self._answer_weight = _ANSWER_WEIGHT
        self._took_back_at = -math.inf  # When it last lowered the number of prefill nodes.
        self._pending: _Direction | None = None  # The change that it is waiting to make.
        self._pending_since = 0.0

    def decide(
        self,
        nodes: list[NodeView],
        counts: Counts,
        now: float,
        total: range | None = None,
        others: Others = NO_OTHERS,
        miss: Miss | None = None,
    ) -> Decision | None:
        """Returns new counts for this pool, or None to keep `counts`.

        Call it about once a second, with the pool's ready nodes. With autoscale, `total` has the allowed sizes.
        """
        all_nodes = [*nodes, *others.nodes]
        calm = self._calm_meter.read(all_nodes, now)
        urgent = self._urgent_meter.read(all_nodes, now)
        instant = self._instant_meter.read(all_nodes, now)
        if calm is None or urgent is None or instant is None or not nodes:
            return None
        self._adjust_answer_weight(miss)
        urgency = self._urgency(urgent, all_nodes)
        demand = urgent if urgency else calm

        other_size = others.counts.total()
        old_size = sum(counts.values())
        size = old_size
        size_reason = ""
        if total:
            need = self._sizer.need(demand, instant, all_nodes, size=old_size + other_size, miss=miss, now=now)
            wanted_size = self._sizer.pool_size(need.nodes, size=old_size, other_size=other_size, now=now)
            wanted_size = max(wanted_size, sum(self.minimums.values()))
            size = next((allowed for allowed in total if allowed >= wanted_size), total[-1])
            size_reason = need.reason

        other_prefill = others.counts[Role.PREFILL]
        old_prefill = counts[Role.PREFILL] + other_prefill
        peak_answers = max(calm.decode_nodes, urgent.decode_nodes)
        split = self._split(demand, peak_answers, size=size + other_size, present=old_prefill)
        prefill = split.prefill
        if not self._strict and now - self._took_back_at < _COOLDOWN_S:
            prefill = min(prefill, old_prefill)
        wanted = self._counts_for(size, prefill - other_prefill, lenders_elsewhere=other_prefill > 0)
        is_below_minimum = any(counts[role] < minimum for role, minimum in self.minimums.items())
        has_reason = bool(split.reason) or size != old_size or is_below_minimum
        if wanted == counts or not has_reason:
            self._pending = None
            return None

        direction = _Direction(prefill=_sign(wanted[Role.PREFILL] - counts[Role.PREFILL]), size=_sign(size - old_size))
        if direction != self._pending:
            self._pending = direction
            self._pending_since = now
        if now - self._pending_since < self._wait_s(is_urgent=bool(urgency)) and not is_below_minimum:
            return None
        self._pending = None
        if wanted[Role.PREFILL] < counts[Role.PREFILL]:
            self._took_back_at = now
        if urgency:
            # The calm meter remembers an earlier load, by which this decision would be undone.
            self._calm_meter.restart_from(self._urgent_meter)

        symptom = miss.symptom if miss and miss.cause is not Cause.OTHER else ""
        causes = [symptom, urgency, _describe_demand(demand, self._drain_s)]
        if size != old_size:
            causes.append(_describe_total(demand, size, other_size))
        causes += [size_reason, split.reason]
        if is_below_minimum:
            causes.append("a role is below its minimum")
        elif wanted[Role.PREFILL] + other_prefill != prefill:
            causes.append("the minimums and the total allow no nearer split")
        reason = f"{format_counts(counts)} becomes {format_counts(wanted)}: {'; '.join(filter(None, causes))}"
        figures = {name: round(value, 4) for name, value in asdict(demand).items() if not isinstance(value, str)}
        return Decision(wanted, reason, figures)

    def _wait_s(self, *, is_urgent: bool) -> float:
        """How long a conclusion must hold."""
        if not is_urgent:
            return self._timings.calm_wait_s
        # Overflow to decode nodes bridges a short wait, which keeps a single burst from moving a node.
        return 0 if self._strict else _URGENT_WAIT_S

    def _adjust_answer_weight(self, miss: Miss | None) -> None:
        """Corrects the model of the load towards the phase that the measured misses show to be short of nodes."""
        weight = self._answer_weight
        if miss is None or miss.cause is Cause.OTHER:
            weight += (_ANSWER_WEIGHT - weight) / _WEIGHT_MEMORY_S
        elif miss.cause is Cause.DECODE_FULL:
            weight *= _WEIGHT_STEP
        elif miss.cause is Cause.CHUNKS:
            weight /= _WEIGHT_STEP
        self._answer_weight = min(max(weight, _MIN_WEIGHT), _MAX_WEIGHT)

    def _urgency(self, demand: Demand, nodes: list[NodeView]) -> str:
        """Says why requests queue, or returns an empty string if they do not."""
        decoders = decoding_nodes(nodes)
        prefillers = [node for node in nodes if node.assignment.role is Role.PREFILL]
        prompt_takers = prefillers if self._strict and prefillers else nodes
        wait_s = min(node.wait_s for node in prompt_takers)
        if wait_s > _URGENT_QUEUE_SHARE * self._slo.ttft_s:
            return f"a new prompt would wait {wait_s * 1000:,.0f} ms of the {self._slo.ttft_s * 1000:,.0f} allowed"
        if demand.decode_nodes > len(decoders) or demand.held_back_share > _HELD_BACK_SHARE:
            return f"decoding is at the limit that {demand.decode_bound} sets"
        if demand.waiting > len(decoders):
            return f"{demand.waiting} requests wait for a place or for KV blocks"
        return ""

    def _split(self, demand: Demand, peak_answers: float, size: int, present: int) -> _Split:
        """Splits the `size` nodes of all pools, of which `present` now prefill. Needs are counted in nodes."""
        prompts = _prompt_nodes(demand, self._drain_s)
        answers = demand.decode_nodes
        present = min(present, size - 1)
        if prompts + answers < _IDLE_UTILIZATION * size or size == 1:
            return _Split(present, reason="")
        # Each prefill node's output takes `move_share` of a link, and only the nodes that decode receive it.
        max_by_links = int(size / (1 + demand.move_share / _MAX_LINK_UTILIZATION))
        max_prefill = max(1, min(size - 1, max_by_links))
        if self._strict:
            return _strict_split(prompts, answers, size=size, present=present, max_prefill=max_prefill)
        if demand.move_share > 1:
            return _Split(0, f"moving a prompt's KV takes {demand.move_share:.1f} times as long as computing it")
        if demand.chunk_room > _AMPLE_CHUNK_ROOM:
            return _Split(0, f"an ITL target of {self._slo.itl_s * 1000:g} ms leaves room for prefill in every step")

        proportional = size * prompts / (prompts + self._answer_weight * answers)
        max_by_answers = math.floor(size - _DECODE_MARGIN * peak_answers)
        ideal = max(0, min(proportional, max_prefill, max_by_answers))
        # Waiting prompts can hold much more KV than the answers' need shows. If not even one node's pool can be
        # spared, a new prefill node would only have to be taken back, and its streams would migrate for nothing.
        if demand.kv_share * size > MAX_KV_SHARE * (size - 1):
            ideal = min(ideal, present)
        reason = f"prompts are {prompts / (prompts + answers):.0%} of the work, which suits {ideal:.1f} prefill nodes"
        # Full nodes show only what they get through, which is less than what is asked of them.
        decode_is_full = demand.held_back_share > _HELD_BACK_SHARE
        if present and (decode_is_full or size - present < _MIN_DECODE_MARGIN * answers):
            return _Split(min(round(ideal), present - 1), reason)
        dead_band = max(_DEAD_BAND_NODES, _DEAD_BAND_SHARE * size)
        # Between the two decode margins, the planner neither adds a prefill node nor takes one back.
        is_between_margins = ideal < present <= min(max_prefill, proportional + dead_band)
        if is_between_margins or abs(ideal - present) <= dead_band:
            return _Split(present, reason)
        return _Split(round(ideal), reason)

    def _counts_for(self, size: int, prefill: int, *, lenders_elsewhere: bool) -> Counts:
        """Gives every node a role, within the minimums. With no prefill node in any pool, the nodes are mixed."""
        minimums = dict.fromkeys(Role, 0) | self.minimums
        prefill = min(prefill, size - minimums[Role.DECODE] - minimums[Role.MIXED])
        prefill = min(max(minimums[Role.PREFILL], prefill), size)
        remaining = size - prefill
        decode = remaining - minimums[Role.MIXED] if prefill or lenders_elsewhere else 0
        decode = min(max(minimums[Role.DECODE], decode), remaining)
        return {Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: remaining - decode}


class _Sizer:
    """Works out the total number of nodes, for autoscale."""

    def __init__(self, timings: Timings) -> None:
        self._shrink_wait_s = timings.shrink_wait_s
        self._bursts = Bursts(timings.max_burst_memory_s)
        self._starting_since: float | None = None  # Since when some nodes have been starting.
        self._starting_seen_at = -math.inf  # When a node was last seen starting.
        self._last_startup_s = 0.0
        self._peak_needs: deque[_PastNeed] = deque()  # A sliding maximum, whose first entry is the largest.

    def need(
        self, demand: Demand, instant: Demand, nodes: list[NodeView], size: int, miss: Miss | None, now: float
    ) -> _Need:
        """The largest of the needs of the load, of bursts and of misses. All pools now have `size` nodes."""
        is_starting = len(nodes) < size
        startup_s = self._startup_s(nodes, is_starting, now)
        self._bursts.add(now, _busy_nodes(instant), startup_s)
        # A load that has not yet lasted as long as a start may well be over before a new node could help.
        busy_nodes = min(_busy_nodes(demand), self._bursts.mean_since(now - startup_s))
        # While nodes start, the backlog grows for lack of them, and is no reason for yet more.
        if not is_starting:
            busy_nodes += demand.backlog_s / max(_DRAIN_BY_GROWTH_S, startup_s)
        burst_nodes = self._bursts.nodes_needed
        burst_reason = f"recent bursts need {burst_nodes:.1f} nodes, and one takes {startup_s:,.0f} s to start"
        needs = [_Need(busy_nodes / _TARGET_UTILIZATION, reason=""), _Need(burst_nodes, burst_reason)]
        if miss and miss.cause is not Cause.OTHER:
            missed_s = now - max(miss.since, self._starting_seen_at)
            if missed_s > _MISS_WAIT_S + startup_s:
                needs.append(_Need(size + 1, miss.reason))
        return max(needs, key=lambda need: need.nodes)

    def pool_size(self, need: float, size: int, other_size: int, now: float) -> float:
        """This pool's part of the need. It grows at once and at most doubles, but shrinks only after a wait."""
        peaks = self._peak_needs
        if not peaks:
            # Nothing is known of the time before, so assume that it needed all the nodes that there are.
            peaks.append(_PastNeed(now, size + other_size))
        while peaks and peaks[-1].nodes <= need:
            peaks.pop()
        peaks.append(_PastNeed(now, need))
        while peaks[0].at < now - self._shrink_wait_s:
            peaks.popleft()
        if need > size + other_size:
            return min(need - other_size, 2 * size)
        return min(size, peaks[0].nodes - other_size)

    def _startup_s(self, nodes: list[NodeView], is_starting: bool, now: float) -> float:
        """How long a new node takes to come.

        Nodes report their own start. The wait for a machine and an image shows only when a node is asked for.
        """
        if is_starting:
            self._starting_seen_at = now
            if self._starting_since is None:
                self._starting_since = now
        elif self._starting_since is not None:
            self._last_startup_s = min(now - self._starting_since, _MAX_STARTUP_S)
            self._starting_since = None
        return max(self._last_startup_s, median(node.report.startup_s for node in nodes))


def _strict_split(prompts: float, answers: float, size: int, present: int, max_prefill: int) -> _Split:
    """If every prompt goes to a prefill node, the best split is the one whose busier role is least busy."""

    def utilization(prefill: int) -> float:
        if not 0 < prefill <= max_prefill:
            return math.inf
        return max(prompts / prefill, answers / (size - prefill))

    best = min(range(1, max_prefill + 1), key=utilization)
    if utilization(best) >= (1 - _MIN_GAIN) * utilization(present):
        best = present
    reason = f"every prompt goes to a prefill node, and the busier role would be {utilization(best):.0%} busy"
    return _Split(best, reason)


def _prompt_nodes(demand: Demand, drain_s: float) -> float:
    return demand.prefill_nodes + demand.backlog_s / drain_s


def _busy_nodes(demand: Demand) -> float:
    return demand.prefill_nodes + demand.decode_nodes


def _describe_demand(demand: Demand, drain_s: float) -> str:
    prompts = _prompt_nodes(demand, drain_s)
    return (
        f"{demand.prompt_tokens_per_s:,.0f} prompt tokens a second and their backlog need {prompts:.1f} "
        f"nodes, and {demand.output_tokens_per_s:,.0f} output tokens a second need {demand.decode_nodes:.1f} "
        f"(bound by {demand.decode_bound}, with {demand.kv_share:.0%} of KV memory in use)"
    )


def _describe_total(demand: Demand, size: int, other_size: int) -> str:
    total = size + other_size
    scope = " in all pools" if other_size else ""
    return f"a total of {total}{scope} would be {_busy_nodes(demand) / total:.0%} busy"


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
