"""`pdctl role` and `pdctl drain`."""

import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pdcluster.errors import UserError
from pdcluster.settings import Role
from pdctl.admin import Admin, CaFile, Token, Url

Node = Annotated[str, typer.Argument(metavar="NODE", help="A node's id, or the start of one.")]
Wait = Annotated[bool, typer.Option(help="Wait until it is done.")]
Timeout = Annotated[float, typer.Option("--timeout", min=0, help="Seconds to wait.")]

_POLL_S = 0.05


def role(
    node: Node,
    new_role: Annotated[Role, typer.Argument(metavar="ROLE", help="prefill, decode or mixed.")],
    wait: Wait = True,
    timeout_s: Timeout = 120,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Give a node another role, or put a drained node back to work. Its streams move or finish."""

    def pending(found: dict[str, Any]) -> str:
        if found["state"] != "ready":
            return f"it is {found['state']}"
        if found["reported_role"] != new_role:
            return "it has not heard of the change"
        return f"{count} streams are moving" if (count := found["streams"]["migrating"]) else ""

    admin = Admin(url, token, ca_file)
    node_id = admin.call("role", {"node": node, "role": new_role})["id"]
    if wait:
        _wait(admin, node_id, pending, timeout_s)
    print(f"{node_id} is {'now' if wait else 'becoming'} a {new_role} node.")


def drain(
    node: Node,
    wait: Wait = True,
    timeout_s: Timeout = 120,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Move a node's streams elsewhere. It stays up and idle until `pdctl role` gives it work again."""

    def pending(found: dict[str, Any]) -> str:
        if found["state"] == "draining":
            return f"{found['running'] + found['waiting']} sequences are left"
        return "" if found["state"] == "drained" else f"it is {found['state']}"

    admin = Admin(url, token, ca_file)
    node_id = admin.call("drain", {"node": node})["id"]
    if wait:
        _wait(admin, node_id, pending, timeout_s)
    print(f"{node_id} is {'drained' if wait else 'draining'}.")


def _wait(admin: Admin, node_id: str, pending: Callable[[dict[str, Any]], str], timeout_s: float) -> None:
    began = shown_at = time.monotonic()
    shown = ""
    while True:
        found = next((node for node in admin.call("status")["nodes"] if node["id"] == node_id), None)
        if found is None:
            raise UserError(f"{node_id} has left the cluster")
        if not (reason := pending(found)):
            return
        now = time.monotonic()
        if now - began > timeout_s:
            raise UserError(f"{node_id} is not done after {timeout_s:g} s: {reason}. The change still stands")
        if reason != shown and now - shown_at > 0.5:
            print(f"waiting for {node_id}: {reason}", file=sys.stderr)
            shown, shown_at = reason, now
        time.sleep(_POLL_S)
