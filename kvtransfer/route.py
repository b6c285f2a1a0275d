"""The choice of path to one lender: the best that works, the next when it fails, and back when it heals."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from kvtransfer.channel import STALL_S
from kvtransfer.errors import NotLentError, StalledError, TransferError, explain
from kvtransfer.heads import Span
from kvtransfer.transports.base import Link

log = logging.getLogger("kvtransfer")

FIRST_BAN_S = 2.0
LONGEST_BAN_S = 300.0
OUTAGE_S = 1.0  # how long reads fail at once after every path has failed, so that a queue pays for one timeout
SECOND_CHANCE_S = 1.0  # how long a lender that stalled on one path has to answer on the next

T = TypeVar("T")


@dataclass
class Transfer:
    path: str
    size_bytes: int
    duration_s: float  # of the move itself, without queueing or connecting


@dataclass(frozen=True)
class _Ban:
    reason: str
    length_s: float
    until: float


class Route:
    """Used by one thread. `open_link(path, patience_s)` returns a proved link; `wake` asks for a call of `tend`."""

    def __init__(
        self,
        lender: str,
        paths: dict[str, str | None],  # best first, each with what rules it out for this pair, if anything
        open_link: Callable[[str, float], Link],
        wake: Callable[[], None],
    ) -> None:
        self.link: Link | None = None
        self._path = ""
        self._lender = lender
        self._paths = paths
        self._open_link = open_link
        self._wake = wake
        self._bans: dict[str, _Ban] = {}
        self._outage: _Ban | None = None
        # Banned paths are tried again on the side: one that still stalls must not hold up reads that work.
        self._prober = ThreadPoolExecutor(1, "kvtransfer-probe")
        self._retrial: tuple[str, Future[Link]] | None = None

    def connect(self) -> str:
        return self._use(lambda _: self._path)

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> Transfer:
        duration_s = self._use(lambda link: link.read(key, source, target, span) if source else 0.0)
        self._bans.pop(self._path, None)
        return Transfer(self._path, len(source) * span.size_bytes, duration_s)

    def tend(self) -> None:
        """Moves to a better path that has proved itself again, and lets go of a lender that has left."""
        if self._retrial and self._retrial[1].done():
            (path, opened) = self._retrial
            self._retrial = None
            if error := opened.exception():
                self._ban(path, error)
            elif self.link is None or path in self._better_paths():
                self._adopt(path, opened.result())
            else:
                opened.result().close()
        if self.link and self.link.channel.wait(0):  # a lender says nothing unasked, so this is its goodbye
            log.info("Lender %s has left", self._lender)
            self._drop_link()

    def close(self) -> None:
        self._drop_link()
        self._prober.shutdown()
        if self._retrial and not self._retrial[1].exception():
            self._retrial[1].result().close()

    def _use(self, action: Callable[[Link], T]) -> T:
        if self.link:
            self._retry_better_path()
        elif self._outage and time.monotonic() < self._outage.until:
            raise TransferError(self._outage.reason)
        failed: list[str] = []
        stalls = 0
        while stalls < 2 and (path := self._path if self.link else self._next_path(failed)):
            try:
                return action(self.link or self._adopt(path, self._open(path, stalls)))
            except NotLentError:
                raise
            except Exception as error:
                if self.link:
                    log.warning("Path %s to lender %s failed: %s", path, self._lender, explain(error))
                self._drop_link()
                self._ban(path, error)
                failed.append(path)
                stalls += isinstance(error, StalledError)
        reason = f"no path to lender {self._lender} ({self._reasons(list(self._paths))})"
        self._outage = _Ban(reason, OUTAGE_S, time.monotonic() + OUTAGE_S)
        self._bans.clear()  # the lender was at fault, not any one path
        raise TransferError(reason)

    def _open(self, path: str, stalls: int) -> Link:
        return self._open_link(path, SECOND_CHANCE_S if stalls else STALL_S)

    def _next_path(self, failed: list[str]) -> str | None:
        """The best path not yet tried; a banned one only as the last resort."""
        untried = [path for path, obstacle in self._paths.items() if not obstacle and path not in failed]
        return min(untried, key=self._is_banned, default=None)

    def _retry_better_path(self) -> None:
        due = [path for path in self._better_paths() if not self._paths[path] and not self._is_banned(path)]
        if due and not self._retrial:
            opened = self._prober.submit(self._open_link, due[0], STALL_S)
            self._retrial = (due[0], opened)
            opened.add_done_callback(lambda _: self._wake())

    def _adopt(self, path: str, link: Link) -> Link:
        self._drop_link()
        self._path = path
        self.link = link
        passed_over = self._reasons(self._better_paths())
        log.info("Reading from lender %s over %s%s", self._lender, path, f" ({passed_over})" if passed_over else "")
        return link

    def _drop_link(self) -> None:
        link = self.link
        self.link = None
        if link:
            link.close()

    def _ban(self, path: str, error: BaseException) -> None:
        earlier = self._bans.get(path)
        length_s = min(2 * earlier.length_s, LONGEST_BAN_S) if earlier else FIRST_BAN_S
        self._bans[path] = _Ban(explain(error), length_s, time.monotonic() + length_s)

    def _is_banned(self, path: str) -> bool:
        return path in self._bans and time.monotonic() < self._bans[path].until

    def _better_paths(self) -> list[str]:
        order = list(self._paths)
        return order[: order.index(self._path)]

    def _reasons(self, paths: list[str]) -> str:
        reasons = {path: self._bans[path].reason if path in self._bans else self._paths[path] for path in paths}
        return "; ".join(f"{path}: {reason}" for path, reason in reasons.items() if reason)
