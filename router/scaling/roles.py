"""Chooses which nodes change their role, and which are removed first. Pure."""

from collections import Counter
from collections.abc import Collection, Mapping

from pdserve.common.counts import Counts
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView

# A spare node in this role helps with whichever phase is short, and leaves the wanted ratio as it is.
SPARE_ROLE = Role.MIXED


def share_out(wanted: Counts, nodes: int) -> Counts:
    """The counts to aim for with this many nodes: in proportion if they are too few, and the rest spare.

    One more node never lowers a count, so nodes that join one by one make no other change its role.
    """
    counts = dict.fromkeys((Role.DECODE, Role.PREFILL, Role.MIXED), 0)
    for _ in range(nodes):
        short = [role for role in counts if counts[role] < wanted[role]]
        neediest = min(short, key=lambda role: counts[role] / wanted[role], default=SPARE_ROLE)
        counts[neediest] += 1
    return counts


def choose_changes(nodes: list[NodeView], wanted: Counts, pinned: Mapping[str, Role]) -> dict[NodeView, Role]:
    """Returns the fewest changes of role that reach the counts. A node in `pinned` gets the role that it has there."""

    def claim_to_keep_role(node: NodeView) -> tuple[bool, bool, int]:
        # A drained node would add nothing to another role, and a busy one has the most sequences to move.
        return node.member.id in pinned, node.assignment.drained, node.sequences

    vacancies = Counter(share_out(wanted, len(nodes)))
    roles: dict[NodeView, Role] = {}
    unplaced = []
    for node in sorted(nodes, key=claim_to_keep_role, reverse=True):
        role = pinned.get(node.member.id, node.assignment.role)
        if vacancies[role] > 0 or node.member.id in pinned:
            vacancies[role] -= 1
            roles[node] = role
        else:
            unplaced.append(node)
    # A node that is pinned beyond its role's share leaves more vacancies than there are nodes to fill them.
    roles.update(zip(unplaced, vacancies.elements(), strict=False))
    return {node: role for node, role in roles.items() if role is not node.assignment.role}


def most_expendable_first(nodes: list[NodeView], wanted: Counts, pinned: Collection[str] = ()) -> list[NodeView]:
    """Sorts retiring nodes first, then drained ones, then the idlest of the roles that have too many."""
    seen: Counter[Role] = Counter()
    excess = {}  # how far beyond its role's wanted count each node is, with the busiest counted first
    for node in sorted(nodes, key=lambda node: node.sequences, reverse=True):
        role = node.assignment.role
        seen[role] += 1
        excess[node] = seen[role] - wanted[role]

    def expendability(node: NodeView) -> tuple[bool, bool, bool, int]:
        return node.assignment.retiring, node.assignment.drained, node.member.id not in pinned, excess[node]

    return sorted(nodes, key=expendability, reverse=True)
