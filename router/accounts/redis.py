"""A Redis that may be down or frozen at any time. A caller gets its answer soon or gets None, and never an error."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from pdserve.common.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 1  # Every name in Redis includes it, so that releases with different formats can share a server.
PATIENCE_S = 0.1  # How long a request waits for Redis before it goes on without the answer.

_MAX_CONNECTIONS = 8
_TIMEOUT_S = 2.0
# This write stores nothing. A replica, a full Redis and one that forbids scripts refuse it, though they answer reads.
_TRY_WRITING = "redis.call('SET', KEYS[1], '', 'XX')"


class SharedRedis:
    def __init__(
        self, url: str, cluster_name: str, *, patience_s: float | None = None, heartbeat_interval_s: float = 0.25
    ) -> None:
        self.prefix = f"pdserve:{cluster_name}:v{FORMAT_VERSION}:"
        self.client = Redis(connection_pool=_connection_pool(url))
        self.outages = 0  # Counts the calls that failed or were late.
        self.is_up = False
        self._has_warned = False
        self._patience_s = patience_s or PATIENCE_S
        self._heartbeat_interval_s = heartbeat_interval_s
        self._calls: set[asyncio.Future[Any]] = set()

    def start(self, call: Callable[[], Awaitable[T]]) -> "asyncio.Future[T | None] | None":
        """Makes the call in the background. Returns None without calling if Redis counts as down."""
        if not self.is_up:
            return None
        running = asyncio.create_task(self._attempt(call))
        self._calls.add(running)
        running.add_done_callback(self._calls.discard)
        return running

    async def ask(self, call: Callable[[], Awaitable[T]], *, min_patience_s: float = 0.0) -> T | None:
        """Makes the call and waits briefly. After one late answer, nobody waits until a heartbeat has succeeded."""
        running = self.start(call)
        if running is None:
            return None
        await asyncio.wait([running], timeout=max(self._patience_s, min_patience_s))
        if running.done():
            return running.result()
        self.is_up = False
        self.outages += 1
        return None

    async def run(self, heartbeat: Callable[[], Awaitable[object]]) -> None:
        """Calls `heartbeat` until it is cancelled. `heartbeat` may use Redis in any way.

        This finds an outage before most requests do, and it is the only way that the end of an outage is found.
        """

        async def try_heartbeat() -> bool:
            outages = self.outages
            if not self.is_up:
                await self.client.execute_command("EVAL", _TRY_WRITING, 1, f"{self.prefix}probe")  # type: ignore[no-untyped-call]
            await heartbeat()
            # A heartbeat that began before a failure does not show that the failure is over.
            return self.outages == outages

        while True:
            if await self._attempt(try_heartbeat):
                if self._has_warned:
                    log.info("Redis is back")
                self.is_up = True
                self._has_warned = False
            else:
                # After a failover, open connections still lead to the old server. A new one resolves the name again.
                with contextlib.suppress(RedisError, OSError):
                    await self.client.connection_pool.disconnect(inuse_connections=False)
            # redis-py sends within `asyncio.wait_for`, which in Python 3.11 loses a cancellation that comes as it ends.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise asyncio.CancelledError
            await asyncio.sleep(self._heartbeat_interval_s)

    async def finish(self) -> None:
        """Gives the last charges and writes a moment to arrive."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=self._patience_s)

    async def _attempt(self, call: Callable[[], Awaitable[T]]) -> T | None:
        try:
            return await call()
        except Exception as error:  # An answer of an unexpected shape must not end the router either.
            if not self._has_warned:
                log.warning("this router keeps its own limits and responses until Redis is back: %s", error)
            self.is_up = False
            self._has_warned = True
            self.outages += 1
            return None


def _connection_pool(url: str) -> BlockingConnectionPool:
    """Checks the URL and the files that it names. It does not connect."""
    try:
        parts = urlsplit(url)
        # redis-py drops a socket's host, and so would take unix://run/redis.sock for /redis.sock.
        is_socket = parts.scheme == "unix" and parts.path and not parts.hostname
        is_server = parts.scheme != "unix" and parts.hostname and re.fullmatch(r"/?\d*", parts.path)
        if not (is_socket or is_server):
            raise ValueError
        options: dict[str, Any] = {
            "max_connections": _MAX_CONNECTIONS,
            "timeout": _TIMEOUT_S,
            "socket_timeout": _TIMEOUT_S,
            "socket_connect_timeout": _TIMEOUT_S,
            **parse_url(url),
            # A URL that is shared with other programs may ask for answers of another shape.
            "protocol": 2,
            "decode_responses": False,
            # A retry would charge twice.
            "retry": Retry(NoBackoff(), retries=0),
        }
        pool = BlockingConnectionPool(**options)
        connection = pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RedisError):  # The messages of these errors can quote the password.
        raise UserError(
            "--redis must be redis://[:PASSWORD@]HOST[:PORT][/DB], the same with rediss://, or unix:///PATH; "
            "percent-encode the password"
        ) from None
    if isinstance(connection, SSLConnection):
        try:
            connection.ssl_context.get()
        except (OSError, TypeError) as error:
            raise UserError(f"cannot use ssl_ca_certs, ssl_certfile or ssl_keyfile of --redis: {error}") from error
    return pool
