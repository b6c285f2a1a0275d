"""The commands that show what a cluster is doing: `pdctl status`, `pdctl events` and `pdctl ui`."""

import contextlib
import json
import sys
import time
from typing import Annotated, Any

import typer

from pdserve.cli.client.admin import Admin, TransientError, with_admin
from pdserve.cli.terminal import local_time, print_table, printable
from pdserve.common.counts import format_counts
from pdserve.common.errors import UserError
from pdserve.common.wording import counted, is_called

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_HEADER = ("NODE", "ROLE", "STATE", "POD/HOST", "DEVICE", "RUNNING", "WAITING", "KV BLOCKS", "KV RECEIVED", "PREFILLED")
_POLL_S = 1.0
# Each router behind one address records the same event a moment apart. Equal messages within this time are one event.
_DUPLICATE_WINDOW_S = 2.0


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
                separator = _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
                print(separator + time.strftime("%H:%M:%S"))
            _print_nodes(cluster)
            _print_goals(cluster)
            _print_node_problems(cluster["nodes"])
        if not watch:
            return
        sys.stdout.flush()
        cluster = _next_status(admin)


@with_admin
def events(
    admin: Admin,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new events.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each event.")] = False,
) -> None:
    """Show recent deaths, fallbacks, role changes, scaling, the planner's decisions and why the SLO is missed."""
    recent = admin.call("events")["events"]
    newest_seen = 0.0
    seen_at: dict[str, float] = {}  # The time of each message in the previous poll.
    while True:
        for event in recent:
            is_duplicate = event["time"] - seen_at.get(event["message"], 0) <= _DUPLICATE_WINDOW_S
            if event["time"] > newest_seen and not is_duplicate:
                print(json.dumps(event) if as_json else _event_line(event), flush=True)
        if not follow:
            return
        seen_at = {event["message"]: event["time"] for event in recent}
        newest_seen = max([newest_seen, *seen_at.values()])
        time.sleep(_POLL_S)
        with contextlib.suppress(TransientError):
            recent = admin.call("events")["events"]


@with_admin
def ui(admin: Admin) -> None:
    """Print a link to the live page: roles, load, latency and the planner's decisions."""
    key = admin.call("live/key")["key"]
    url, port_forward = admin.locate()
    if port_forward:
        print(printable(f"Run `{port_forward}`, and open this link:"), file=sys.stderr)
    print(printable(f"{url}/ui#key={key}"))


def _event_line(event: dict[str, Any]) -> str:
    return printable(f"{local_time(event['time'])}  {event['kind']:8}  {event['message']}")


def _next_status(admin: Admin) -> dict[str, Any]:
    """Polls until a router answers, so that --watch outlasts a restart."""
    while True:
        time.sleep(_POLL_S)
        try:
            return admin.call("status")
        except TransientError as error:
            print(printable(error), file=sys.stderr)


def _print_nodes(cluster: dict[str, Any]) -> None:
    nodes = cluster["nodes"]
    if not nodes:
        print("There is no node.")
    elif len(cluster["pools"]) > 1:
        rows = [[*_node_row(node), node["pool"]] for node in nodes]
        print_table([[*_HEADER, "POOL"], *rows])
    else:
        rows = [_node_row(node) for node in nodes]
        print_table([_HEADER, *rows])


def _node_row(node: dict[str, Any]) -> list[object]:
    role = f"{node['role']} (pinned)" if node["pinned"] else node["role"]
    kv_received = f"{node['kv_bytes_received'] / 1e6:,.1f} MB"
    if paths := ", ".join(sorted(set(node["paths"].values()))):
        kv_received += f" ({paths})"
    return [
        node["id"],
        role,
        node["state"],
        node["pod"] or node["host"],
        _describe_devices(node),
        node["running"],
        node["waiting"],
        f"{node['kv_blocks_in_use']}/{node['kv_blocks']}",
        kv_received,
        counted(node["prompt_tokens_computed"], "token"),
    ]


def _describe_devices(node: dict[str, Any]) -> str:
    if node["gpus"]:
        return ", ".join(node["gpus"])
    device = "simulated" if node["backend"] == "sim" else "CPU"
    num_ranks = node["tensor_parallel_size"]
    return device if num_ranks == 1 else f"{device} x{num_ranks}"


def _print_goals(cluster: dict[str, Any]) -> None:
    """Prints the SLO, and each pool's desired counts and the planner's last decision for it."""
    slo = cluster["slo"]
    if slo:
        print(f"SLO: the first token in {slo['ttft_s'] * 1000:g} ms, and the next ones in {slo['gap_s'] * 1000:g} ms")
    for pool in cluster["pools"]:
        if pool["wanted"]:
            label = f"Wanted in pool {pool['name']}" if len(cluster["pools"]) > 1 else "Wanted"
            print(printable(f"{label}: {_describe_desired_counts(pool, has_planner=bool(slo))}"))
        if slo and (decision := pool["decision"]):
            print(printable(f"Last decision, {local_time(decision['time'])}: {decision['message']}"))


def _describe_desired_counts(pool: dict[str, Any], *, has_planner: bool) -> str:
    notes = []
    if pool["gpus"] > pool["nodes"]:
        notes.append(f"{pool['gpus']} GPUs in use")
    if has_planner and pool["pinned"]:
        notes.append("pinned")
    if has_planner and (bounds := pool["autoscale"]):
        notes.append(f"autoscale {bounds['min']} to {bounds['max']} nodes")
    counts = format_counts(pool["wanted"])
    return f"{counts} ({', '.join(notes)})" if notes else counts


def _print_node_problems(nodes: list[dict[str, Any]]) -> None:
    for node in nodes:
        if node["detail"]:
            print(printable(f"{node['id']} is {node['state']}: {node['detail']}"))
        if node["standby"]:
            print(printable(f"{node['id']} gets no new requests: {node['standby']}"))
        if node["differences"]:
            print(printable(f"{node['id']} cannot share KV with the others: {', '.join(node['differences'])}"))
