"""Runs one load from a terminal: says what will be sent, shows progress and keeps the results on Ctrl-C."""

import gc
import sys

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from pdbench.client import drive
from pdbench.load import Load
from pdbench.outcome import Outcome
from pdbench.report import Report
from pdbench.stream import printable
from pdbench.summary import summarize
from pdbench.target import Target, resolve
from pdcluster.errors import UserError


def run(target: Target, load: Load, max_concurrency: int | None) -> Report:
    target = uvloop.run(resolve(target))
    _announce(target, load)
    console = Console(stderr=True)
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        "requests, {task.fields[failed]} failed",
        TimeElapsedColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=2,  # Drawing holds the interpreter, and so delays the timestamps.
    )
    bar = progress.add_task("", total=len(load), failed=0)
    outcomes: list[Outcome] = []
    failed = 0

    def record(outcome: Outcome) -> None:
        nonlocal failed
        outcomes.append(outcome)
        failed += outcome.error is not None
        progress.update(bar, advance=1, failed=failed)

    interrupted = False
    gc.freeze()  # A full collection over the imported modules would show up as a gap in every stream.
    try:
        with progress:
            uvloop.run(drive(target, load, max_concurrency=max_concurrency, on_outcome=record))
    except KeyboardInterrupt:
        interrupted = True
    finally:
        gc.unfreeze()
    return Report(target.endpoint, target.model, load.seed, len(load), interrupted, summarize(outcomes))


def _announce(target: Target, load: Load) -> None:
    too_long = sum(not target.fits(arrival.input_len, arrival.output_len) for arrival in load.arrivals)
    limit = f"the server's max_model_len of {target.max_model_len} tokens, prompt and answer together"
    if too_long == len(load):
        raise UserError(f"every request is longer than {limit}")
    span_s = load.arrivals[-1].at_s
    pace = f" over {span_s:,.1f} s" if span_s else ""
    model = printable(str(target.model))
    print(f"Sending {len(load):,} requests{pace} to {model} at {target.endpoint} (seed {load.seed})", file=sys.stderr)
    if too_long:
        print(f"{too_long:,} of them will count as failed without being sent: longer than {limit}", file=sys.stderr)
