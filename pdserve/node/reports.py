"""Serves `Watch`: sends a node's state, load and cache events to each router, at a bounded rate."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import HEARTBEAT_S, Context
from pdserve.common.wire.conversation import WRITE_ERRORS
from pdserve.engine import messages

_MIN_INTERVAL_S = 0.03
_MAX_CACHE_EVENTS = 20_000


@dataclass(eq=False)
class _Watcher:
    # What this router has yet to hear: True for cached, False for evicted. A change that undoes an unsent one
    # cancels it, so the size stays bounded however slow the router is.
    changes: dict[int, bool]
    due: asyncio.Event = field(default_factory=asyncio.Event)


class Reporter:
    def __init__(self, describe: Callable[[], pb.Report]) -> None:
        self._describe = describe
        self._cached: set[int] = set()
        self._watchers: set[_Watcher] = set()

    @property
    def is_watched(self) -> bool:
        return bool(self._watchers)

    def on_status(self, event: messages.Load | messages.CacheChanged) -> None:
        if isinstance(event, messages.CacheChanged):
            changes = {block: True for block in event.cached if block not in self._cached}
            changes |= {block: False for block in event.evicted if block in self._cached}
            self._cached.update(event.cached)
            self._cached.difference_update(event.evicted)
            for watcher in self._watchers:
                for block, cached in changes.items():
                    if watcher.changes.pop(block, None) is None:
                        watcher.changes[block] = cached
        self.report_soon()

    def report_soon(self) -> None:
        for watcher in self._watchers:
            watcher.due.set()

    async def serve(self, context: Context) -> None:
        watcher = _Watcher(dict.fromkeys(self._cached, True))
        self._watchers.add(watcher)
        try:
            for number in itertools.count():
                watcher.due.clear()
                report = self._describe()
                report.number = number
                for _ in range(min(len(watcher.changes), _MAX_CACHE_EVENTS)):
                    block, cached = watcher.changes.popitem()
                    blocks = report.cached if cached else report.evicted
                    blocks.append(block)
                try:
                    await context.write(report)
                except WRITE_ERRORS:
                    return
                if not watcher.changes:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT_S - _MIN_INTERVAL_S):
                            await watcher.due.wait()
                # The pause follows the change, so that the token or loan that caused the change goes out first.
                await asyncio.sleep(_MIN_INTERVAL_S)
        finally:
            self._watchers.remove(watcher)
