"""Opens gRPC channels and servers, with proof of the cluster token on every call and TLS where it is configured."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from pdserve.common.errors import UserError
from pdserve.common.registry.records import Member
from pdserve.common.settings import ClusterSettings
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire import node_pb2_grpc
from pdserve.common.wire.proof import CallerProof, NodeProof, ProofError

HEARTBEAT_S = 0.5
SILENCE_S = 3.0  # A peer that has sent nothing for this long is taken for lost.

Context = grpc.aio.ServicerContext[Any, Any]

_REQUEST_TYPES = {
    "Generate": pb.Commands,
    "Watch": pb.WatchRequest,
    "Borrow": pb.BorrowerMessage,
    "Media": pb.MediaPiece,
}
_CALLER_PROOF_S = 10.0
_MAX_PREPARED_CALLS = 8
_MAX_REASON_CHARACTERS = 400

_SHARED_OPTIONS = [("grpc.max_receive_message_length", 64 << 20)]
_CLIENT_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # A node's proof has its registry record in it.
    ("grpc.max_metadata_size", 256 << 10),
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
    """Says in one line why a call ended."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, grpc.aio.AioRpcError):
        # These words may be a stranger's, and they end up in logs.
        details = (error.details() or error.code().name)[:_MAX_REASON_CHARACTERS]
        return "".join(character if character.isprintable() else " " for character in details)
    if isinstance(error, TimeoutError):
        return f"silent for {SILENCE_S:g} s"
    return str(error) or type(error).__name__


class NodeCall:
    """A two-way call to a node. Nothing is written to it or read from it before the node has proved itself.

    Each call has a proof of its own, because a channel reconnects in silence to whoever has the address by then.
    A call that has been answered stays on its connection, and ends with it.
    """

    def __init__(self, stub: Any, method: str, proof: CallerProof) -> None:
        self._call = getattr(stub, method)(metadata=proof.opening())
        self._failure: Exception | None = None
        self._proving = asyncio.create_task(self._prove(method, proof))

    @property
    def has_ended(self) -> bool:
        return bool(self._call.done())

    async def wait_for_proof(self) -> None:
        """Raises `ProofError`, `grpc.RpcError` or `TimeoutError` if the node does not give one."""
        if not self._proving.done():
            await asyncio.shield(self._proving)  # A reader and a writer may both be waiting.
        if self._failure:
            raise self._failure

    async def read(self) -> Any:
        await self.wait_for_proof()
        return await self._call.read()

    async def write(self, message: object) -> None:
        await self.wait_for_proof()
        await self._call.write(message)

    async def __aiter__(self) -> AsyncIterator[Any]:
        await self.wait_for_proof()
        while (message := await self._call.read()) is not grpc.aio.EOF:
            yield message

    def cancel(self) -> None:
        self._call.cancel()

    async def _prove(self, method: str, proof: CallerProof) -> None:
        call = self._call
        try:
            async with asyncio.timeout(SILENCE_S):
                reply = await call.initial_metadata()
                if not reply:
                    await call.read()  # A call that was refused, or never connected, raises the reason here.
                await call.write(_REQUEST_TYPES[method](proof=proof.answer(reply or ())))
        except (asyncio.CancelledError, asyncio.InvalidStateError):
            # gRPC raises these for a call that has ended meanwhile.
            self._failure = ProofError("the call ended before the proofs were exchanged")
        except Exception as error:
            self._failure = error
        if self._failure:
            call.cancel()


class NodeChannel:
    """Opens calls to one node. Each call names that node, so a later node at the same address turns it down."""

    def __init__(self, channel: grpc.aio.Channel, new_proof: Callable[[], CallerProof]) -> None:
        self._channel = channel
        self._stub = node_pb2_grpc.NodeStub(channel)  # type: ignore[no-untyped-call]
        self._new_proof = new_proof
        self._prepared: defaultdict[str, deque[NodeCall]] = defaultdict(deque)

    def call(self, method: str) -> NodeCall:
        prepared = self._prepared[method]
        while prepared:
            call = prepared.popleft()
            if not call.has_ended:
                return call
        return NodeCall(self._stub, method, self._new_proof())

    def prepare(self, method: str) -> None:
        """Opens a call ahead of need, so that a later `call` does not wait a round trip for the node's proof."""
        prepared = self._prepared[method]
        if len(prepared) < _MAX_PREPARED_CALLS:
            prepared.append(NodeCall(self._stub, method, self._new_proof()))

    async def close(self) -> None:
        await self._channel.close()


class _TlsFiles(NamedTuple):
    authority: bytes
    key: bytes
    certificate: bytes


class Credentials:
    """What a member needs to call nodes, or to be called as one."""

    def __init__(self, settings: ClusterSettings, token: str) -> None:
        self.token = token
        self._server_name = settings.grpc_server_name
        self._tls: _TlsFiles | None = None
        if settings.grpc_ca_file and settings.grpc_cert_file and settings.grpc_key_file:
            self._tls = _TlsFiles(
                authority=_read_pem(settings.grpc_ca_file),
                key=_read_pem(settings.grpc_key_file),
                certificate=_read_pem(settings.grpc_cert_file),
            )

    def connect(self, node_id: str, address: str, record: Member | None = None) -> NodeChannel:
        """Opens a channel to a node. With a `record`, each call also checks that the record is the node's own.

        Give the record that the id and the address came from, unless a member that has checked it passed them on.
        """
        options: list[tuple[str, Any]] = list(_CLIENT_OPTIONS)
        target = f"dns:///{address}"  # Otherwise an address could name another of gRPC's schemes, such as unix:.
        if self._tls is None:
            channel = grpc.aio.insecure_channel(target, options)
        else:
            if self._server_name:
                options.append(("grpc.ssl_target_name_override", self._server_name))
            tls = grpc.ssl_channel_credentials(
                root_certificates=self._tls.authority,
                private_key=self._tls.key,
                certificate_chain=self._tls.certificate,
            )
            channel = grpc.aio.secure_channel(target, tls, options)
        return NodeChannel(channel, lambda: CallerProof(self.token, node_id, address, record))

    async def is_genuine(self, member: Member) -> bool:
        """Whether a node answers at the record's address, knows the token, and confirms the record."""
        channel = self.connect(member.id, member.address, member)
        try:
            await channel.call("Borrow").wait_for_proof()
        except (ProofError, grpc.RpcError, TimeoutError):
            return False
        finally:
            await channel.close()
        return True

    def listen(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        """Returns a server that has yet to be started, and the port that it is bound to."""
        server = grpc.aio.server(options=_SERVER_OPTIONS)
        address = join_address(host, port)
        try:
            if self._tls is None:
                return server, server.add_insecure_port(address)
            tls = grpc.ssl_server_credentials(
                [(self._tls.key, self._tls.certificate)],
                root_certificates=self._tls.authority,
                require_client_auth=True,
            )
            return server, server.add_secure_port(address, tls)
        except RuntimeError as error:
            causes = "the port is in use, or the address is not this machine's"
            if self._tls:
                causes += ", or --grpc-key-file does not go with --grpc-cert-file"
            raise UserError(f"cannot listen on {address}: {causes}") from error

    async def admit(self, context: Context, member: Member) -> None:
        """Exchanges proofs with the caller. It ends the call unless the caller knows the token and wants this node."""
        try:
            proof = NodeProof(self.token, member, context.invocation_metadata() or ())
            await context.send_initial_metadata(proof.reply())
            async with asyncio.timeout(_CALLER_PROOF_S):
                first = await context.read()
            proof.check(b"" if first is grpc.aio.EOF else first.proof)
        except ProofError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the caller's proof did not come in time")


def _read_pem(name: str) -> bytes:
    try:
        content = Path(name).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from error
    if b"-----BEGIN" not in content:
        raise UserError(f"{name} is not a PEM file")
    return content
