"""Opens gRPC channels and servers, with the cluster's token on every call and TLS where it is configured."""

import hmac
from pathlib import Path
from typing import Any

import grpc

from pdcluster.errors import UserError
from pdcluster.settings import ClusterSettings
from pdcluster.wire import node_pb2_grpc

HEARTBEAT_S = 0.5
SILENCE_S = 3.0  # a peer that has sent nothing for this long is taken for lost

Context = grpc.aio.ServicerContext[Any, Any]

_SHARED_OPTIONS = [("grpc.max_receive_message_length", 64 << 20)]
_CLIENT_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Otherwise a new channel would inherit the dead connection that it was opened to replace.
    ("grpc.use_local_subchannel_pool", 1),
]
_SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),
    # Pings find a router that is frozen or cut off, so that its sequences give up their blocks.
    ("grpc.keepalive_time_ms", 4000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.http2.max_pings_without_data", 0),
    # Borrow calls come in bursts, which gRPC would otherwise start to reject at 1,000.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def describe(error: BaseException) -> str:
    """One line on why a call ended."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, grpc.aio.AioRpcError):
        return error.details() or error.code().name
    if isinstance(error, TimeoutError):
        return f"silent for {SILENCE_S:g} s"
    return str(error) or type(error).__name__


class NodeChannel:
    """Calls to one node. They name it, so a later node at the same address turns them down."""

    def __init__(self, channel: grpc.aio.Channel, token: str, node_id: str) -> None:
        self._channel = channel
        self._stub = node_pb2_grpc.NodeStub(channel)  # type: ignore[no-untyped-call]
        self._metadata = (("token-bin", token.encode()), ("node", node_id))

    def call(self, method: str, *request: object) -> Any:
        return getattr(self._stub, method)(*request, metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close()


class Credentials:
    """What a member needs to call nodes, or to be called as one."""

    def __init__(self, settings: ClusterSettings, token: str) -> None:
        self.token = token
        self._server_name = settings.grpc_server_name
        self._tls: list[bytes] | None = None
        if settings.grpc_ca_file and settings.grpc_cert_file and settings.grpc_key_file:
            files = (settings.grpc_ca_file, settings.grpc_key_file, settings.grpc_cert_file)
            self._tls = [_read_pem(name) for name in files]

    def connect(self, node_id: str, address: str) -> NodeChannel:
        options: list[tuple[str, Any]] = list(_CLIENT_OPTIONS)
        if self._tls is None:
            return NodeChannel(grpc.aio.insecure_channel(address, options), self.token, node_id)
        if self._server_name:
            options.append(("grpc.ssl_target_name_override", self._server_name))
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*self._tls), options)
        return NodeChannel(channel, self.token, node_id)

    def listen(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        server = grpc.aio.server(options=_SERVER_OPTIONS)
        address = join_address(host, port)
        try:
            if self._tls is None:
                return server, server.add_insecure_port(address)
            authority, key, certificate = self._tls
            tls = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
            return server, server.add_secure_port(address, tls)
        except RuntimeError as error:
            causes = "the port is in use, or the address is not this machine's"
            if self._tls:
                causes += ", or --grpc-key-file does not go with --grpc-cert-file"
            raise UserError(f"cannot listen on {address}: {causes}") from error

    async def admit(self, context: Context, node_id: str) -> None:
        """Ends the call unless it has the token and is meant for this node."""
        metadata: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
        if not hmac.compare_digest(metadata.get("token-bin", b""), self.token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the cluster token is wrong or missing")
        if metadata.get("node") != node_id:
            await context.abort(grpc.StatusCode.NOT_FOUND, "another node has this address now")
        # Left to the first write, the headers would be sent again with the status if the handler ended during that
        # write. gRPC refuses that, and the call would get no status.
        await context.send_initial_metadata(())


def _read_pem(name: str) -> bytes:
    try:
        content = Path(name).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from error
    if b"-----BEGIN" not in content:
        raise UserError(f"{name} is not a PEM file")
    return content
