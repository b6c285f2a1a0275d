"""Chooses the path to one lender: the best that works, the next one when it fails, and the best again once it heals."""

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
# After every path has failed, reads fail at once for this long, so that a queue of reads pays for only one timeout.
OUTAGE_S = 1.0
# A lender that stalled on one path has this long to answer on the next.
SECOND_CHANCE_S = 1.0
# A lender that stalls on this many paths is taken to be frozen, and the remaining paths are not tried.
_MAX_STALLS = 2

T = TypeVar("T")


@dataclass
class Transfer:
    path: str
    size_bytes: int
    duration_s: float  # This is the copy alone, without the time spent queueing or connecting.


@dataclass(frozen=True)
class _Ban:
    reason: str
    length_s: float
    until: float


@dataclass(frozen=True)
class _Retry:
    """An attempt, in the background, to open a better path again."""

    path: str
    link: Future[Link]


class Route:
    """Only one thread may use a route.

    `obstacles` has every path, best first, with what rules it out for this pair of agents, or None.
    `open_link(path, timeout_s)` returns a link that has passed the probe. `wake` asks for a call of `maintain`.
    """

    def __init__(
        self,
        lender: str,
        obstacles: dict[str, str | None],
        open_link: Callable[[str, float], Link],
        wake: Callable[[], None],
    ) -> None:
        self.link: Link | None = None
        self._path = ""
        self._lender = lender
        self._obstacles = obstacles
        self._open_link = open_link
        self._wake = wake
        self._bans: dict[str, _Ban] = {}
        self._outage: _Ban | None = None
        # Banned paths are retried on another thread, so that one which still stalls does not hold up working reads.
        self._retry_thread = ThreadPoolExecutor(1, "kvtransfer-probe")
        self._retry: _Retry | None = None

    def connect(self) -> str:
        return self._with_link(lambda _: self._path)

    def read(self, key: bytes, source: Sequence[int], target: Sequence[int], span: Span) -> Transfer:
        duration_s = self._with_link(lambda link: link.read(key, source, target, span) if source else 0.0)
        self._bans.pop(self._path, None)
        return Transfer(path=self._path, size_bytes=len(source) * span.size_bytes, duration_s=duration_s)

    def maintain(self) -> None:
        """Moves to a better path that works again, and drops the link to a lender that has left."""
        retry = self._retry
        if retry and retry.link.done():
            self._retry = None
            if error := retry.link.exception():
                self._ban(retry.path, error)
            elif self.link is None or retry.path in self._better_paths():
                self._adopt(retry.path, retry.link.result())
            else:
                retry.link.result().close()
        # A lender sends nothing unless it is asked, so a readable channel means that it has left.
        if self.link and self.link.channel.wait(0):
            log.info("Lender %s has left", self._lender)
            self._drop_link()

    def close(self) -> None:
        self._drop_link()
        self._retry_thread.shutdown()
        if self._retry and not self._retry.link.exception():
            self._retry.link.result().close()

    def _with_link(self, action: Callable[[Link], T]) -> T:
        """Runs the action on the current link. If there is none or it fails, tries the other paths in turn."""
        if self.link:
            self._retry_better_path()
        elif self._outage and time.monotonic() < self._outage.until:
            raise TransferError(self._outage.reason)
        failed: list[str] = []
        num_stalls = 0
        while num_stalls < _MAX_STALLS:
            path = self._path if self.link else self._next_path(failed)
            if path is None:
                break
            try:
                link = self.link
                if link is None:
                    link = self._open_link(path, SECOND_CHANCE_S if num_stalls else STALL_S)
                    self._adopt(path, link)
                return action(link)
            except NotLentError:
                raise
            except Exception as error:
                if self.link:
                    log.warning("Path %s to lender %s failed: %s", path, self._lender, explain(error))
                self._drop_link()
                self._ban(path, error)
                failed.append(path)
                if isinstance(error, StalledError):
                    num_stalls += 1
        reason = f"no path to lender {self._lender} ({self._explain_unused(list(self._obstacles))})"
        self._outage = _Ban(reason=reason, length_s=OUTAGE_S, until=time.monotonic() + OUTAGE_S)
        self._bans.clear()  # The lender was at fault, and not any one path.
        raise TransferError(reason)

    def _next_path(self, failed: list[str]) -> str | None:
        """Returns the best path that has not been tried. A banned path is the last resort."""
        untried = [path for path, obstacle in self._obstacles.items() if not obstacle and path not in failed]
        return min(untried, key=self._is_banned, default=None)

    def _retry_better_path(self) -> None:
        due = [path for path in self._better_paths() if not self._obstacles[path] and not self._is_banned(path)]
        if due and not self._retry:
            link = self._retry_thread.submit(self._open_link, due[0], STALL_S)
            self._retry = _Retry(path=due[0], link=link)
            link.add_done_callback(lambda _: self._wake())

    def _adopt(self, path: str, link: Link) -> None:
        self._drop_link()
        self._path = path
        self.link = link
        passed_over = self._explain_unused(self._better_paths())
        log.info("Reading from lender %s over %s%s", self._lender, path, f" ({passed_over})" if passed_over else "")

    def _drop_link(self) -> None:
        link = self.link
        self.link = None
        if link:
            link.close()

    def _ban(self, path: str, error: BaseException) -> None:
        earlier = self._bans.get(path)
        length_s = min(2 * earlier.length_s, LONGEST_BAN_S) if earlier else FIRST_BAN_S
        self._bans[path] = _Ban(reason=explain(error), length_s=length_s, until=time.monotonic() + length_s)

    def _is_banned(self, path: str) -> bool:
        return path in self._bans and time.monotonic() < self._bans[path].until

    def _better_paths(self) -> list[str]:
        best_first = list(self._obstacles)
        return best_first[: best_first.index(self._path)]

    def _explain_unused(self, paths: list[str]) -> str:
        reasons = {path: self._bans[path].reason if path in self._bans else self._obstacles[path] for path in paths}
        return "; ".join(f"{path}: {reason}" for path, reason in reasons.items() if reason)
