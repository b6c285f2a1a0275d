"""Sets the wanted counts against the nodes that there are: what the leader has to do, and how far it has got."""

from collections import Counter
from dataclasses import dataclass

from pdserve.common.arithmetic import ceil_div
from pdserve.common.counts import Counts, format_counts
from pdserve.common.registry.records import NodeState, Wanted
from pdserve.common.settings import Role
from pdserve.common.wording import counted
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.provisioner import Pool, Provisioner
from pdserve.router.scaling.roles import SPARE_ROLE, choose_changes, most_expendable_first


def pool_size(counts: Counts, pool: Pool) -> int:
    return ceil_div(sum(counts.values()), pool.step) * pool.step


@dataclass(frozen=True)
class Goal:
    wanted: Wanted
    pool: Pool | None  # None where nodes are started by hand
    size: int
    staying: list[NodeView]
    leaving: list[NodeView]
    changes: dict[NodeView, Role]

    @classmethod
    def of(cls, wanted: Wanted, views: list[NodeView], pool: Pool | None, provisioner: Provisioner | None) -> "Goal":
        present = [view for view in views if not view.unreachable]
        size = len(present)
        going = set()
        if pool and provisioner:
            size = pool_size(wanted.counts, pool)
            order = most_expendable_first(present, wanted.counts, wanted.pinned)
            going = provisioner.leaving([view.member for view in order], size)
        leaving = [view for view in present if view.member.id in going]
        staying = [view for view in present if view.member.id not in going and view.report.state != NodeState.STOPPING]
        return cls(wanted, pool, size, staying, leaving, choose_changes(staying, wanted.counts, wanted.pinned))

    def drained(self) -> Counter[Role]:
        return Counter(view.assignment.role for view in self.staying if view.assignment.drained)

    def waiting_for(self) -> list[str]:
        """Empty once the goal is reached."""
        reasons = [f"{view.name} is leaving, with {counted(view.sequences, 'sequence')} left" for view in self.leaving]
        changing = {*self.changes, *(view for view in self.staying if view.report.role != view.assignment.role)}
        if changing := changing | {view for view in self.staying if view.assignment.retiring}:
            reasons.append(f"{counted(len(changing), 'node')} changing role")
        working = (NodeState.READY, NodeState.DRAINING, NodeState.DRAINED)
        reasons += [f"{v.name} is {v.state}: {v.detail}" for v in self.staying if v.state not in working]
        if self.pool and (self.pool.size != self.size or len(self.staying) < self.size):
            reasons += [f"{len(self.staying)} of {self.size} nodes are up", *self.pool.pending]
        return reasons

    def remarks(self) -> list[str]:
        """Where the outcome will differ from what was asked for."""
        total = sum(self.wanted.counts.values())
        if self.size < total:
            now = format_counts(Counter(self.changes.get(view, view.assignment.role) for view in self.staying))
            return [
                f"Could not add {counted(total - self.size, 'node')}, since this pool was started by hand. It serves "
                f"as {now}. Start more with `pdctl node`, and they will be given their roles."
            ]
        if self.size == total:
            return []
        cause = f"Pods have {self.pool.step} nodes each" if self.pool else "Nodes started by hand are not stopped"
        return [
            f"{cause}, so there are {self.size} nodes and not {total}. Spare nodes ({self.size - total}) "
            f"serve as {SPARE_ROLE}: they do both phases."
        ]
