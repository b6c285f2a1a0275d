"""Joins the futures of work that is done in parts, such as one part on each rank, into one future."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from kvtransfer import TransferError

T = TypeVar("T")


class JoinedFuture(Future[T], Generic[T]):
    """This is done once every part is done.

    Unless `fail_fast` is set, that holds after an error too, because the other parts may still be writing to blocks.
    """

    def __init__(
        self,
        parts: Sequence[Future[T]],
        combine: Callable[[list[T]], T],
        on_cancel: Callable[[], None] = lambda: None,
        *,
        fail_fast: bool = False,
    ) -> None:
        super().__init__()
        self._parts = parts
        self._combine = combine
        self._on_cancel = on_cancel
        self._fail_fast = fail_fast
        self._num_unfinished = len(parts)
        self._lock = threading.Lock()
        self.set_running_or_notify_cancel()
        for part in parts:
            part.add_done_callback(self._part_done)

    def cancel(self) -> bool:
        """Cancels the parts that have not started. The future then fails, but only once the other parts have ended."""
        for part in self._parts:
            part.cancel()
        self._on_cancel()
        return False

    def _part_done(self, part: Future[T]) -> None:
        with self._lock:
            self._num_unfinished -= 1
            if not self._parts:  # An earlier part has failed fast.
                return
            fails_now = self._fail_fast and error_of(part) is not None
            if self._num_unfinished and not fails_now:
                return
            # The parts refer back to this future, and such a cycle would have to wait for the garbage collector.
            parts = self._parts
            self._parts = ()
        self._finish(parts)

    def _finish(self, parts: Sequence[Future[T]]) -> None:
        for part in parts:
            error = error_of(part) if part.done() else None
            if error:
                self.set_exception(error)
                return
        try:
            result = self._combine([part.result() for part in parts])
        except Exception as failure:
            # An error that escaped this callback would leave the future pending for ever.
            self.set_exception(failure)
        else:
            self.set_result(result)


def error_of(future: Future[T]) -> BaseException | None:
    return TransferError("abandoned") if future.cancelled() else future.exception()
