"""`pdctl scale`."""

from typing import Annotated

import typer

from pdcluster.counts import format_counts, parse_counts
from pdctl.admin import Admin, with_admin
from pdctl.table import printable
from pdctl.waiting import Timeout, Wait, wait_for


@with_admin
def scale(
    admin: Admin,
    counts: Annotated[list[str], typer.Argument(metavar="ROLE=COUNT...", help="Such as prefill=4 decode=8.")],
    wait: Wait = True,
    timeout_s: Timeout = 1800,
) -> None:
    """Set how many nodes each role has. Roles change first; only then are nodes added or removed."""
    parse_counts(counts)  # A typo needs no router to be found.
    wanted = admin.call("scale", {"counts": " ".join(counts)})["wanted"]
    said: set[str] = set()

    def waiting_for() -> list[str]:
        progress = admin.call("scale")
        if progress["wanted"] != wanted:  # Another router may answer, a moment behind.
            return [f"the router has the counts {format_counts(progress['wanted'] or {})}"]
        for remark in set(progress["remarks"]) - said:
            print(printable(remark), flush=True)
            said.add(remark)
        return list(progress["waiting_for"]) if wait else []

    wait_for(waiting_for, timeout_s)
    print(f"The wanted counts are {format_counts(wanted)}." if said or not wait else f"Now at {format_counts(wanted)}.")
