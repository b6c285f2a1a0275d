"""`pdctl events`."""

import contextlib
import json
import time
from typing import Annotated

import typer

from pdserve.cli.admin import Admin, TransientError, with_admin
from pdserve.cli.terminal import printable

# Routers behind one address each note the same event, a moment apart.
_SAME_EVENT_S = 2.0


@with_admin
def events(
    admin: Admin,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new events.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each event.")] = False,
) -> None:
    """Show recent deaths, fallbacks, role changes, scaling, the planner's decisions and why the SLO is missed."""
    recent = admin.call("events")["events"]
    newest = 0.0
    printed: dict[str, float] = {}
    while True:
        for event in recent:
            if event["time"] > newest and event["time"] - printed.get(event["message"], 0) > _SAME_EVENT_S:
                when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
                print(
                    json.dumps(event) if as_json else printable(f"{when}  {event['kind']:8}  {event['message']}"),
                    flush=True,
                )
        if not follow:
            return
        printed = {event["message"]: event["time"] for event in recent}
        newest = max([newest, *printed.values()])
        time.sleep(1)
        with contextlib.suppress(TransientError):
            recent = admin.call("events")["events"]
