"""Each lender has a thread and a queue for the reads from it, so that a stuck lender holds up no other."""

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

# A peer stops after this long without a job. It is long because mapping or registering a large pool again would delay
# the next read.
IDLE_S = 600.0
# The same, for a lender that has left or cannot be reached.
LINKLESS_IDLE_S = 2.0

T = TypeVar("T")


class Peer:
    def __init__(self, make_route: Callable[[Callable[[], None]], Route], on_exit: Callable[["Peer"], None]) -> None:
        self._route = make_route(self._wake)
        self._on_exit = on_exit
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Future[Any], Callable[[Route], Any]]] = deque()
        self._stopped = False
        self._wakeup_fd = os.eventfd(0)
        self._thread = threading.Thread(target=self._run, name="kvtransfer-borrow", daemon=True)
        self._thread.start()

    def submit(self, future: Future[T], job: Callable[[Route], T]) -> bool:
        """Queues the job. Returns False if this peer has stopped, in which case a new one must take the job."""
        with self._lock:
            if self._stopped:
                return False
            self._jobs.append((future, job))
            self._wake()
            return True

    def stop(self) -> None:
        """Lets the read in flight finish, and fails the reads that are queued."""
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self._wake()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # A future's callback may close the agent.
            self._thread.join()

    def _wake(self) -> None:
        os.eventfd_write(self._wakeup_fd, 1)

    def _run(self) -> None:
        try:
            last_used = time.monotonic()
            while not self._stopped:
                self._route.maintain()
                if self._jobs:
                    future, job = self._jobs.popleft()
                    self._run_job(future, job)
                    last_used = time.monotonic()
                else:
                    idle_s = IDLE_S if self._route.link else LINKLESS_IDLE_S
                    self._wait_for_work(deadline=last_used + idle_s)
        finally:
            self.stop()
            for future, _ in self._jobs:
                if future.set_running_or_notify_cancel():
                    future.set_exception(TransferError("the agent is closed"))
            self._route.close()
            os.close(self._wakeup_fd)
            self._on_exit(self)

    def _run_job(self, future: Future[T], job: Callable[[Route], T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            result = job(self._route)
        except Exception as error:
            # Make a new error, because the old one's traceback could keep a dead lender's memory mapped.
            future.set_exception(TransferError(explain(error)))
        else:
            future.set_result(result)

    def _wait_for_work(self, deadline: float) -> None:
        """Waits for a wake-up, or for the lender to leave. If neither comes by the deadline, the peer stops."""
        poller = select.poll()
        poller.register(self._wakeup_fd, select.POLLIN)
        if self._route.link:
            poller.register(self._route.link.channel, select.POLLIN)
        timeout_s = max(deadline - time.monotonic(), 0)
        ready = dict(poller.poll(timeout_s * 1000))
        if self._wakeup_fd in ready:
            os.eventfd_read(self._wakeup_fd)
        elif not ready:
            with self._lock:
                if not self._jobs:
                    self._stopped = True
