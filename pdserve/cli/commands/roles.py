"""`pdctl role` and `pdctl drain`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from pdserve.cli.client.admin import Admin, Timeout, Wait, wait_for, with_admin
from pdserve.common.errors import UserError
from pdserve.common.settings import Role
from pdserve.common.wording import counted

Node = Annotated[str, typer.Argument(metavar="NODE", help="A node's id or its start, or a pod for all of its nodes.")]


@with_admin
def role(
    admin: Admin,
    node: Node,
    new_role: Annotated[Role, typer.Argument(metavar="ROLE", help="prefill, decode or mixed.")],
    wait: Wait = True,
    timeout_s: Timeout = 120,
) -> None:
    """Give a node another role, or put a drained node back to work. Its streams move or finish."""

    def pending_reason(status: dict[str, Any]) -> str | None:
        if status["state"] != "ready":
            return f"is {status['state']}"
        if status["reported_role"] != new_role:
            return "has not heard of the change"
        if num_migrating := status["streams"]["migrating"]:
            return f"has {counted(num_migrating, 'stream')} moving"
        return None

    node_ids = admin.call("role", {"node": node, "role": new_role})["ids"]
    if wait:
        _wait_for_nodes(admin, node_ids, pending_reason, timeout_s)
    for node_id in node_ids:
        print(f"{node_id} is {'now' if wait else 'becoming'} a {new_role} node.")


@with_admin
def drain(admin: Admin, node: Node, wait: Wait = True, timeout_s: Timeout = 120) -> None:
    """Move a node's streams elsewhere. It stays up and idle until `pdctl role` gives it work again."""

    def pending_reason(status: dict[str, Any]) -> str | None:
        if status["state"] == "drained":
            return None
        if status["state"] == "draining":
            return f"has {counted(status['running'] + status['waiting'], 'sequence')} left"
        return f"is {status['state']}"

    node_ids = admin.call("drain", {"node": node})["ids"]
    if wait:
        _wait_for_nodes(admin, node_ids, pending_reason, timeout_s)
    for node_id in node_ids:
        print(f"{node_id} is {'drained' if wait else 'draining'}.")


def _wait_for_nodes(
    admin: Admin, node_ids: list[str], pending_reason: Callable[[dict[str, Any]], str | None], timeout_s: float
) -> None:
    """Waits until `pending_reason` returns None for the status of each of these nodes."""

    def pending_reasons() -> list[str]:
        statuses = {status["id"]: status for status in admin.call("status")["nodes"]}
        reasons = []
        for node_id in node_ids:
            if node_id not in statuses:
                raise UserError(f"{node_id} has left the cluster")
            if reason := pending_reason(statuses[node_id]):
                reasons.append(f"{node_id} {reason}")
        return reasons

    wait_for(pending_reasons, timeout_s)
