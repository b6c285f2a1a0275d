"""Work that is done in parts, as one future."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from kvtransfer import TransferError

T = TypeVar("T")


class Joined(Future[T], Generic[T]):
    """Done once every part is. Unless it `fails_fast`, that holds after an error too: others may still write blocks."""

    def __init__(
        self,
        parts: Sequence[Future[T]],
        combine: Callable[[list[T]], T],
        on_cancel: Callable[[], None] = lambda: None,
        *,
        fails_fast: bool = False,
    ) -> None:
        super().__init__()
        self._parts = parts
        self._combine = combine
        self._on_cancel = on_cancel
        self._fails_fast = fails_fast
        self._unfinished = len(parts)
        self._counting = threading.Lock()
        self.set_running_or_notify_cancel()
        for part in parts:
            part.add_done_callback(self._part_done)

    def cancel(self) -> bool:
        """Drops the parts that have not started. It then ends with an error, once the rest have ended."""
        for part in self._parts:
            part.cancel()
        self._on_cancel()
        return False

    def _part_done(self, part: Future[T]) -> None:
        with self._counting:
            self._unfinished -= 1
            if not self._parts or (self._unfinished and not (self._fails_fast and error_of(part))):
                return
            # They refer back to this, and a cycle would wait for the collector.
            parts = self._parts
            self._parts = ()
        if error := next(filter(None, (error_of(each) for each in parts if each.done())), None):
            self.set_exception(error)
            return
        try:
            result = self._combine([each.result() for each in parts])
        except Exception as failure:  # Raised from a callback, it would leave this future pending for ever.
            self.set_exception(failure)
        else:
            self.set_result(result)


def error_of(future: Future[T]) -> BaseException | None:
    return TransferError("abandoned") if future.cancelled() else future.exception()
