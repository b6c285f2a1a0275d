"""Decides how many nodes each role should have, from what the nodes report. Pure.

It goes by the last half minute, and waits until a conclusion has held for a while. Only when requests queue does it
act on the last few seconds.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median

from pdserve.common.counts import Counts, format_counts
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.bursts import Bursts
from pdserve.router.scaling.demand import Demand, Meter, decoding_nodes
from pdserve.router.scaling.misses import Cause, Miss, Slo

_CALM_MEMORY_S = 30.0
_URGENT_MEMORY_S = 2.0
_CALM_WAIT_S = 10.0
_URGENT_WAIT_S = 1.0
_INSTANT_MEMORY_S = 0.1
_SHRINK_WAIT_S = 120.0
# A miss that the model of the load does not explain adds a node, once it has lasted this much longer than a start.
_MISS_WAIT_S = 25.0
_MAX_START_S = 600.0
# A backlog counts as the rate that would clear it in this time. New nodes come too late for a short one.
_DRAIN_S = 5.0
_DRAIN_BY_GROWTH_S = 60.0
_QUEUE_SHARE = 0.25  # of the target for the first token; a longer queue is urgent
# Decode nodes take the prompts that prefill nodes can't, but no prefill node takes a stream. So it is safe to have too
# few of those: answers count for more.
_ANSWER_WEIGHT = 1.5
# Measured misses move that weight: by this factor a second, and within these bounds. It then fades back.
_WEIGHT_STEP = 1.03
_MIN_WEIGHT = 0.5
_MAX_WEIGHT = 4.0
_WEIGHT_MEMORY_S = 300.0
# One prefill node too few costs a percent or two of goodput, and one too many can cost a fifth. So a move leaves the
# answers the first multiple of their need, and a prefill node is taken back as soon as they have less than the second.
_DECODE_MARGIN = 1.5
_MIN_DECODE_MARGIN = 1.3
_REST_S = 20.0  # After it has taken a prefill node back, it adds none for this long.
_HELD_BACK_SHARE = 0.3  # of the time; nodes that hold answers back for longer are full
_DEAD_BAND_NODES = 0.85
_DEAD_BAND_SHARE = 0.06
_LEAST_GAIN = 0.08  # without overflow: how much a move must relieve the busier role
_AMPLE_ROOM = 0.98  # With this much of a step free for chunks, a mixed node prefills as well as a prefill node.
_LINK_AIM = 0.8
_IDLE_SHARE = 0.03
_BUSY_AIM = 0.75


@dataclass(frozen=True)
class Decision:
    counts: Counts
    reason: str
    figures: dict[str, float]


@dataclass(frozen=True)
class Others:
    """The other pools. They share the load, but have planners of their own."""

    nodes: Sequence[NodeView]  # that are ready
    counts: Counter[Role]  # that they are heading for, so that two pools do not both answer one need


NO_OTHERS = Others((), Counter())


class Planner:
    """`strict` says that every prompt goes to a prefill node, however busy it is."""

    def __init__(self, slo: Slo, minimums: Counts, *, strict: bool = False) -> None:
        self.minimums = minimums
        self._slo = slo
        self._strict = strict
        self._drain_s = min(slo.ttft_s / 2, _DRAIN_S) if strict else _DRAIN_S  # No decode node helps with it then.
        self._calm, self._urgent = (Meter(slo.ttft_s, slo.gap_s, each) for each in (_CALM_MEMORY_S, _URGENT_MEMORY_S))
        self._instant = Meter(slo.ttft_s, slo.gap_s, _INSTANT_MEMORY_S)
        self._bursts = Bursts()
        self._answer_weight = _ANSWER_WEIGHT
        self._resized_at = -math.inf  # when it last saw nodes that were yet to start
        self._asked_at: float | None = None  # since when it has seen those
        self._last_start_s = 0.0
        self._took_back_at = -math.inf
        self._leaning: tuple[tuple[int, int], float] | None = None  # which way it would move, and since when
        self._needs: deque[tuple[float, float]] = deque()  # recent needs for nodes in all pools: when, how many

    def decide(
        self,
        nodes: list[NodeView],
        counts: Counts,
        now: float,
        total: range | None = None,
        others: Others = NO_OTHERS,
        miss: Miss | None = None,
    ) -> Decision | None:
        """Call it about once a second, with the ready nodes."""
        everyone = [*nodes, *others.nodes]
        their_size = others.counts.total()
        calm = self._calm.read(everyone, now)
        urgent = self._urgent.read(everyone, now)
        instant = self._instant.read(everyone, now)
        if calm is None or urgent is None or instant is None or not nodes:
            return None
        self._learn(miss)
        trouble = self._trouble(urgent, everyone)
        demand = urgent if trouble else calm
        size = sum(counts.values())
        why_size = ""
        if total:
            need, why_size = self._need(demand, instant, everyone, size + their_size, miss, now)
            size = self._size(need, size, their_size, total, now)
        their_prefill = others.counts[Role.PREFILL]
        recent_answers = max(calm.decode_nodes, urgent.decode_nodes)
        prefill, why = self._split(demand, recent_answers, size + their_size, counts[Role.PREFILL] + their_prefill)
        if not self._strict and now - self._took_back_at < _REST_S:
            prefill = min(prefill, counts[Role.PREFILL] + their_prefill)
        wanted = self._fill(size, prefill - their_prefill, lenders_elsewhere=their_prefill > 0)
        if wanted == counts or (not why and size == sum(counts.values()) and not self._is_short(counts)):
            self._leaning = None
            return None

        way = _sign(wanted[Role.PREFILL] - counts[Role.PREFILL]), _sign(size - sum(counts.values()))
        if self._leaning is None or self._leaning[0] != way:
            self._leaning = way, now
        # Overflow bridges a short wait, which keeps a single burst from moving a node.
        wait_s = _CALM_WAIT_S if not trouble else 0 if self._strict else _URGENT_WAIT_S
        if now - self._leaning[1] < wait_s and not self._is_short(counts):
            return None
        self._leaning = None
        if wanted[Role.PREFILL] < counts[Role.PREFILL]:
            self._took_back_at = now
        if trouble:
            self._calm.start_from(self._urgent)  # What it remembers is of another load, and would undo this.
        measured = miss.symptom if miss and miss.cause is not Cause.OTHER else ""
        causes = [measured, trouble, _describe(demand, self._drain_s), why_size, why]
        if size != sum(counts.values()):
            whole = f"{size + their_size} in all pools" if their_size else size
            causes.insert(3, f"a total of {whole} would be {_busy_nodes(demand) / (size + their_size):.0%} busy")
        if self._is_short(counts):
            causes.append("a role is below its minimum")
        elif wanted[Role.PREFILL] + their_prefill != prefill:
            causes.append("the minimums and the total allow no nearer split")
        reason = f"{format_counts(counts)} becomes {format_counts(wanted)}: {'; '.join(filter(None, causes))}"
        figures = {name: round(value, 4) for name, value in asdict(demand).items() if not isinstance(value, str)}
        return Decision(wanted, reason, figures)

    def _learn(self, miss: Miss | None) -> None:
        """Corrects the model of the load by which phase is found to be short."""
        weight = self._answer_weight
        if miss is None or miss.cause is Cause.OTHER:
            weight += (_ANSWER_WEIGHT - weight) / _WEIGHT_MEMORY_S
        elif miss.cause is Cause.DECODE_FULL:
            weight *= _WEIGHT_STEP
        elif miss.cause is Cause.CHUNKS:
            weight /= _WEIGHT_STEP
        self._answer_weight = min(max(weight, _MIN_WEIGHT), _MAX_WEIGHT)

    def _trouble(self, demand: Demand, nodes: list[NodeView]) -> str:
        decoders = decoding_nodes(nodes)
        takers = [node for node in nodes if node.assignment.role is Role.PREFILL] if self._strict else nodes
        wait_s = min(node.wait_s for node in takers or nodes)
        if wait_s > _QUEUE_SHARE * self._slo.ttft_s:
            return f"a new prompt would wait {wait_s * 1000:,.0f} ms of the {self._slo.ttft_s * 1000:,.0f} allowed"
        if demand.decode_nodes > len(decoders) or demand.held_back_share > _HELD_BACK_SHARE:
            return f"decoding is at the limit that {demand.decode_bound} sets"
        if demand.waiting > len(decoders):
            return f"{demand.waiting} requests wait for a place or for KV blocks"
        return ""

    def _split(self, demand: Demand, recent_answers: float, size: int, present: int) -> tuple[int, str]:
        """How many of all nodes should prefill, and why. With no reason, it has no opinion."""
        prompts = _prompt_nodes(demand, self._drain_s)
        answers = demand.decode_nodes
        present = min(present, size - 1)
        if prompts + answers < _IDLE_SHARE * size or size == 1:
            return present, ""
        # Each prefill node fills this share of a link, and only the nodes that decode have links to fill.
        most = max(1, min(size - 1, int(size / (1 + demand.move_share / _LINK_AIM))))
        if self._strict:

            def strain(prefill: int) -> float:
                return max(prompts / prefill, answers / (size - prefill)) if 0 < prefill <= most else math.inf

            best = min(range(1, most + 1), key=strain)
            best = best if strain(best) < (1 - _LEAST_GAIN) * strain(present) else present
            return best, f"every prompt goes to a prefill node, and the busier role would be {strain(best):.0%} busy"
        if demand.move_share > 1:
            return 0, f"moving a prompt's KV takes {demand.move_share:.1f} times as long as computing it"
        if demand.chunk_room > _AMPLE_ROOM:
            return 0, f"a gap of {self._slo.gap_s * 1000:g} ms leaves room for prefill in every step"
        suiting = size * prompts / (prompts + self._answer_weight * answers)
        dead_band = max(_DEAD_BAND_NODES, _DEAD_BAND_SHARE * size)
        # Full nodes show only what they get through, which is less than what is asked of them.
        is_full = demand.held_back_share > _HELD_BACK_SHARE
        ideal = max(0, min(suiting, most, math.floor(size - _DECODE_MARGIN * recent_answers)))
        why = f"prompts are {prompts / (prompts + answers):.0%} of the work, which suits {ideal:.1f} prefill nodes"
        if present and (is_full or size - present < _MIN_DECODE_MARGIN * answers):
            return min(round(ideal), present - 1), why
        if ideal < present <= min(most, suiting + dead_band):
            return present, why
        return round(ideal) if abs(ideal - present) > dead_band else present, why

    def _need(
        self, demand: Demand, instant: Demand, nodes: list[NodeView], size: int, miss: Miss | None, now: float
    ) -> tuple[float, str]:
        """How many nodes all pools should have, of which there are `size`; and why, if not for the present load."""
        is_starting = len(nodes) < size
        startup_s = self._startup_s(nodes, is_starting, now)
        self._bursts.add(now, _busy_nodes(instant), startup_s)
        # A load that has not yet lasted as long as a start may well be over before a new node could help.
        busy_nodes = min(_busy_nodes(demand), self._bursts.mean_since(now - startup_s))
        if not is_starting:  # While nodes start, the backlog grows for want of them, and is no reason for yet more.
            busy_nodes += demand.backlog_s / max(_DRAIN_BY_GROWTH_S, startup_s)
        needs = {
            "": busy_nodes / _BUSY_AIM,
            f"recent bursts need {self._bursts.nodes:.1f} nodes, and one takes {startup_s:,.0f} s to start": (
                self._bursts.nodes
            ),
        }
        has_lasted = miss is not None and now - max(miss.since, self._resized_at) > _MISS_WAIT_S + startup_s
        if miss and has_lasted and miss.cause is not Cause.OTHER:
            needs[miss.reason] = size + 1
        why = max(needs, key=needs.__getitem__)
        return needs[why], why

    def _startup_s(self, nodes: list[NodeView], is_starting: bool, now: float) -> float:
        """Nodes report their own start. The wait for a machine and an image shows only when one is asked for."""
        if is_starting:
            self._resized_at = now
            self._asked_at = now if self._asked_at is None else self._asked_at
        elif self._asked_at is not None:
            self._last_start_s = min(now - self._asked_at, _MAX_START_S)
            self._asked_at = None
        return max(self._last_start_s, median(node.report.startup_s for node in nodes))

    def _size(self, need: float, size: int, others: int, total: range, now: float) -> int:
        if not self._needs:
            self._needs.append((now, size + others))  # Nothing is known of the time before.
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((now, need))
        while self._needs[0][0] < now - _SHRINK_WAIT_S:
            self._needs.popleft()
        wanted = min(need - others, 2 * size) if need > size + others else min(size, self._needs[0][1] - others)
        wanted = max(wanted, sum(self.minimums.values()))
        return next((allowed for allowed in total if allowed >= wanted), total[-1])

    def _fill(self, size: int, prefill: int, *, lenders_elsewhere: bool) -> Counts:
        """The others decode; or, with no prefill node, do both."""
        least = dict.fromkeys(Role, 0) | self.minimums
        prefill = min(max(least[Role.PREFILL], min(prefill, size - least[Role.DECODE] - least[Role.MIXED])), size)
        rest = size - prefill
        decode = min(rest, max(least[Role.DECODE], rest - least[Role.MIXED] if prefill or lenders_elsewhere else 0))
        return {Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: rest - decode}

    def _is_short(self, counts: Counts) -> bool:
        return any(counts[role] < least for role, least in self.minimums.items())


def _prompt_nodes(demand: Demand, drain_s: float) -> float:
    return demand.prefill_nodes + demand.backlog_s / drain_s


def _busy_nodes(demand: Demand) -> float:
    return demand.prefill_nodes + demand.decode_nodes


def _describe(demand: Demand, drain_s: float) -> str:
    prompts = _prompt_nodes(demand, drain_s)
    return (
        f"{demand.prompt_tokens_per_s:,.0f} prompt tokens a second and their backlog need {prompts:.1f} "
        f"nodes, and {demand.output_tokens_per_s:,.0f} output tokens a second need {demand.decode_nodes:.1f} "
        f"(bound by {demand.decode_bound}, with {demand.kv_share:.0%} of KV memory in use)"
    )


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
