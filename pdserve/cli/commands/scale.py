"""`pdctl scale` and `pdctl autoscale`."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from pdserve.cli.client.admin import Admin, Timeout, Wait, wait_for, with_admin
from pdserve.cli.terminal import printable
from pdserve.common.counts import format_counts, parse_counts
from pdserve.common.errors import UserError

Pool = Annotated[str | None, typer.Option(help="The pool that is meant, if nodes have several shapes.")]


class Switch(StrEnum):
    ON = "on"
    OFF = "off"


@with_admin
def scale(
    admin: Admin,
    counts: Annotated[
        list[str] | None, typer.Argument(metavar="ROLE=COUNT...", help="Such as prefill=4 decode=8.")
    ] = None,
    *,
    pin: Annotated[
        bool | None, typer.Option("--pin/--unpin", help="Keep the planner from changing the counts, or let it again.")
    ] = None,
    pool: Pool = None,
    wait: Wait = True,
    timeout_s: Timeout = 1800,
) -> None:
    """Set how many nodes each role has. Roles change first; only then are nodes added or removed."""
    # The counts are parsed here too, so that a typo is reported without looking for a router.
    if not parse_counts(counts or []) and pin is None:
        raise UserError("give counts such as prefill=4 decode=8, or --pin or --unpin")
    answer = admin.call("scale", {"counts": " ".join(counts or []), "pool": pool, "pin": bool(pin)})
    records = answer["pools"]
    desired_counts = {name: record["counts"] for name, record in records.items()}
    printed_remarks: set[str] = set()

    def pending_reasons() -> list[str]:
        progress = admin.call("scale")
        reasons = []
        for name, record in records.items():
            if name not in progress and not any(record["counts"].values()):
                continue  # The router forgets a pool that has no nodes and wants none.
            if name not in progress or progress[name]["serial"] < record["serial"]:
                # This poll may have reached another router, which has not yet seen the new record.
                return ["the router has not heard of the change"]
            # The planner or another operator may have changed the counts again.
            desired_counts[name] = progress[name]["wanted"]
            for remark in set(progress[name]["remarks"]) - printed_remarks:
                print(printable(remark), flush=True)
                printed_remarks.add(remark)
            reasons += progress[name]["waiting_for"]
        return reasons if wait else []

    wait_for(pending_reasons, timeout_s)
    opening = "Now at" if wait and not printed_remarks else "The wanted counts are"
    for name, record in records.items():
        message = f"{opening} {format_counts(desired_counts[name])}."
        if answer["planned"]:
            message += f" {_describe_planner(record)}"
        _print_for_pool(answer, name, message)


@with_admin
def autoscale(
    admin: Admin,
    switch: Annotated[Switch, typer.Argument(metavar="on|off", help="Whether the planner may add and remove nodes.")],
    min_nodes: Annotated[
        int | None, typer.Option("--min", min=1, max=999_999, help="The fewest nodes.", show_default="as before, or 1")
    ] = None,
    max_nodes: Annotated[
        int | None,
        typer.Option("--max", min=1, max=999_999, help="The most.", show_default="as before, or all that fit"),
    ] = None,
    pool: Pool = None,
) -> None:
    """Let the planner change the number of nodes to meet the SLO, as well as their roles."""
    if switch is Switch.OFF and (min_nodes or max_nodes):
        raise UserError("--min and --max go with `autoscale on`")
    request = {"on": switch is Switch.ON, "least": min_nodes, "most": max_nodes, "pool": pool}
    answer = admin.call("autoscale", request)
    for name, record in answer["pools"].items():
        if bounds := record["autoscale"]:
            message = f"Autoscale is on: the planner keeps {bounds['least']} to {bounds['most']} nodes."
        else:
            message = f"Autoscale is off: the total stays at {sum(record['counts'].values())}."
        _print_for_pool(answer, name, message)


def _describe_planner(record: dict[str, Any]) -> str:
    """Says whether the planner will change the counts that the user has just set."""
    if record["frozen"]:
        return "The counts are pinned until `pdctl scale --unpin`."
    moved = "the split and the total" if record["autoscale"] else "the split"
    return f"The planner will move {moved} to meet the SLO; `pdctl scale --pin` stops that."


def _print_for_pool(answer: dict[str, Any], pool: str, text: str) -> None:
    """Prints `text`, after the pool's name if the cluster has several pools."""
    print(printable(f"Pool {pool}: {text}" if answer["several"] else text))
