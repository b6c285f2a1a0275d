"""Works out which of a pool's nodes to add, remove or switch, and how far the leader has got with that. Pure."""

from collections import Counter
from dataclasses import dataclass

from pdserve.common.arithmetic import round_up
from pdserve.common.counts import Counts, format_counts
from pdserve.common.registry.records import NodeState, Wanted
from pdserve.common.settings import Role
from pdserve.common.wording import counted
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.provisioner import PoolStatus, Provisioner
from pdserve.router.scaling.roles import SPARE_ROLE, choose_changes, most_expendable_first

_HEALTHY_STATES = (NodeState.READY, NodeState.DRAINING, NodeState.DRAINED)


def pool_size(counts: Counts, pool: PoolStatus) -> int:
    """How many nodes the pool needs for these counts, in whole pods."""
    return round_up(sum(counts.values()), pool.step)


@dataclass(frozen=True)
class Goal:
    wanted: Wanted
    pool: PoolStatus | None  # None where nodes are started by hand
    size: int  # how many nodes the pool is to have
    staying: list[NodeView]
    leaving: list[NodeView]
    changes: dict[NodeView, Role]  # the new role of each node that is to switch

    @classmethod
    def of(
        cls, wanted: Wanted, views: list[NodeView], pool: PoolStatus | None, provisioner: Provisioner | None
    ) -> "Goal":
        present = [view for view in views if not view.unreachable]
        size = len(present)
        leaving_ids = set()
        if pool and provisioner:
            size = pool_size(wanted.counts, pool)
            candidates = most_expendable_first(present, wanted.counts, wanted.pinned)
            leaving_ids = provisioner.leaving([view.member for view in candidates], size)
        leaving = [view for view in present if view.member.id in leaving_ids]
        staying = [
            view for view in present if view.member.id not in leaving_ids and view.report.state != NodeState.STOPPING
        ]
        changes = choose_changes(staying, wanted.counts, wanted.pinned)
        return cls(wanted=wanted, pool=pool, size=size, staying=staying, leaving=leaving, changes=changes)

    def drained(self) -> Counter[Role]:
        """Counts, by role, the drained nodes that stay in the pool."""
        return Counter(view.assignment.role for view in self.staying if view.assignment.drained)

    def waiting_for(self) -> list[str]:
        """Says what has yet to happen. The list is empty once the goal is reached."""
        reasons = [f"{view.name} is leaving, with {counted(view.sequences, 'sequence')} left" for view in self.leaving]
        changing = [
            view
            for view in self.staying
            if view in self.changes or view.report.role != view.assignment.role or view.assignment.retiring
        ]
        if changing:
            reasons.append(f"{counted(len(changing), 'node')} changing role")
        for view in self.staying:
            if view.state not in _HEALTHY_STATES:
                reasons.append(f"{view.name} is {view.state}: {view.detail}")
        if self.pool and (self.pool.size != self.size or len(self.staying) < self.size):
            reasons += [f"{len(self.staying)} of {self.size} nodes are up", *self.pool.pending]
        return reasons

    def remarks(self) -> list[str]:
        """Says where the outcome will differ from what was asked for."""
        total = sum(self.wanted.counts.values())
        if self.size < total:
            roles = Counter(self.changes.get(view, view.assignment.role) for view in self.staying)
            return [
                f"Could not add {counted(total - self.size, 'node')}, since this pool was started by hand. It serves "
                f"as {format_counts(roles)}. Start more with `pdctl node`, and they will be given their roles."
            ]
        if self.size == total:
            return []
        cause = f"Pods have {self.pool.step} nodes each" if self.pool else "Nodes started by hand are not stopped"
        return [
            f"{cause}, so there are {self.size} nodes and not {total}. Spare nodes ({self.size - total}) "
            f"serve as {SPARE_ROLE}: they do both phases."
        ]
