"""Keeps stored responses: the latest in this router's memory, and all in Redis if there is one.

A response never changes. Deleting it stores an empty value, which wins over every copy. A response's name is its key's
digest, a colon and its id.
"""

import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pdserve.router.accounts import redis_shares
from pdserve.router.accounts.local_store import ENTRY_BYTES, HeldResponses

if TYPE_CHECKING:
    from pdserve.router.accounts.redis import SharedRedis

KEPT_S = 24 * 3600
MEMORY_BYTES = 64 * 2**20

_DELETED = b""
_LOAD_PATIENCE_S = 1.0  # Going on without the answer would mean a 404.
_DELETIONS_KEPT = 100_000
_CATCH_UP_BYTES = 2**20  # in one beat


class Store:
    def __init__(
        self, redis: "SharedRedis | None", size_bytes: int = MEMORY_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._redis = redis
        self._clock = clock
        self._unsent: set[str] = set()
        self._held = HeldResponses(size_bytes, on_drop=self._unsent.discard)
        self._last_deletion: bytes = b"0"
        self._epoch: bytes | None = None

    async def save(self, name: str, value: bytes) -> None:
        self._held.expire(self._clock())
        self._held.put(name, value, expiry=self._clock() + KEPT_S)
        if self._redis and self._held.get(name):
            self._unsent.add(name)
            await self._redis.ask(lambda: self._send([name]))

    async def load(self, name: str) -> bytes | None:
        self._held.expire(self._clock())
        value = entry.value if (entry := self._held.get(name)) else None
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
                self._held.drop(fields[b"name"].decode())
        if self._held and await self._has_lost_its_data():
            self._unsent.update(self._held)
        names = []
        size_bytes = 0
        for name in self._unsent:
            names.append(name)
            size_bytes += entry.size_bytes if (entry := self._held.get(name)) else ENTRY_BYTES
            if size_bytes > _CATCH_UP_BYTES:
                break
        if names:
            await self._send(names)

    async def _has_lost_its_data(self) -> bool:
        """`epoch` is a random value that the first router to find none sets, so it changes when Redis starts empty."""
        assert self._redis is not None
        name = f"{self._redis.prefix}epoch"
        commands = self._redis.client.pipeline(transaction=False)
        commands.set(name, secrets.token_hex(8), nx=True)
        commands.expire(name, KEPT_S)
        commands.get(name)
        *_, epoch = await commands.execute()
        has_changed = bool(epoch != self._epoch)
        self._epoch = epoch
        return has_changed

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
        prefix = self._redis.prefix
        writes = self._redis.client.pipeline(transaction=False)
        sent = {name: entry for name in names if (entry := self._held.get(name))}
        for name, entry in sent.items():
            lifetime_s = max(1, round(entry.expiry - self._clock()))
            writes.execute_command(*redis_shares.save_command(prefix, name, entry.value, lifetime_s, KEPT_S))
            if entry.value == _DELETED:
                writes.xadd(f"{prefix}deletions", {"name": name}, maxlen=_DELETIONS_KEPT)
                writes.expire(f"{prefix}deletions", KEPT_S)
        await writes.execute()
        self._unsent.difference_update(name for name in names if self._held.get(name) is sent.get(name))
