"""Keeps stored responses: the latest ones in this router's memory, and all of them in Redis if there is one.

A response's name is its API key's digest, a colon and its id. A response never changes. Deleting it stores an empty
value, which wins over every copy.
"""

import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pdserve.router.accounts import redis_shares
from pdserve.router.accounts.local_store import ENTRY_BYTES, LocalStore

if TYPE_CHECKING:
    from pdserve.router.accounts.redis import SharedRedis

LIFETIME_S = 24 * 3600
MEMORY_BYTES = 64 * 2**20

_DELETED = b""
_LOAD_PATIENCE_S = 1.0  # A load waits longer than other calls, because going on without its answer means a 404.
_MAX_LOGGED_DELETIONS = 100_000
_MAX_CATCH_UP_BYTES = 2**20  # The most that one heartbeat sends.


class ResponseStore:
    def __init__(
        self, redis: "SharedRedis | None", size_bytes: int = MEMORY_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._redis = redis
        self._clock = clock
        self._unsent: set[str] = set()  # The names of the local responses that Redis may not have.
        self._local = LocalStore(size_bytes, on_drop=self._unsent.discard)
        self._last_deletion_id: bytes = b"0"
        self._epoch: bytes | None = None

    async def save(self, name: str, value: bytes) -> None:
        self._local.expire(self._clock())
        self._local.put(name, value, expires_at=self._clock() + LIFETIME_S)
        if self._redis and self._local.get(name):
            self._unsent.add(name)
            await self._redis.ask(lambda: self._send([name]))

    async def load(self, name: str) -> bytes | None:
        self._local.expire(self._clock())
        entry = self._local.get(name)
        if entry is None:
            if self._redis is None:
                return None
            value = await self._redis.ask(lambda: self._get(name, last_byte=-1), min_patience_s=_LOAD_PATIENCE_S)
            return None if value == _DELETED else value
        if entry.value == _DELETED:
            return None
        # There is a local copy, so one byte from Redis is enough to tell whether another router has just deleted it.
        if self._redis and await self._redis.ask(lambda: self._get(name, last_byte=0)) == _DELETED:
            return None
        return entry.value

    async def delete(self, name: str) -> bool:
        existed = await self.load(name) is not None
        may_be_in_redis = self._redis is not None and not self._redis.is_up
        if existed or may_be_in_redis:
            await self.save(name, _DELETED)
        return existed

    async def catch_up(self) -> None:
        """Drops the local copies of responses that other routers have deleted, and sends what Redis has missed."""
        assert self._redis is not None
        read_from = {f"{self._redis.prefix}deletions": self._last_deletion_id}
        streams: Any = await self._redis.client.xread(read_from, count=5000)  # type: ignore[arg-type]
        for _, deletions in streams:
            for deletion_id, fields in deletions:
                self._last_deletion_id = deletion_id
                self._local.drop(fields[b"name"].decode())
        if self._local and await self._redis_has_lost_its_data():
            self._unsent.update(self._local)
        names = []
        size_bytes = 0
        for name in self._unsent:
            names.append(name)
            entry = self._local.get(name)
            size_bytes += entry.size_bytes if entry else ENTRY_BYTES
            if size_bytes > _MAX_CATCH_UP_BYTES:
                break
        if names:
            await self._send(names)

    async def _redis_has_lost_its_data(self) -> bool:
        """The first router that finds no `epoch` sets a random one. So the epoch changes when Redis restarts empty."""
        assert self._redis is not None
        name = f"{self._redis.prefix}epoch"
        commands = self._redis.client.pipeline(transaction=False)
        commands.set(name, secrets.token_hex(8), nx=True)
        commands.expire(name, LIFETIME_S)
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
        sent = {name: entry for name in names if (entry := self._local.get(name))}
        for name, entry in sent.items():
            lifetime_s = max(1, round(entry.expires_at - self._clock()))
            command = redis_shares.save_command(
                prefix, name, entry.value, lifetime_s=lifetime_s, max_lifetime_s=LIFETIME_S
            )
            writes.execute_command(*command)
            if entry.value == _DELETED:
                writes.xadd(f"{prefix}deletions", {"name": name}, maxlen=_MAX_LOGGED_DELETIONS)
                writes.expire(f"{prefix}deletions", LIFETIME_S)
        await writes.execute()
        # An entry that was replaced during the write still has to be sent.
        self._unsent.difference_update(name for name in names if self._local.get(name) is sent.get(name))
