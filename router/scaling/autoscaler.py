"""Asks the planner for one pool's counts, within what operators have pinned, drained or bounded. Pure."""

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

_NO_ROOM_S = 60.0  # how long the pool does not try to grow after it has found no room


class Autoscaler:
    def __init__(
        self, slo: Slo, settings: RouterSettings, provisioner: Provisioner | None, *, min_interval_s: float
    ) -> None:
        self.warning = ""  # why the minimums cannot be kept with the present number of nodes, if so
        self._slo = slo
        self._strict = settings.remote_prefill_min_tokens == 0
        self._provisioner = provisioner
        self._min_interval_s = min_interval_s
        self._minimums: Counts = {
            Role.PREFILL: settings.min_prefill,
            Role.DECODE: settings.min_decode,
            Role.MIXED: settings.min_mixed,
        }
        self._planner: Planner | None = None
        self._planner_serial = 0  # the record's serial when the planner was made
        self._asked_at = -math.inf
        self._no_room_at = -math.inf

    def reset_planner(self) -> None:
        """Call it when the leader changes. The planner's history is of no use once it has a hole."""
        self._planner = None

    def found_no_room(self, now: float) -> None:
        """For a while the planner makes do with the nodes that there are, rather than ask again and again."""
        self._no_room_at = now

    def decide(self, goal: Goal, others: Others, now: float, miss: Miss | None = None) -> Decision | None:
        """Returns new counts for the pool, or None if they should stay as they are."""
        if goal.wanted.frozen or now - self._asked_at < self._min_interval_s:
            return None
        self._asked_at = now
        counts = share_out(goal.wanted.counts, goal.size)
        sizes = self._allowed_sizes(goal, now)
        if sizes and goal.size not in sizes:
            nearest_size = min(sizes, key=lambda size: abs(size - goal.size))
            resized = _resized(counts, nearest_size)
            change = f"{format_counts(counts)} becomes {format_counts(resized)}"
            return Decision(counts=resized, reason=f"{change}: autoscale keeps to {goal.wanted.autoscale}", figures={})
        if self._planner is None or goal.wanted.serial != self._planner_serial:
            # Counts that an operator has just set get as long to prove themselves as the first counts did.
            self._planner = Planner(self._slo, self._minimums, strict=self._strict)
            self._planner_serial = goal.wanted.serial
        nodes = [view for view in goal.staying if view.state is NodeState.READY]
        if not nodes:
            return None

        pinned_roles = goal.wanted.pinned
        pinned = Counter(pinned_roles[view.member.id] for view in nodes if view.member.id in pinned_roles)
        # The minimums are the whole cluster's, so the nodes of other pools count towards them.
        self._planner.minimums = {role: max(self._minimums[role] - others.counts[role], pinned[role]) for role in Role}
        # A drained node keeps its place in the counts, but the planner can neither use nor move it.
        drained = goal.drained() & Counter(counts)
        num_drained = drained.total()
        working = {role: counts[role] - drained[role] for role in Role}
        if not any(working.values()):  # The nodes that are ready were started by hand, beyond the counts.
            return None
        self.warning = _check_minimums(self._minimums, nodes=sum(working.values()) + others.counts.total())
        working_sizes = range(sizes.start - num_drained, sizes.stop - num_drained, sizes.step) if sizes else None

        decision = self._planner.decide(nodes, working, now, working_sizes, others, miss)
        if decision is None or decision.counts == working:
            return None
        if any(decision.counts[role] < pinned[role] for role in Role):
            return None
        reason = decision.reason
        if num_drained:
            reason += f"; these counts leave out {num_drained} drained"
        with_drained = {role: decision.counts[role] + drained[role] for role in Role}
        return Decision(counts=with_drained, reason=reason, figures=decision.figures)

    def _allowed_sizes(self, goal: Goal, now: float) -> range | None:
        """The pool's sizes that autoscale allows now. None of them removes a node that was drained or pinned."""
        wanted = goal.wanted
        provisioner = self._provisioner
        if not (wanted.autoscale and goal.pool and provisioner):
            return None
        sizes = allowed_sizes(wanted.autoscale, goal.pool)
        if now - self._no_room_at < _NO_ROOM_S:
            sizes = range(sizes.start, min(sizes.stop, goal.size + 1), sizes.step)
        drained_ids = {view.member.id for view in goal.staying if view.assignment.drained}
        protected_ids = drained_ids | wanted.pinned.keys()
        if protected_ids:
            members = [view.member for view in most_expendable_first(goal.staying, wanted.counts, wanted.pinned)]
            while len(sizes) > 1 and sizes[0] < goal.size:
                has_working_node = sizes[0] > len(drained_ids)
                if has_working_node and not provisioner.leaving(members, sizes[0]) & protected_ids:
                    break
                sizes = sizes[1:]
        return sizes


def _check_minimums(minimums: Counts, nodes: int) -> str:
    """Returns a warning if the minimums do not fit this many nodes, and else an empty string."""
    prefill = minimums[Role.PREFILL]
    if prefill >= nodes:
        return (
            f"--min-prefill {prefill} leaves none of the {nodes} nodes to decode, so the prefill nodes must do that "
            "too; lower it, or add nodes"
        )
    if sum(minimums.values()) > nodes:
        return f"the minimums, {format_counts(minimums)}, come to more than the {nodes} nodes, so not all are kept"
    return ""


def _resized(counts: Counts, total: int) -> Counts:
    """Returns counts that add up to `total`, in about the same proportions."""
    return share_out({role: count * total for role, count in counts.items()}, total)
