"""A gRPC server on a Unix socket that has no name, so that only a process with its file descriptor can connect.

The socket is bound in a new folder that only this user may enter, opened as a path, and removed from the disk at once.
Linux still lets a process that holds the descriptor connect through /proc/self/fd. An abstract socket would need no
folder, but every user could connect to it, and gRPC does not tell a server who its caller is.
"""

import os
import secrets
import tempfile

import grpc

from pdserve.common.errors import UserError

_SHARED_OPTIONS = [
    # The API has already limited what is sent, of which a stored response is the largest.
    ("grpc.max_receive_message_length", -1),
    # With probes, gRPC would widen a call's window to megabytes, and buffer that much for a client that does not read.
    ("grpc.http2.bdp_probe", 0),
]
_CLIENT_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # A descriptor's number is reused, so a channel must not inherit the state of an earlier one with the same target.
    ("grpc.use_local_subchannel_pool", 1),
]
_SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    # A burst of requests is a burst of calls, which gRPC would otherwise start to reject at 1,000.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


def listen() -> tuple[grpc.aio.Server, int]:
    """Returns a server that has yet to be started, and the descriptor for `connect`. The caller closes both."""
    try:
        with tempfile.TemporaryDirectory(prefix="pdserve-") as folder:
            return _listen_in(folder)
    except (OSError, RuntimeError) as error:
        raise UserError(f"--workers needs a temporary folder that can hold a socket; set TMPDIR ({error})") from error


def connect(socket_fd: int) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"unix:/proc/self/fd/{socket_fd}", _CLIENT_OPTIONS)


def _listen_in(folder: str) -> tuple[grpc.aio.Server, int]:
    folder_fd = os.open(folder, os.O_PATH)
    try:
        # A socket's path may have only 107 bytes, which the folder's own path could exceed.
        # The name is random because gRPC unlinks the path when it stops, by when the descriptor may be another's.
        path = f"/proc/self/fd/{folder_fd}/{secrets.token_hex(8)}"
        server = grpc.aio.server(options=_SERVER_OPTIONS)
        server.add_insecure_port(f"unix:{path}")
        return server, os.open(path, os.O_PATH)
    finally:
        os.close(folder_fd)
