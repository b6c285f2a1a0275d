"""Binds the router's HTTP socket, and runs uvicorn on it."""

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from pdserve.common.errors import UserError
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import RouterSettings
from pdserve.common.wire.channels import join_address
from pdserve.router.http.limits import HttpLimits
from pdserve.router.http.paths import parse_root_path
from pdserve.router.http.protocol import Connections
from pdserve.router.http.semantics import HttpSemantics

_BACKLOG = 4096
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's own handlers decide what stops, and in what order.


class HttpListener:
    """Binds at once, so that a port in use is reported before anything is downloaded or started."""

    def __init__(
        self, settings: RouterSettings, inherited: socket.socket | None = None, *, limits: HttpLimits | None = None
    ) -> None:
        self._limits = limits or HttpLimits()
        self._root_path = parse_root_path(settings.root_path)
        self._keep_alive_s = settings.http_timeout_keep_alive
        self._tls: ssl.SSLContext | None = None
        if settings.ssl_certfile:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            try:
                self._tls.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
            except OSError as error:
                raise UserError(f"cannot use {settings.ssl_certfile} with {settings.ssl_keyfile}: {error}") from error
        self._socket = inherited or _bind(settings)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme = "https" if self._tls else "http"
        host = _LOOPBACK_FOR_WILDCARD.get(settings.host, settings.host)
        port = self._socket.getsockname()[1]
        self.url = f"{scheme}://{join_address(host, port)}{self._root_path}"
        is_ipv6_wildcard = settings.host == "::"
        self.is_dual_stack = is_ipv6_wildcard and not self._socket.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)

    def fileno(self) -> int:
        return self._socket.fileno()

    async def serve(
        self, app: ASGIApp, stop: asyncio.Event, drain_timeout_s: float, give_up: Callable[[], None]
    ) -> None:
        """Serves `app`. Once `stop` is set, it accepts no new connection and returns when its responses have ended.

        After `drain_timeout_s` it calls `give_up`, which must end the remaining responses with an error. A client that
        does not read that error is cut off.
        """
        limits = self._limits
        max_shutdown_s = drain_timeout_s + limits.final_error_timeout_s + limits.handler_exit_timeout_s
        connections = Connections(self._tls, limits, root_path=self._root_path)
        config = uvicorn.Config(
            HttpSemantics(app),
            http=cast(type[asyncio.Protocol], connections.new_protocol),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=self._keep_alive_s,
            # This timeout is the last resort, because uvicorn then cancels the handlers and logs a traceback for each.
            timeout_graceful_shutdown=math.ceil(max_shutdown_s),
        )
        server = _Server(config)

        async def drain() -> None:
            await stop.wait()
            server.should_exit = True
            await asyncio.sleep(drain_timeout_s)
            give_up()
            await asyncio.sleep(limits.final_error_timeout_s)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.Future()

        await first_of(server.serve([self._socket]), drain(), connections.close_overdue())


def _bind(settings: RouterSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # Only the wildcard can be reached over IPv4, so this changes nothing for any other IPv6 address.
    is_dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (settings.host, settings.port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(f"cannot listen on {join_address(settings.host, settings.port)}: {cause}") from error
