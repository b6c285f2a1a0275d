"""Turns what operators and deployments ask of a pool into changes of its `Wanted` record. Pure."""

from collections.abc import Collection

from msgspec.structs import replace

from pdserve.common.arithmetic import round_down, round_up
from pdserve.common.counts import Counts, format_counts, parse_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.records import Bounds, Wanted
from pdserve.common.settings import Role
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.goal import pool_size
from pdserve.router.scaling.provisioner import PoolStatus


def as_declared(wanted: Wanted | None, pool: PoolStatus | None) -> Wanted | None:
    """Applies the deployment's counts and its bounds. Each applies at first, and again whenever it has changed."""
    if pool is None or not pool.first_counts:
        return wanted
    counts = dict.fromkeys(Role, 0) | parse_counts([pool.first_counts])
    if wanted is None:
        if pool.size > pool_size(counts, pool):
            # The record of an earlier `pdctl scale` has been lost, which is no reason to remove nodes.
            counts[Role.DECODE] += pool.size - sum(counts.values())
        wanted = Wanted(counts, first_counts=pool.first_counts)
    if wanted.first_counts != pool.first_counts:
        wanted = replace(wanted, counts=counts, pinned={}, first_counts=pool.first_counts, serial=wanted.serial + 1)
    bounds = pool.first_autoscale
    if wanted.first_autoscale != bounds:
        wanted = replace(wanted, autoscale=bounds, first_autoscale=bounds, serial=wanted.serial + 1)
    return wanted


def with_counts(wanted: Wanted, named: Counts, *, frozen: bool, planned: bool) -> Wanted:
    """Applies `pdctl scale`. A role that is not named keeps its count. `planned` says whether there is an SLO."""
    counts = wanted.counts | named
    bounds = wanted.autoscale
    planner_may_undo = bool(named) and planned and not frozen
    if planner_may_undo and bounds and not bounds.min_nodes <= sum(counts.values()) <= bounds.max_nodes:
        raise UserError(
            f"autoscale keeps to {bounds}, and would undo {format_counts(counts)}; "
            "give --pin, or change the bounds with `pdctl autoscale`"
        )
    # `pdctl scale --pin` by itself is to keep everything as it is.
    pinned = wanted.pinned if frozen and not named else {}
    return replace(wanted, counts=counts, frozen=frozen, pinned=pinned)


def with_role(wanted: Wanted, view: NodeView, role: Role, node_ids: Collection[str]) -> Wanted:
    """Applies `pdctl role` to one of the pool's nodes. The counts move with it, or the leader would undo the change."""
    counts = dict(wanted.counts)
    old_role = wanted.pinned.get(view.member.id, view.assignment.role)
    if not counts[old_role] and sum(counts.values()) >= len(node_ids):
        # The node is no spare: the leader was about to give it another role.
        old_role = max(counts, key=counts.__getitem__)
    counts[old_role] = max(0, counts[old_role] - 1)
    counts[role] += 1
    pinned = {node_id: pinned_role for node_id, pinned_role in wanted.pinned.items() if node_id in node_ids}
    pinned[view.member.id] = role
    return replace(wanted, counts=counts, pinned=pinned)


def with_autoscale(wanted: Wanted, min_nodes: int | None, max_nodes: int | None, pool: PoolStatus) -> Wanted:
    """Applies `pdctl autoscale on`.

    A bound that is not given stays as it is. At first, the bounds are one node and all that the pool has room for.
    """
    if wanted.autoscale:
        min_nodes = min_nodes or wanted.autoscale.min_nodes
        max_nodes = max_nodes or wanted.autoscale.max_nodes
    else:
        min_nodes = min_nodes or 1
        max_nodes = max_nodes or round_down(pool.max_nodes or 0, pool.step)
    if not max_nodes:
        raise UserError("give --max, since nothing else limits the number of nodes here")
    if min_nodes > max_nodes:
        raise UserError(f"--min {min_nodes} is more than --max {max_nodes}")
    bounds = Bounds(min_nodes=min_nodes, max_nodes=max_nodes)
    if not allowed_sizes(bounds, pool):
        raise UserError(f"{bounds} leaves no total that fills whole pods of {pool.step}")
    return replace(wanted, autoscale=bounds, frozen=False)


def allowed_sizes(bounds: Bounds, pool: PoolStatus) -> range:
    """The sizes within the bounds that fill whole pods and that the pool has room for."""
    max_size = min(bounds.max_nodes, pool.max_nodes) if pool.max_nodes else bounds.max_nodes
    return range(round_up(bounds.min_nodes, pool.step), max_size + 1, pool.step)
