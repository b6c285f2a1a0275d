"""Which nodes should change role. Pure."""

from collections import Counter
from collections.abc import Collection, Mapping

from pdserve.common.counts import Counts
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView

SPARE_ROLE = Role.MIXED  # It helps with whichever phase is short, and leaves the wanted ratio as it is.


def share_out(wanted: Counts, nodes: int) -> Counts:
    """The counts to aim for with this many nodes: in proportion if they are too few, and the rest spare.

    One more node never lowers a count, so nodes that join one by one make no other change its role.
    """
    counts = dict.fromkeys((Role.DECODE, Role.PREFILL, Role.MIXED), 0)
    for _ in range(nodes):
        short = [role for role in counts if counts[role] < wanted[role]]
        counts[min(short, key=lambda role: counts[role] / wanted[role], default=SPARE_ROLE)] += 1
    return counts


def choose_changes(nodes: list[NodeView], wanted: Counts, pinned: Mapping[str, Role]) -> dict[NodeView, Role]:
    """The fewest changes that reach the counts. `pinned`, what operators asked of single nodes, stands."""
    room = Counter(share_out(wanted, len(nodes)))
    changes: dict[NodeView, Role] = {}
    unplaced = []
    # Who comes first keeps its role: a drained node would add nothing to another, and a busy one has most to move.
    for node in sorted(nodes, key=lambda n: (n.member.id not in pinned, not n.assignment.drained, -n.sequences)):
        role = pinned.get(node.member.id, node.assignment.role)
        if room[role] > 0 or node.member.id in pinned:
            room[role] -= 1
            changes[node] = role
        else:
            unplaced.append(node)
    changes.update(zip(unplaced, room.elements(), strict=False))  # A pin beyond a role's share leaves room over.
    return {node: role for node, role in changes.items() if role is not node.assignment.role}


def most_expendable_first(nodes: list[NodeView], wanted: Counts, pinned: Collection[str] = ()) -> list[NodeView]:
    """Those already on their way out, then drained ones, then the idlest of the roles that have too many."""
    rank: Counter[Role] = Counter()
    excess = {}
    for node in sorted(nodes, key=lambda node: -node.sequences):
        rank[node.assignment.role] += 1
        excess[node] = rank[node.assignment.role] - wanted[node.assignment.role]
    return sorted(
        nodes, key=lambda n: (not n.assignment.retiring, not n.assignment.drained, n.member.id in pinned, -excess[n])
    )
