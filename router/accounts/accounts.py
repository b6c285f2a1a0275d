"""All that the API asks about keys. One process of a router holds it, and the other workers ask that one."""

from collections.abc import Callable
from typing import Protocol

from pdserve.common.runtime.tasks import first_of
from pdserve.router.accounts.keys import Keys, cache_scope_of
from pdserve.router.accounts.limits import Limits, Verdict
from pdserve.router.accounts.store import Store


class Accounts(Protocol):
    """`digest` stands for a key. Where no key is required it is empty, and all callers are one."""

    needs_key: bool

    async def admit(self, digest: str, counted: bool) -> Verdict | None:
        """None for a key that is not known. A request that is not `counted` is never refused for a limit."""

    def charge(self, digest: str, tokens: int, on_debt: Callable[[float], None]) -> None:
        """Tells `on_debt`, now or soon, how long it will be until the key's bucket of tokens is full."""

    async def save(self, digest: str, response_id: str, value: bytes) -> None: ...

    async def load(self, digest: str, response_id: str) -> bytes | None: ...

    async def delete(self, digest: str, response_id: str) -> bool: ...


class HeldAccounts:
    def __init__(
        self,
        api_key: str | None = None,
        keys_file: str | None = None,
        redis_url: str | None = None,
        cluster_name: str = "default",
    ) -> None:
        self._keys = Keys(api_key, keys_file)
        self.needs_key = self._keys.required
        self._redis = None
        if redis_url:
            from pdserve.router.accounts.redis import SharedRedis  # Its library is a tenth of a router's start-up.

            self._redis = SharedRedis(redis_url, cluster_name)
        self._limits, self._store = Limits(self._redis), Store(self._redis)

    async def run(self) -> None:
        try:
            await first_of(self._keys.follow_file(), *([self._redis.run(self._store.catch_up)] if self._redis else []))
        finally:
            if self._redis:
                await self._redis.finish()

    async def admit(self, digest: str, counted: bool) -> Verdict | None:
        if (key := self._keys.by_digest.get(digest)) is None:
            return None
        return (
            await self._limits.admit(digest, key)
            if counted
            else Verdict(key.name, True, {}, cache_scope_of(digest, key))
        )

    def charge(self, digest: str, tokens: int, on_debt: Callable[[float], None]) -> None:
        if key := self._keys.by_digest.get(digest):
            on_debt(self._limits.charge(digest, key, tokens))

    async def save(self, digest: str, response_id: str, value: bytes) -> None:
        await self._store.save(f"{digest}:{response_id}", value)

    async def load(self, digest: str, response_id: str) -> bytes | None:
        return await self._store.load(f"{digest}:{response_id}")

    async def delete(self, digest: str, response_id: str) -> bool:
        return await self._store.delete(f"{digest}:{response_id}")
