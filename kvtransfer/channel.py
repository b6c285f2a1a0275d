"""A connection between two agents: JSON messages, raw bytes and file descriptors, with bounded waits."""

import contextlib
import json
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from kvtransfer.errors import StalledError, TransferError

STALL_S = 3.0
"""How long a transfer may go without progress."""

_MAX_MESSAGE_BYTES = 16 << 20
_LENGTH = struct.Struct("!I")
# A receive returns after 0.2 s at most, so that its deadline can be checked. This is a struct timeval.
_RECEIVE_TIMEOUT = struct.pack("ll", 0, 200_000)
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}

Message = dict[str, Any]


class Channel:
    def __init__(self, connection: socket.socket, stall_timeout_s: float = STALL_S) -> None:
        self.stall_timeout_s = stall_timeout_s
        self.is_local = connection.family == socket.AF_UNIX
        self._socket = connection
        # A timeout in the kernel, unlike Python's, lets one call receive megabytes without retaking the GIL.
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _RECEIVE_TIMEOUT)
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        body = json.dumps(message).encode()
        self.send_bytes(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Message:
        (size_bytes,) = _LENGTH.unpack(self.receive_bytes(_LENGTH.size))
        if size_bytes > _MAX_MESSAGE_BYTES:
            raise TransferError(f"the peer sent a message of {size_bytes} bytes")
        message = json.loads(self.receive_bytes(size_bytes))
        if not isinstance(message, dict):
            raise TransferError("the peer sent a message that is no JSON object")
        return message

    def send_bytes(self, data: bytes) -> None:
        self.send_views([memoryview(data)])

    def receive_bytes(self, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        self.receive_views([memoryview(data)])
        return bytes(data)

    def send_views(self, views: Sequence[memoryview], allowed: Callable[[], bool] = lambda: True) -> int:
        """Sends for as long as `allowed` holds, and returns the number of bytes that were left unsent.

        `allowed` is called just before each copy to the kernel.
        """
        views = _advance(views, 0)
        while views and allowed():
            try:
                sent_bytes = self._socket.sendmsg(views, (), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                views = _advance(views, sent_bytes)
            except BlockingIOError:
                if not self._poll(select.POLLOUT, self.stall_timeout_s):
                    raise self._stalled() from None
        return sum(map(len, views))

    def receive_views(self, views: Sequence[memoryview]) -> None:
        views = _advance(views, 0)
        deadline = time.monotonic() + self.stall_timeout_s
        while views:
            try:
                received_bytes = self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise self._stalled() from None
                continue
            if not received_bytes:
                raise TransferError("the peer closed the connection")
            views = _advance(views, received_bytes)
            deadline = time.monotonic() + self.stall_timeout_s

    def send_fd(self, fd: int) -> None:
        socket.send_fds(self._socket, [b"\0"], [fd])

    def receive_fd(self) -> int:
        if not self.wait(self.stall_timeout_s):
            raise self._stalled()
        _, fds, _, _ = socket.recv_fds(self._socket, bufsize=1, maxfds=1)
        if not fds:
            raise TransferError("the peer's file descriptor did not arrive")
        os.set_inheritable(fds[0], False)
        return fds[0]

    def wait(self, timeout_s: float | None = None) -> bool:
        """Waits until the peer sends something or leaves. Returns False if the time runs out first."""
        return self._poll(select.POLLIN, timeout_s)

    def shutdown(self) -> None:
        """Ends the connection, waking any thread that is using it."""
        with contextlib.suppress(OSError):  # It may be disconnected already.
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _poll(self, events: int, timeout_s: float | None) -> bool:
        poller = select.poll()
        poller.register(self._socket, events)
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))

    def _stalled(self) -> StalledError:
        return StalledError(f"no progress for {self.stall_timeout_s:g} s")


def _advance(views: Sequence[memoryview], done_bytes: int) -> list[memoryview]:
    """Returns the views without their first `done_bytes`, and without leading views that are empty."""
    for index, view in enumerate(views):
        if done_bytes < len(view):
            return [view[done_bytes:], *views[index + 1 :]]
        done_bytes -= len(view)
    return []
