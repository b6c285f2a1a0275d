"""Keeps stored responses: the latest in this router's memory, and all in Redis if there is one.

A response never changes. Deleting it stores an empty value, which wins over every copy.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from router.accounts.redis import SharedRedis

KEPT_S = 24 * 3600
MEMORY_BYTES = 64 * 2**20

_DELETED = b""
_ENTRY_BYTES = 400  # the name, and Python's bookkeeping
_LOAD_PATIENCE_S = 1.0  # Going on without the answer would mean a 404.
_DELETIONS_KEPT = 100_000
_CATCH_UP_BYTES = 2**20  # in one beat


class Store:
    def __init__(
        self, redis: "SharedRedis | None", size_bytes: int = MEMORY_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._redis, self._room_bytes, self._clock = redis, size_bytes, clock
        self._held: OrderedDict[str, tuple[float, bytes]] = OrderedDict()  # (expiry, value), the oldest first
        self._unsent: set[str] = set()
        self._last_deletion: bytes = b"0"

    async def save(self, name: str, value: bytes) -> None:
        self._hold(name, value)
        if self._redis and name in self._held:
            self._unsent.add(name)
            await self._redis.ask(lambda: self._send([name]))

    async def load(self, name: str) -> bytes | None:
        self._trim()
        _, value = self._held.get(name, (0, None))
        if (redis := self._redis) and value != _DELETED:
            # With a copy here, the only question is whether another router has just deleted it.
            if value is None:
                value = await redis.ask(lambda: self._get(name, -1), _LOAD_PATIENCE_S)
            elif await redis.ask(lambda: self._get(name, 0)) == _DELETED:
                value = None
        return value or None

    async def delete(self, name: str) -> bool:
        existed = await self.load(name) is not None
        if existed or (self._redis and not self._redis.is_up):  # It may be there, out of our sight.
            await self.save(name, _DELETED)
        return existed

    async def catch_up(self) -> None:
        """Drops our copies of what other routers have deleted, and sends what Redis has missed."""
        assert self._redis is not None
        log = {f"{self._redis.prefix}deletions": self._last_deletion}
        streams: Any = await self._redis.client.xread(log, count=5000)  # type: ignore[arg-type]
        for _, deletions in streams:
            for self._last_deletion, fields in deletions:
                if (name := fields[b"name"].decode()) in self._held:
                    self._drop(name)
        names, size_bytes = [], 0
        for name in self._unsent:
            names.append(name)
            if (size_bytes := size_bytes + len(self._held[name][1]) + _ENTRY_BYTES) > _CATCH_UP_BYTES:
                break
        if names:
            await self._send(names)

    async def _get(self, name: str, last_byte: int) -> bytes | None:
        assert self._redis is not None
        name = f"{self._redis.prefix}responses:{name}"
        reads = self._redis.client.pipeline()
        reads.exists(name)
        reads.getrange(name, 0, last_byte)
        exists, value = await reads.execute()
        return bytes(value) if exists else None

    async def _send(self, names: list[str]) -> None:
        assert self._redis is not None
        prefix, writes = self._redis.prefix, self._redis.client.pipeline(transaction=False)
        sent = {name: self._held[name] for name in names if name in self._held}
        for name, (expiry, value) in sent.items():
            writes.set(f"{prefix}responses:{name}", value, ex=max(1, round(expiry - self._clock())), nx=bool(value))
            if value == _DELETED:
                writes.xadd(f"{prefix}deletions", {"name": name}, maxlen=_DELETIONS_KEPT)
                writes.expire(f"{prefix}deletions", KEPT_S)
        await writes.execute()
        self._unsent -= {name for name in names if self._held.get(name) is sent.get(name)}

    def _hold(self, name: str, value: bytes) -> None:
        if name in self._held:
            self._drop(name)
        self._held[name] = (self._clock() + KEPT_S, value)
        self._room_bytes -= len(value) + _ENTRY_BYTES
        self._trim()

    def _trim(self) -> None:
        while self._held:
            name, (expiry, _) = next(iter(self._held.items()))
            if self._room_bytes >= 0 and expiry > self._clock():
                return
            self._drop(name)

    def _drop(self, name: str) -> None:
        self._room_bytes += len(self._held.pop(name)[1]) + _ENTRY_BYTES
        self._unsent.discard(name)
