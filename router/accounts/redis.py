"""A Redis that may be down or frozen at any time. Callers get its answer soon or not at all, and never an error."""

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

FORMAT_VERSION = 1  # in every name, so that releases with other formats can share a Redis
PATIENCE_S = 0.1

_CONNECTIONS = 8
_TIMEOUT_S = 2.0
_BEAT_S = 0.25
# It stores nothing. A replica, a full Redis and one that forbids scripts all refuse it, although they answer reads.
_TRY_WRITING = "redis.call('SET', KEYS[1], '', 'XX')"


class SharedRedis:
    def __init__(self, url: str, cluster_name: str) -> None:
        self.prefix = f"pdserve:{cluster_name}:v{FORMAT_VERSION}:"
        self.outages = 0
        self.is_up = self._warned = False
        self._calls: set[asyncio.Future[Any]] = set()
        self.client = Redis(connection_pool=_pool_for(url))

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
            outages = self.outages
            if not self.is_up:
                await self.client.execute_command("EVAL", _TRY_WRITING, 1, f"{self.prefix}probe")  # type: ignore[no-untyped-call]
            await beat()
            return self.outages == outages  # A beat that began before a failure says nothing of its end.

        while True:
            if await self._attempt(tried):
                if self._warned:
                    log.info("Redis is back")
                self.is_up = True
                self._warned = False
            else:
                # After a failover they still lead to the old server. Only a new one looks the name up again.
                with contextlib.suppress(RedisError, OSError):
                    await self.client.connection_pool.disconnect(inuse_connections=False)
            # redis-py sends within `asyncio.wait_for`, which in Python 3.11 loses a cancellation that comes as it ends.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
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
            self.is_up = False
            self._warned = True
            self.outages += 1
            return None


def _pool_for(url: str) -> BlockingConnectionPool:
    """Checks the URL and the files that it names, and connects to nothing."""
    try:
        parts = urlsplit(url)
        # redis-py drops a socket's host, and so would take unix://run/redis.sock for /redis.sock.
        is_socket = parts.scheme == "unix" and parts.path and not parts.hostname
        is_server = parts.scheme != "unix" and parts.hostname and re.fullmatch(r"/?\d*", parts.path)
        if not (is_socket or is_server):
            raise ValueError
        timeouts = dict.fromkeys(("timeout", "socket_timeout", "socket_connect_timeout"), _TIMEOUT_S)
        # A URL that is shared with other programs may ask for answers of another shape. A retry would charge twice.
        fixed = {"protocol": 2, "decode_responses": False, "retry": Retry(NoBackoff(), 0)}
        options: dict[str, Any] = {"max_connections": _CONNECTIONS, **timeouts, **parse_url(url), **fixed}
        pool = BlockingConnectionPool(**options)
        connection = pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RedisError):  # Their messages can quote the password.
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
