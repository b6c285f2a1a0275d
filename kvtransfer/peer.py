"""The thread that works through the reads from one lender, so that a stuck lender holds up no other."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvtransfer.errors import TransferError, explain
from kvtransfer.route import Route

IDLE_S = 600.0  # long, because mapping or registering a large pool again would delay the next read
LINKLESS_IDLE_S = 2.0  # for a lender that has left or cannot be reached

T = TypeVar("T")


class Peer:
    def __init__(self, make_route: Callable[[Callable[[], None]], Route], on_exit: Callable[["Peer"], None]) -> None:
        self._route = make_route(self._wake)
        self._on_exit = on_exit
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Future[Any], Callable[[Route], Any]]] = deque()
        self._retired = False
        self._bell = os.eventfd(0)
        self._thread = threading.Thread(target=self._run, name="kvtransfer-borrow", daemon=True)
        self._thread.start()

    def submit(self, future: Future[T], job: Callable[[Route], T]) -> bool:
        """False if this peer has retired, and a new one must take the job."""
        with self._lock:
            if self._retired:
                return False
            self._jobs.append((future, job))
            self._wake()
            return True

    def retire(self) -> None:
        """Lets the read in flight end, and fails those that wait."""
        with self._lock:
            if not self._retired:
                self._retired = True
                self._wake()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # a future's callback may close the agent
            self._thread.join()

    def _wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def _run(self) -> None:
        try:
            last_used = time.monotonic()
            while not self._retired:
                self._route.tend()
                if self._jobs:
                    self._perform(*self._jobs.popleft())
                    last_used = time.monotonic()
                else:
                    self._rest(until=last_used + (IDLE_S if self._route.link else LINKLESS_IDLE_S))
        finally:
            self.retire()
            for future, _ in self._jobs:
                if future.set_running_or_notify_cancel():
                    future.set_exception(TransferError("the agent is closed"))
            self._route.close()
            os.close(self._bell)
            self._on_exit(self)

    def _perform(self, future: Future[T], job: Callable[[Route], T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            result = job(self._route)
        except Exception as error:
            # A new error, because the old one's traceback could keep a dead lender's memory mapped.
            future.set_exception(TransferError(explain(error)))
        else:
            future.set_result(result)

    def _rest(self, until: float) -> None:
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        if self._route.link:
            poller.register(self._route.link.channel, select.POLLIN)
        ready = dict(poller.poll(max(until - time.monotonic(), 0) * 1000))
        if self._bell in ready:
            os.eventfd_read(self._bell)
        elif not ready:
            with self._lock:
                self._retired = self._retired or not self._jobs
