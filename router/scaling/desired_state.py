"""What operators and deployments ask of a pool, as changes to its record. Pure."""

from collections.abc import Collection

from msgspec.structs import replace

from pdserve.common.arithmetic import ceil_div
from pdserve.common.counts import Counts, format_counts, parse_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.records import Bounds, Wanted
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.goal import pool_size
from pdserve.router.scaling.provisioner import Pool


def as_declared(wanted: Wanted | None, pool: Pool | None) -> Wanted | None:
    """The deployment's counts and its bounds each apply at first, and again whenever they change."""
    if pool is None or not pool.first_counts:
        return wanted
    counts = dict.fromkeys(Role, 0) | parse_counts([pool.first_counts])
    if wanted is None:
        if pool.size > pool_size(counts, pool):
            # All memory of an earlier scale is lost, which is no reason to remove nodes.
            counts[Role.DECODE] += pool.size - sum(counts.values())
        wanted = Wanted(counts, first_counts=pool.first_counts)
    if wanted.first_counts != pool.first_counts:
        wanted = replace(wanted, counts=counts, pinned={}, first_counts=pool.first_counts, serial=wanted.serial + 1)
    if wanted.first_autoscale != (bounds := pool.first_autoscale):
        wanted = replace(wanted, autoscale=bounds, first_autoscale=bounds, serial=wanted.serial + 1)
    return wanted


def with_counts(wanted: Wanted, named: Counts, *, frozen: bool, planned: bool) -> Wanted:
    """A role that is not named keeps its count."""
    counts = wanted.counts | named
    bounds = wanted.autoscale
    if named and planned and bounds and not frozen and not bounds.least <= sum(counts.values()) <= bounds.most:
        raise UserError(
            f"autoscale keeps to {bounds}, and would undo {format_counts(counts)}; "
            "give --pin, or change the bounds with `pdctl autoscale`"
        )
    # `pdctl scale --pin` by itself is to keep everything as it is.
    return replace(wanted, counts=counts, frozen=frozen, pinned=wanted.pinned if frozen and not named else {})


def with_role(wanted: Wanted, view: NodeView, role: Role, nodes: Collection[str]) -> Wanted:
    """Moves the counts along with an operator's change of one of `nodes`, which would otherwise be undone."""
    counts = dict(wanted.counts)
    old = wanted.pinned.get(view.member.id, view.assignment.role)
    if not counts[old] and sum(counts.values()) >= len(nodes):
        old = max(counts, key=counts.__getitem__)  # It is no spare: the leader was about to give it another role.
    counts[old] = max(0, counts[old] - 1)
    counts[role] += 1
    pinned = {name: kept for name, kept in wanted.pinned.items() if name in nodes}
    return replace(wanted, counts=counts, pinned=pinned | {view.member.id: role})


def with_autoscale(wanted: Wanted, least: int | None, most: int | None, pool: Pool) -> Wanted:
    """A bound that is not given stays as it is; at first, they are one node and all that there is room for."""
    before = wanted.autoscale
    least = least or (before.least if before else 1)
    most = most or (before.most if before else pool.most and pool.most // pool.step * pool.step)
    if not most:
        raise UserError("give --max, since nothing else limits the number of nodes here")
    if least > most:
        raise UserError(f"--min {least} is more than --max {most}")
    if not allowed_sizes(bounds := Bounds(least, most), pool):
        raise UserError(f"{bounds} leaves no total that fills whole pods of {pool.step}")
    return replace(wanted, autoscale=bounds, frozen=False)


def allowed_sizes(bounds: Bounds, pool: Pool) -> range:
    return range(
        ceil_div(bounds.least, pool.step) * pool.step, min(bounds.most, pool.most or bounds.most) + 1, pool.step
    )
