"""Everything that the API asks about API keys.

The router's first process holds the accounts, and its other worker processes ask that process.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from pdserve.common.runtime.tasks import first_of
from pdserve.router.accounts.keys import ApiKeys, cache_scope_of
from pdserve.router.accounts.limits import RateLimiter, Verdict
from pdserve.router.accounts.store import ResponseStore

if TYPE_CHECKING:
    from pdserve.router.accounts.redis import SharedRedis


class Accounts(Protocol):
    """A `digest` identifies an API key. If no key is required, it is empty and all callers share one account."""

    needs_key: bool

    async def admit(self, digest: str, counted: bool) -> Verdict | None:
        """Returns None for an unknown key. Only a `counted` request is checked against the key's rate limits."""

    def charge(self, digest: str, tokens: int, on_debt: Callable[[float], None]) -> None:
        """Charges tokens to a key. Now or soon, `on_debt` gets the seconds until the key's token bucket is full."""

    async def save(self, digest: str, response_id: str, value: bytes) -> None: ...

    async def load(self, digest: str, response_id: str) -> bytes | None: ...

    async def delete(self, digest: str, response_id: str) -> bool: ...


class LocalAccounts:
    """The `Accounts` of the process that holds the keys, the rate limits and the stored responses."""

    def __init__(
        self,
        api_key: str | None = None,
        keys_file: str | None = None,
        redis_url: str | None = None,
        cluster_name: str = "default",
        *,
        redis: "SharedRedis | None" = None,
    ) -> None:
        """Give either `redis_url` or a ready `redis`. With neither, nothing is shared with other routers."""
        self._keys = ApiKeys(api_key, keys_file)
        self.needs_key = self._keys.required
        if redis_url:
            # Importing redis-py takes a tenth of a router's start-up, so only a router that uses it pays for that.
            from pdserve.router.accounts.redis import SharedRedis

            redis = SharedRedis(redis_url, cluster_name)
        self._redis = redis
        self._limiter = RateLimiter(redis)
        self._store = ResponseStore(redis)

    async def run(self) -> None:
        """Follows the keys file and keeps in touch with Redis, until it is cancelled."""
        if self._redis is None:
            await self._keys.follow_file()
            return
        try:
            await first_of(self._keys.follow_file(), self._redis.run(heartbeat=self._store.catch_up))
        finally:
            await self._redis.finish()

    async def admit(self, digest: str, counted: bool) -> Verdict | None:
        key = self._keys.by_digest.get(digest)
        if key is None:
            return None
        if counted:
            return await self._limiter.admit(digest, key)
        return Verdict(name=key.name, admitted=True, standings={}, cache_scope=cache_scope_of(digest, key))

    def charge(self, digest: str, tokens: int, on_debt: Callable[[float], None]) -> None:
        if key := self._keys.by_digest.get(digest):
            on_debt(self._limiter.charge(digest, key, tokens))

    async def save(self, digest: str, response_id: str, value: bytes) -> None:
        await self._store.save(f"{digest}:{response_id}", value)

    async def load(self, digest: str, response_id: str) -> bytes | None:
        return await self._store.load(f"{digest}:{response_id}")

    async def delete(self, digest: str, response_id: str) -> bool:
        return await self._store.delete(f"{digest}:{response_id}")
