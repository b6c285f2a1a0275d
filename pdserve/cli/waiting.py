"""Waits for a change to take effect, and shows what it is waiting for."""

import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer

from pdserve.cli.admin import TransientError
from pdserve.cli.terminal import printable
from pdserve.common.errors import UserError

Wait = Annotated[bool, typer.Option(help="Wait until it is done.")]
Timeout = Annotated[float, typer.Option("--timeout", min=0, help="Seconds to wait.")]

_QUIET_S = 0.5


def wait_for(reasons: Callable[[], list[str]], timeout_s: float) -> None:
    began = time.monotonic()
    shown: list[str] = []
    while True:
        try:
            waiting = reasons()
        except TransientError as error:  # The change is stored, so another router will finish it.
            waiting = [str(error)]
        if not waiting:
            return
        waited_s = time.monotonic() - began
        if waited_s > timeout_s:
            raise UserError(printable(f"not done after {timeout_s:g} s, but the change stands: {'; '.join(waiting)}"))
        if waited_s > _QUIET_S:
            for reason in waiting:
                if reason not in shown:
                    print(f"waiting: {printable(reason)}", file=sys.stderr)
            shown = waiting
        time.sleep(0.05 if waited_s < 2 else _QUIET_S)
