"""Asks the planner about one pool, and leaves it only the choices that operators have left. Pure."""

import math
from collections import Counter

from pdserve.common.counts import Counts, format_counts
from pdserve.common.registry.records import NodeState
from pdserve.common.settings import Role, RouterSettings
from pdserve.router.scaling.desired_state import allowed_sizes
from pdserve.router.scaling.goal import Goal
from pdserve.router.scaling.misses import Miss, Slo
from pdserve.router.scaling.planner import Decision, Others, Planner
from pdserve.router.scaling.provisioner import Provisioner
from pdserve.router.scaling.roles import most_expendable_first, share_out

_INTERVAL_S = 0.9  # A pass comes every second, and more often while nodes drain.
_NO_ROOM_S = 60.0


class Autoscaler:
    def __init__(self, slo: Slo, settings: RouterSettings, provisioner: Provisioner | None) -> None:
        self.caution = ""  # what is amiss with the minimums, at the last count of nodes
        self._slo = slo
        self._strict = settings.remote_prefill_min_tokens == 0
        self._provisioner = provisioner
        self._minimums: Counts = {role: getattr(settings, f"min_{role}") for role in Role}
        self._planner: Planner | None = None
        self._serial = 0
        self._asked_at = self._no_room_at = -math.inf

    def forget(self) -> None:
        """The planner's history is of no use once it has a hole."""
        self._planner = None

    def found_no_room(self, now: float) -> None:
        """For a while the planner makes do with the nodes that there are, rather than ask again and again."""
        self._no_room_at = now

    def decide(self, goal: Goal, others: Others, now: float, miss: Miss | None = None) -> Decision | None:
        if goal.wanted.frozen or now - self._asked_at < _INTERVAL_S:
            return None
        self._asked_at = now
        counts = share_out(goal.wanted.counts, goal.size)
        sizes = self._sizes(goal, now)
        if sizes and goal.size not in sizes:
            resized = _resized(counts, min(sizes, key=lambda size: abs(size - goal.size)))
            change = f"{format_counts(counts)} becomes {format_counts(resized)}"
            return Decision(resized, f"{change}: autoscale keeps to {goal.wanted.autoscale}", {})
        if self._planner is None or goal.wanted.serial != self._serial:
            # What an operator has just set gets as long to prove itself as the first split did.
            self._planner = Planner(self._slo, self._minimums, strict=self._strict)
            self._serial = goal.wanted.serial
        if not (nodes := [view for view in goal.staying if view.state is NodeState.READY]):
            return None

        # A drained node keeps its place in the counts, but is nothing that the planner can use or move.
        drained = goal.drained() & Counter(counts)
        pinned = Counter(goal.wanted.pinned[view.member.id] for view in nodes if view.member.id in goal.wanted.pinned)
        elsewhere = others.counts
        self._planner.minimums = {role: max(self._minimums[role] - elsewhere[role], pinned[role]) for role in Role}
        working = {role: counts[role] - drained[role] for role in Role}
        if not any(working.values()):  # The nodes that are ready were started by hand, beyond the counts.
            return None
        self.caution = _caution(self._minimums, sum(working.values()) + elsewhere.total())
        totals = sizes and range(sizes.start - drained.total(), sizes.stop - drained.total(), sizes.step)
        decision = self._planner.decide(nodes, working, now, totals or None, others, miss)
        if decision is None or decision.counts == working or any(decision.counts[r] < pinned[r] for r in Role):
            return None
        reason = decision.reason + (f"; these counts leave out {drained.total()} drained" if drained else "")
        return Decision({role: decision.counts[role] + drained[role] for role in Role}, reason, decision.figures)

    def _sizes(self, goal: Goal, now: float) -> range | None:
        """The totals that autoscale allows just now. None of them removes a node that was drained or pinned by hand."""
        wanted = goal.wanted
        provisioner = self._provisioner
        if not (wanted.autoscale and goal.pool and provisioner):
            return None
        sizes = allowed_sizes(wanted.autoscale, goal.pool)
        if now - self._no_room_at < _NO_ROOM_S:
            sizes = range(sizes.start, min(sizes.stop, goal.size + 1), sizes.step)
        drained = {view.member.id for view in goal.staying if view.assignment.drained}
        if held := drained | wanted.pinned.keys():
            order = [view.member for view in most_expendable_first(goal.staying, wanted.counts, wanted.pinned)]
            while len(sizes) > 1 and sizes[0] < goal.size:
                if sizes[0] > len(drained) and not provisioner.leaving(order, sizes[0]) & held:
                    break
                sizes = sizes[1:]
        return sizes


def _caution(minimums: Counts, nodes: int) -> str:
    if (prefill := minimums[Role.PREFILL]) >= nodes:
        return (
            f"--min-prefill {prefill} leaves none of the {nodes} nodes to decode, so the prefill nodes must do that "
            "too; lower it, or add nodes"
        )
    if sum(minimums.values()) > nodes:
        return f"the minimums, {format_counts(minimums)}, come to more than the {nodes} nodes, so not all are kept"
    return ""


def _resized(counts: Counts, total: int) -> Counts:
    """In about the same proportions."""
    return share_out({role: count * total for role, count in counts.items()}, total)
