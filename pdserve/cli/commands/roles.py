"""`pdctl role` and `pdctl drain`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from pdserve.cli.admin import Admin, with_admin
from pdserve.cli.waiting import Timeout, Wait, wait_for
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

    def pending(found: dict[str, Any]) -> str:
        if found["state"] != "ready":
            return f"is {found['state']}"
        if found["reported_role"] != new_role:
            return "has not heard of the change"
        return f"has {counted(count, 'stream')} moving" if (count := found["streams"]["migrating"]) else ""

    for node_id in _settle(admin, admin.call("role", {"node": node, "role": new_role}), pending, wait, timeout_s):
        print(f"{node_id} is {'now' if wait else 'becoming'} a {new_role} node.")


@with_admin
def drain(admin: Admin, node: Node, wait: Wait = True, timeout_s: Timeout = 120) -> None:
    """Move a node's streams elsewhere. It stays up and idle until `pdctl role` gives it work again."""

    def pending(found: dict[str, Any]) -> str:
        if found["state"] == "draining":
            return f"has {counted(found['running'] + found['waiting'], 'sequence')} left"
        return "" if found["state"] == "drained" else f"is {found['state']}"

    for node_id in _settle(admin, admin.call("drain", {"node": node}), pending, wait, timeout_s):
        print(f"{node_id} is {'drained' if wait else 'draining'}.")


def _settle(
    admin: Admin, answer: dict[str, Any], pending: Callable[[dict[str, Any]], str], wait: bool, timeout_s: float
) -> list[str]:
    ids: list[str] = answer["ids"]

    def waiting_for() -> list[str]:
        nodes = {node["id"]: node for node in admin.call("status")["nodes"]}
        if gone := [name for name in ids if name not in nodes]:
            raise UserError(f"{gone[0]} has left the cluster")
        return [f"{name} {reason}" for name in ids if (reason := pending(nodes[name]))]

    if wait:
        wait_for(waiting_for, timeout_s)
    return ids
