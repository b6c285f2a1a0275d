"""Runs one load from a terminal: says what will be sent, shows progress and keeps the results on Ctrl-C."""

import asyncio
import gc
import sys
from collections.abc import Callable, Sequence

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from pdserve.bench.goodput import Slo
from pdserve.bench.load.client import drive
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.requests import Load
from pdserve.bench.load.results import Report
from pdserve.bench.load.target import Target, resolve
from pdserve.bench.load.traces import Arrival
from pdserve.bench.report.wording import printable
from pdserve.common.errors import UserError
from pdserve.common.runtime.tasks import first_of
from pdserve.common.wording import counted


def run(target: Target, load: Load, max_concurrency: int | None, slo: Slo | None = None) -> Report:
    target = uvloop.run(resolve(target))
    span_s = load.arrivals[-1].at_s
    pace = f" over {span_s:,.1f} s" if span_s else ""
    model = printable(str(target.model))
    requests = counted(len(load), "request")
    print(f"Sending {requests}{pace} to {model} at {target.endpoint} (seed {load.seed})", file=sys.stderr)
    announce_overlong(target, load.arrivals)
    outcomes: list[Outcome] = []
    interrupted = False
    try:
        send(target, load, outcomes.append, expected=len(load), max_concurrency=max_concurrency)
    except KeyboardInterrupt:
        interrupted = True
    return Report.of(target, load.seed, len(load), outcomes, slo, interrupted=interrupted)


def send(
    target: Target,
    load: Load,
    on_outcome: Callable[[Outcome], bool | None],
    *,
    expected: int,
    max_concurrency: int | None = None,
) -> None:
    """Calls `on_outcome` as each request ends. Once it returns True, the requests still in flight are cancelled.

    `expected` is the number of requests at which the progress bar is full.
    """
    console = Console(stderr=True)
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        "requests, {task.fields[failed]} failed",
        TimeElapsedColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=2,  # Drawing holds the GIL, and so delays the timestamps of chunks.
    )
    bar = progress.add_task("", total=expected, failed=0)
    should_stop = asyncio.Event()
    num_ended = 0
    num_failed = 0

    def record(outcome: Outcome) -> None:
        nonlocal num_ended, num_failed
        num_ended += 1
        if outcome.error is not None:
            num_failed += 1
        progress.update(bar, completed=min(num_ended, expected), failed=num_failed)
        if on_outcome(outcome):
            should_stop.set()

    gc.freeze()  # A full collection over the imported modules would show up in the ITL of every stream.
    try:
        with progress:
            driving = drive(target, load, max_concurrency=max_concurrency, on_outcome=record)
            uvloop.run(first_of(driving, should_stop.wait()))
    finally:
        gc.unfreeze()


def announce_overlong(target: Target, arrivals: Sequence[Arrival]) -> None:
    """Warns of the requests that are too long for the server, and raises if all are."""
    num_too_long = sum(not target.fits(arrival.input_len, arrival.output_len) for arrival in arrivals)
    limit = f"the server's max_model_len of {target.max_model_len} tokens, prompt and answer together"
    if num_too_long == len(arrivals):
        raise UserError(f"every request is longer than {limit}")
    if num_too_long:
        print(
            f"Of {len(arrivals):,} requests, {num_too_long:,} will count as failed without being sent:"
            f" longer than {limit}. --max-input-len leaves long prompts out.",
            file=sys.stderr,
        )
