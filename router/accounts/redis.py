"""A Redis that may be down or frozen at any time. Callers get its answer soon or not at all, and never an error."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from pdcluster.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 1  # in every name, so that releases with other formats can share a Redis
PATIENCE_S = 0.1

_CONNECTIONS = 8
_TIMEOUT_S = 2.0
_BEAT_S = 0.25


class SharedRedis:
    def __init__(self, url: str, cluster_name: str) -> None:
        self.prefix = f"pdserve:{cluster_name}:v{FORMAT_VERSION}:"
        self.outages = 0
        self.is_up = self._warned = False
        self._calls: set[asyncio.Future[Any]] = set()
        try:
            parts = urlsplit(url)
            if parts.scheme != "unix" and not (parts.hostname and re.fullmatch(r"/?\d*", parts.path)):
                raise ValueError
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                timeout=_TIMEOUT_S,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),  # A charge that is sent twice would count twice.
                protocol=2,
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # It checks the URL's options, and does no I/O.
        except (ValueError, TypeError, RedisError):  # Their messages can quote the password.
            raise UserError(
                "--redis must be redis://[:PASSWORD@]HOST[:PORT][/DB], the same with rediss://, or unix://PATH; "
                "percent-encode the password"
            ) from None
        self.client = Redis(connection_pool=pool)

    def start(self, call: Callable[[], Awaitable[T]]) -> "asyncio.Future[T | None] | None":
        """Makes the call in the background, unless Redis is taken to be down."""
        if not self.is_up:
            return None
        running = asyncio.create_task(self._attempt(call))
        self._calls.add(running)
        running.add_done_callback(self._calls.discard)
        return running

    async def ask(self, call: Callable[[], Awaitable[T]], patience_s: float | None = None) -> T | None:
        """After one late answer, nobody waits for Redis until it has answered a beat."""
        if (running := self.start(call)) is None:
            return None
        await asyncio.wait([running], timeout=patience_s or PATIENCE_S)
        if running.done():
            return running.result()
        self.is_up = False
        self.outages += 1
        return None

    async def run(self, beat: Callable[[], Awaitable[object]]) -> None:
        """`beat` uses Redis in some way. It finds an outage before most requests do, and finds its end."""

        async def tried() -> bool:
            await beat()
            return True

        while True:
            if await self._attempt(tried):
                if self._warned:
                    log.info("Redis is back")
                self.is_up, self._warned = True, False
            await asyncio.sleep(_BEAT_S)

    async def finish(self) -> None:
        """Gives the last charges and writes a moment to arrive."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=PATIENCE_S)

    async def _attempt(self, call: Callable[[], Awaitable[T]]) -> T | None:
        try:
            return await call()
        except Exception as error:  # also an answer of a shape that we do not expect, which must not end the router
            if not self._warned:
                log.warning("this router keeps its own limits and responses until Redis is back: %s", error)
            self.is_up, self._warned = False, True
            self.outages += 1
            return None
