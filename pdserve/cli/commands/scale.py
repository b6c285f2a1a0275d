"""`pdctl scale` and `pdctl autoscale`."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from pdserve.cli.admin import Admin, with_admin
from pdserve.cli.terminal import printable
from pdserve.cli.waiting import Timeout, Wait, wait_for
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
    if not parse_counts(counts or []) and pin is None:  # A typo needs no router to be found.
        raise UserError("give counts such as prefill=4 decode=8, or --pin or --unpin")
    answer = admin.call("scale", {"counts": " ".join(counts or []), "pool": pool, "pin": bool(pin)})
    stored = answer["pools"]
    reached = {name: record["counts"] for name, record in stored.items()}
    said: set[str] = set()

    def waiting_for() -> list[str]:
        progress = admin.call("scale")
        reasons = []
        for name, record in stored.items():
            if name not in progress and not any(record["counts"].values()):
                continue  # A pool with no nodes, and none wanted, is no more.
            if name not in progress or progress[name]["serial"] < record["serial"]:
                return ["the router has not heard of the change"]  # Another router may answer, a moment behind.
            reached[name] = progress[name]["wanted"]  # The planner, or another operator, may have moved on.
            for remark in set(progress[name]["remarks"]) - said:
                print(printable(remark), flush=True)
                said.add(remark)
            reasons += progress[name]["waiting_for"]
        return reasons if wait else []

    wait_for(waiting_for, timeout_s)
    for name, record in stored.items():
        outcome = f"{'The wanted counts are' if said or not wait else 'Now at'} {format_counts(reached[name])}."
        _tell(answer, name, outcome + (f" {_outlook(record)}" if answer["planned"] else ""))


@with_admin
def autoscale(
    admin: Admin,
    switch: Annotated[Switch, typer.Argument(metavar="on|off", help="Whether the planner may add and remove nodes.")],
    least: Annotated[
        int | None, typer.Option("--min", min=1, max=999_999, help="The fewest nodes.", show_default="as before, or 1")
    ] = None,
    most: Annotated[
        int | None,
        typer.Option("--max", min=1, max=999_999, help="The most.", show_default="as before, or all that fit"),
    ] = None,
    pool: Pool = None,
) -> None:
    """Let the planner change the number of nodes to meet the SLO, as well as their roles."""
    if switch is Switch.OFF and (least or most):
        raise UserError("--min and --max go with `autoscale on`")
    answer = admin.call("autoscale", {"on": switch is Switch.ON, "least": least, "most": most, "pool": pool})
    for name, record in answer["pools"].items():
        if bounds := record["autoscale"]:
            _tell(answer, name, f"Autoscale is on: the planner keeps {bounds['least']} to {bounds['most']} nodes.")
        else:
            _tell(answer, name, f"Autoscale is off: the total stays at {sum(record['counts'].values())}.")


def _outlook(record: dict[str, Any]) -> str:
    if record["frozen"]:
        return "The counts are pinned until `pdctl scale --unpin`."
    moved = "the split and the total" if record["autoscale"] else "the split"
    return f"The planner will move {moved} to meet the SLO; `pdctl scale --pin` stops that."


def _tell(answer: dict[str, Any], pool: str, text: str) -> None:
    print(printable(f"Pool {pool}: {text}" if answer["several"] else text))
