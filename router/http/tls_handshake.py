"""Handles a connection during its TLS handshake.

If the listening server did the handshake, the connection could be neither counted nor dropped until it was over.
"""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from typing import cast

from pdserve.router.http.unadmitted import UnadmittedConnections

BYTES_PER_TLS_CONNECTION = 48_000


class TlsHandshake(asyncio.Protocol):
    def __init__(
        self,
        tls: ssl.SSLContext,
        timeout_s: float,
        unadmitted: UnadmittedConnections,
        new_http: Callable[[], asyncio.Protocol],
    ) -> None:
        self._tls = tls
        self._timeout_s = timeout_s
        self._unadmitted = unadmitted
        self._new_http = new_http

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # `start_tls` would come too late: uvloop reads the client's first bytes even if it is told to pause here.
        try:
            connection = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        finally:
            cast(asyncio.Transport, transport).abort()
        self._task = asyncio.create_task(self._shake_hands(connection))
        self._task.add_done_callback(lambda _: self._unadmitted.forget(self))
        self._unadmitted.count(self, BYTES_PER_TLS_CONNECTION)

    def abort(self) -> None:
        self._task.cancel()

    async def _shake_hands(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has left, or does not speak TLS.
            await asyncio.get_running_loop().connect_accepted_socket(
                self._new_http, connection, ssl=self._tls, ssl_handshake_timeout=self._timeout_s
            )
