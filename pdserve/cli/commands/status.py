"""`pdctl status`."""

import json
import sys
import time
from typing import Annotated, Any

import typer

from pdserve.cli.admin import Admin, TransientError, with_admin
from pdserve.cli.terminal import print_table, printable
from pdserve.common.counts import format_counts
from pdserve.common.errors import UserError
from pdserve.common.wording import counted, is_called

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
            cluster["nodes"] = [node for node in cluster["nodes"] if is_called(name, node["id"], node["pod"])]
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
    several = len(cluster["pools"]) > 1
    if cluster["nodes"]:
        rows: list[list[object]] = [[*_HEADER, "POOL"], *([*_row(node), node["pool"]] for node in cluster["nodes"])]
        print_table([row if several else row[:-1] for row in rows])
    else:
        print("There is no node.")
    if slo := cluster["slo"]:
        print(f"SLO: the first token in {slo['ttft_s'] * 1000:g} ms, and the next ones in {slo['gap_s'] * 1000:g} ms")
    for pool in cluster["pools"]:
        if pool["wanted"]:
            print(printable(f"Wanted{' in pool ' + pool['name'] if several else ''}: {_wanted(pool, bool(slo))}"))
        if slo and (decision := pool["decision"]):
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(decision["time"]))
            print(printable(f"Last decision, {when}: {decision['message']}"))
    for node in cluster["nodes"]:
        if node["detail"]:
            print(printable(f"{node['id']} is {node['state']}: {node['detail']}"))
        if node.get("standby"):
            print(printable(f"{node['id']} gets no new requests: {node['standby']}"))
        if node["differences"]:
            print(printable(f"{node['id']} cannot share KV with the others: {', '.join(node['differences'])}"))


def _wanted(pool: dict[str, Any], planned: bool) -> str:
    notes = [f"{pool['gpus']} GPUs in use"] if pool["gpus"] > pool["nodes"] else []
    if planned and pool["pinned"]:
        notes.append("pinned")
    if planned and (bounds := pool["autoscale"]):
        notes.append(f"autoscale {bounds['min']} to {bounds['max']} nodes")
    return format_counts(pool["wanted"]) + (f" ({', '.join(notes)})" if notes else "")


def _row(node: dict[str, Any]) -> list[object]:
    paths = ", ".join(sorted(set(node["paths"].values())))
    size = node["tensor_parallel_size"]
    device = "simulated" if node["backend"] == "sim" else "CPU"
    return [
        node["id"],
        node["role"] + (" (pinned)" if node["pinned"] else ""),
        node["state"],
        node["pod"] or node["host"],
        ", ".join(node["gpus"]) or (device if size == 1 else f"{device} x{size}"),
        *(node["running"], node["waiting"]),
        f"{node['kv_blocks_in_use']}/{node['kv_blocks']}",
        f"{node['kv_bytes_received'] / 1e6:,.1f} MB" + (f" ({paths})" if paths else ""),
        counted(node["prompt_tokens_computed"], "token"),
    ]
