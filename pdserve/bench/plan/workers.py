"""Runs simulations on all of the machine's cores, and shows their progress."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from pdserve.bench.plan.study import Measure
from pdserve.common.errors import UserError

Pending = Future[Measure | None]


class Workers:
    def __init__(self, pool: ProcessPoolExecutor, progress: Progress) -> None:
        self._pool = pool
        self._progress = progress
        self._bar = progress.add_task("", total=None)
        self._started = 0

    def start(self, job: Callable[[], Measure | None], describe: Callable[[Measure | None], str]) -> Pending:
        """Runs `job` in a worker, so it must be picklable. `describe` makes a line of progress from its result."""

        def on_done(pending: Pending) -> None:
            if not pending.cancelled() and pending.exception() is None:
                self._progress.advance(self._bar)
                self._progress.console.out(describe(pending.result()), highlight=False)

        self._started += 1
        self._progress.update(self._bar, total=self._started)
        pending = self._pool.submit(job)
        pending.add_done_callback(on_done)
        return pending


@contextlib.contextmanager
def workers() -> Iterator[Workers]:
    console = Console(stderr=True)
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        "layouts so far",
        TimeElapsedColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
    )
    earlier_children = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")  # The progress bar has a thread, so forking is not safe.
    num_cores = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(max_workers=num_cores, mp_context=context, initializer=_follow_parent) as pool, progress:
        try:
            yield Workers(pool, progress)
        except BrokenProcessPool as error:
            raise UserError("a simulation's process was killed; if memory ran out, lower --duration") from error
        except BaseException:
            for worker in set(multiprocessing.active_children()) - earlier_children:
                worker.kill()  # Otherwise the pool would wait for every job to finish.
            raise


def _follow_parent() -> None:
    """Makes a worker leave Ctrl-C to its parent, and exit when the parent ends in any way."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
