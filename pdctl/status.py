"""`pdctl status`."""

import json
import sys
import time
from typing import Annotated, Any

import typer

from pdcluster.counts import format_counts
from pdcluster.errors import UserError
from pdctl.admin import Admin, TransientError, with_admin
from pdctl.table import print_table, printable

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_HEADER = ("NODE", "ROLE", "STATE", "POD/HOST", "DEVICE", "RUNNING", "WAITING", "KV BLOCKS", "KV RECEIVED", "PREFILLED")


@with_admin
def status(
    admin: Admin,
    name: Annotated[
        str | None, typer.Argument(metavar="[NODE]", help="Only this pod, or the node whose id starts so.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, a line each time.")] = False,
) -> None:
    """Show the nodes, their roles and their load."""
    cluster = admin.call("status")
    while True:
        if name:
            start = "node-" + name.removeprefix("node-")
            cluster["nodes"] = [
                node for node in cluster["nodes"] if node["pod"] == name or node["id"].startswith(start)
            ]
            if not cluster["nodes"] and not watch:
                raise UserError(f"there is no node or pod {name!r}")
        if as_json:
            print(json.dumps(cluster, indent=None if watch else 2))
        else:
            if watch:
                print((_CLEAR_SCREEN if sys.stdout.isatty() else "\n") + time.strftime("%H:%M:%S"))
            _print_cluster(cluster)
        if not watch:
            return
        sys.stdout.flush()
        cluster = _next_status(admin)


def _next_status(admin: Admin) -> dict[str, Any]:
    while True:
        time.sleep(1)
        try:
            return admin.call("status")
        except TransientError as error:
            print(printable(error), file=sys.stderr)


def _print_cluster(cluster: dict[str, Any]) -> None:
    if cluster["nodes"]:
        print_table([_HEADER, *map(_row, cluster["nodes"])])
    else:
        print("There is no node.")
    if cluster["wanted"]:
        print(f"Wanted: {format_counts(cluster['wanted'])}")
    for node in cluster["nodes"]:
        if node["detail"]:
            print(printable(f"{node['id']} is {node['state']}: {node['detail']}"))
        if node["differences"]:
            print(printable(f"{node['id']} cannot share KV with the others: {', '.join(node['differences'])}"))


def _row(node: dict[str, Any]) -> list[object]:
    paths = ", ".join(sorted(set(node["paths"].values())))
    return [
        *(node[name] for name in ("id", "role", "state")),
        node["pod"] or node["host"],
        ", ".join(node["gpus"]) or "CPU",
        *(node["running"], node["waiting"]),
        f"{node['kv_blocks_in_use']}/{node['kv_blocks']}",
        f"{node['kv_bytes_received'] / 1e6:,.1f} MB" + (f" ({paths})" if paths else ""),
        f"{node['prompt_tokens_computed']:,} tokens",
    ]
