"""`pdctl ui`."""

import sys

from pdserve.cli.admin import Admin, with_admin
from pdserve.cli.terminal import printable


@with_admin
def ui(admin: Admin) -> None:
    """Print a link to the live page: roles, load, latency and the planner's decisions."""
    key = admin.call("live/key")["key"]
    url, forward = admin.locate()
    if forward:
        print(printable(f"Run `{forward}`, and open this link:"), file=sys.stderr)
    print(printable(f"{url}/ui#key={key}"))
