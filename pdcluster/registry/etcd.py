"""The `Store` over etcd's v3 gRPC API, with TLS, log-in, failover and a watch that outlasts outages."""

import asyncio
import logging
import random
import re
import ssl
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

import grpc
from aetcd import rpc  # type: ignore[import-untyped]

from pdcluster.errors import UserError
from pdcluster.registry.store import RegistryError

log = logging.getLogger(__name__)

DEFAULT_PORT = 2379
ATTEMPT_TIMEOUT_S = 2.0
CALL_TIMEOUT_S = 5.0
WATCH_PROBE_INTERVAL_S = 2.0
MAX_RETRY_DELAY_S = 1.0

# Lease refreshes and watches are two-way streams in etcd. We send one request on each, so they are called as unary
# and server-streaming methods, which is the same on the wire and spares a writer task.
_METHODS = {
    rpc.AuthenticateRequest: ("/etcdserverpb.Auth/Authenticate", rpc.AuthenticateResponse),
    rpc.RangeRequest: ("/etcdserverpb.KV/Range", rpc.RangeResponse),
    rpc.PutRequest: ("/etcdserverpb.KV/Put", rpc.PutResponse),
    rpc.TxnRequest: ("/etcdserverpb.KV/Txn", rpc.TxnResponse),
    rpc.LeaseGrantRequest: ("/etcdserverpb.Lease/LeaseGrant", rpc.LeaseGrantResponse),
    rpc.LeaseKeepAliveRequest: ("/etcdserverpb.Lease/LeaseKeepAlive", rpc.LeaseKeepAliveResponse),
    rpc.LeaseRevokeRequest: ("/etcdserverpb.Lease/LeaseRevoke", rpc.LeaseRevokeResponse),
}
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # Otherwise a new store inherits the backoff of any other in this process.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 4000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Pings drop a half-open connection. etcd hangs up on clients that ping within 5 s, or with no call open.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 0),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
]
# Answers that every server of a cluster would give alike.
_REFUSALS = {
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
}
# Only the first of these has a status code of its own.
_STALE_LOGIN = re.compile(r"invalid auth token|user name is empty|revision .* is old")
_ENDPOINT = re.compile(r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>[0-9]{1,5}))?/?")


class EtcdStore:
    """Stays with one of the comma-separated `endpoints` until it fails. Make it inside a running loop."""

    def __init__(
        self,
        endpoints: str,
        *,
        user: str | None = None,
        password: str | None = None,
        ca_file: str | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> None:
        if bool(user) != bool(password):
            raise UserError("an etcd user and password must be given together")
        login = rpc.AuthenticateRequest(name=user, password=password) if user else None
        addresses = [_parse_endpoint(endpoint.strip()) for endpoint in endpoints.split(",")]
        credentials = _tls_credentials(ca_file, cert_file, key_file)
        self._servers = [
            _Server(address, credentials if https or ca_file or cert_file else None, login)
            for address, https in addresses
        ]
        self._current = self._servers[0]
        self._name = "etcd at " + ",".join(address for address, _ in addresses)

    async def get(self, key: str) -> bytes | None:
        found = await self._call(rpc.RangeRequest(key=key.encode()))
        return found.kvs[0].value if found.kvs else None

    async def list(self, prefix: str) -> dict[str, bytes]:
        return _values(await self._call(rpc.RangeRequest(**_key_range(prefix))))

    async def put(self, key: str, value: bytes, lease: int = 0) -> None:
        await self._call(rpc.PutRequest(key=key.encode(), value=value, lease=lease))

    async def create(self, key: str, value: bytes, lease: int = 0) -> bytes:
        put = rpc.RequestOp(request_put=rpc.PutRequest(key=key.encode(), value=value, lease=lease))
        get = rpc.RequestOp(request_range=rpc.RangeRequest(key=key.encode()))
        absent = await self._call(rpc.TxnRequest(compare=[_is_absent(key)], success=[put], failure=[get]))
        return value if absent.succeeded else bytes(absent.responses[0].response_range.kvs[0].value)

    async def replace(self, key: str, value: bytes, expected: bytes) -> bool:
        holds = rpc.Compare(key=key.encode(), target=rpc.Compare.VALUE, result=rpc.Compare.EQUAL, value=expected)
        put = rpc.RequestOp(request_put=rpc.PutRequest(key=key.encode(), value=value, ignore_lease=True))
        held = await self._call(rpc.TxnRequest(compare=[holds], success=[put]))
        # A request that was sent twice fails the second time because it succeeded the first.
        return held.succeeded or await self.get(key) == value

    async def grant(self, ttl_s: int) -> int:
        return int((await self._call(rpc.LeaseGrantRequest(TTL=ttl_s))).ID)

    async def refresh(self, lease: int) -> bool:
        return bool((await self._call(rpc.LeaseKeepAliveRequest(ID=lease))).TTL > 0)

    async def revoke(self, lease: int) -> None:
        try:
            await self._call(rpc.LeaseRevokeRequest(ID=lease))
        except RegistryError as error:
            cause = error.__cause__
            if not (isinstance(cause, _Failure) and cause.code is grpc.StatusCode.NOT_FOUND):
                raise

    async def watch(self, prefix: str) -> AsyncGenerator[Mapping[str, bytes], None]:
        # Every break ends in a fresh list. Resuming from a revision would be cheaper, but is wrong if etcd lost its
        # data and has since counted past that revision, which a client cannot tell.
        shown = None
        failures = 0
        while True:
            server = self._current
            try:
                async with aclosing(server.follow(prefix)) as views:
                    async for view in views:
                        if failures:
                            log.info("watching %s on %s again", prefix, server.address)
                        failures = 0
                        if view != shown:
                            shown = view
                            yield view
            except _Failure as failure:
                if not failures:
                    log.warning("cannot watch %s on %s, and will keep trying: %s", prefix, server.address, failure)
                failures += 1
                self._move_on_from(server)
            await asyncio.sleep(min(0.1 * failures, MAX_RETRY_DELAY_S) * random.uniform(0.5, 1))

    async def close(self) -> None:
        for server in self._servers:
            await server.close()

    async def _call(self, request: Any) -> Any:
        """Any of our requests may be sent twice: at worst that leaves an unused lease to expire."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + CALL_TIMEOUT_S
        first = self._servers.index(self._current)
        causes = []
        # A lone server gets a second try, as the first may only have found a dead connection or log-in.
        for attempt in range(max(2, len(self._servers))):
            server = self._servers[(first + attempt) % len(self._servers)]
            try:
                return await server.call(request, min(ATTEMPT_TIMEOUT_S, deadline - loop.time()))
            except _Failure as failure:
                if failure.code in _REFUSALS:
                    raise RegistryError(f"{self._name} refused: {failure}") from failure
                causes.append(str(failure))
                self._move_on_from(server)
            if loop.time() >= deadline:
                break
        raise RegistryError(f"cannot reach {self._name}: {'; '.join(dict.fromkeys(causes))}")

    def _move_on_from(self, server: "_Server") -> None:
        if self._current is server:
            self._current = self._servers[(self._servers.index(server) + 1) % len(self._servers)]


class _Failure(Exception):
    """One server did not do what was asked."""

    def __init__(self, cause: str | None, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(cause or code.name)
        self.code = code


class _Server:
    """The connection to one endpoint, and our log-in there."""

    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None, login: Any) -> None:
        self.address = address
        # With no scheme, gRPC would read a host named "unix" or "dns" as one.
        target = f"dns:///{address}"
        if credentials:
            self._channel = grpc.aio.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        self._login = login
        self._token: str | None = None
        self._logging_in = asyncio.Lock()
        self._closed = False

    async def call(self, request: Any, timeout_s: float) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                token = await self._log_in()
                try:
                    return await self._send(request, token)
                except _Failure as failure:
                    if not (self._login and _STALE_LOGIN.search(str(failure))):
                        raise
                return await self._send(request, await self._log_in(stale=token))
        except TimeoutError:
            # An etcd that lost its data does not refuse an old token: it waits to reach the token's log index.
            self._token = None
            raise _Failure(f"no answer from {self.address} in {timeout_s:.1f} s") from None

    async def follow(self, prefix: str) -> AsyncGenerator[dict[str, bytes], None]:
        """Yields what is under `prefix`, now and after each change, until it raises `_Failure`."""
        listing = await self.call(rpc.RangeRequest(**_key_range(prefix)), ATTEMPT_TIMEOUT_S)
        view, revision = _values(listing), listing.header.revision
        create = rpc.WatchCreateRequest(**_key_range(prefix), start_revision=revision + 1)
        method: grpc.aio.UnaryStreamMultiCallable[Any, Any] = self._channel.unary_stream(
            "/etcdserverpb.Watch/Watch", rpc.WatchRequest.SerializeToString, rpc.WatchResponse.FromString
        )
        stream = method(rpc.WatchRequest(create_request=create), metadata=_metadata(self._token))
        try:
            await self._next_response(stream, prefix, revision)
            while True:
                yield dict(view)
                response = await self._next_response(stream, prefix, revision)
                for event in response.events:
                    revision = event.kv.mod_revision
                    if event.type == rpc.Event.DELETE:
                        view.pop(_key(event.kv), None)
                    else:
                        view[_key(event.kv)] = event.kv.value
        except _Failure:
            self._token = None
            raise
        finally:
            stream.cancel()

    async def close(self) -> None:
        self._closed = True
        await self._channel.close()

    async def _next_response(self, stream: grpc.aio.UnaryStreamCall[Any, Any], prefix: str, revision: int) -> Any:
        # The read is a task because a timeout around it would cancel the whole stream.
        read = asyncio.create_task(stream.read())
        try:
            while not (await asyncio.wait([read], timeout=WATCH_PROBE_INTERVAL_S))[0]:
                # A quiet prefix and a frozen or cut-off server look alike. Only the first can answer a quorum read.
                probe = rpc.RangeRequest(key=_key_range(prefix)["key"], count_only=True)
                if (await self.call(probe, ATTEMPT_TIMEOUT_S)).header.revision < revision:
                    raise _Failure("the revision went backwards")
        finally:
            if not read.cancel() and not read.cancelled():
                read.exception()  # Or asyncio logs a read that failed together with its probe.
        try:
            response: Any = grpc.aio.EOF if read.cancelled() else read.result()
        except grpc.aio.AioRpcError as error:
            raise _Failure(error.details(), error.code()) from error
        if response is grpc.aio.EOF:
            raise _Failure("the stream ended")
        if response.canceled:
            raise _Failure(response.cancel_reason or "the history was compacted")
        return response

    async def _log_in(self, stale: str | None = None) -> str:
        """Returns the token, which is empty where none is needed. Concurrent calls share one log-in."""
        if not self._login:
            return ""
        async with self._logging_in:
            if self._token is None or self._token == stale:
                try:
                    self._token = str((await self._send(self._login, None)).token)
                except _Failure as failure:
                    if "authentication is not enabled" not in str(failure):
                        raise
                    self._token = ""
            return self._token

    async def _send(self, request: Any, token: str | None) -> Any:
        if self._closed:
            raise _Failure("the store is closed")
        path, response_type = _METHODS[type(request)]
        method = self._channel.unary_unary(path, type(request).SerializeToString, response_type.FromString)
        try:
            return await method(request, metadata=_metadata(token))
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, which must not look like a cancellation of their callers.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise _Failure("the store is closed") from None
        except grpc.aio.AioRpcError as error:
            raise _Failure(error.details(), error.code()) from error


def _metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    # `hasleader` makes a server that is cut off from its cluster fail calls and end watches instead of stalling.
    return (("hasleader", "true"), ("token", token)) if token else (("hasleader", "true"),)


def _key_range(prefix: str) -> dict[str, bytes]:
    if not prefix:
        return {"key": b"\0", "range_end": b"\0"}
    start = prefix.encode()
    # UTF-8 has no byte 0xFF, so the last byte can always be raised.
    return {"key": start, "range_end": start[:-1] + bytes([start[-1] + 1])}


def _is_absent(key: str) -> Any:
    return rpc.Compare(key=key.encode(), target=rpc.Compare.CREATE, result=rpc.Compare.EQUAL, create_revision=0)


def _key(entry: Any) -> str:
    # Another program's binary key must not end a watch.
    return str(entry.key, errors="backslashreplace")


def _values(listing: Any) -> dict[str, bytes]:
    return {_key(entry): entry.value for entry in listing.kvs}


def _parse_endpoint(endpoint: str) -> tuple[str, bool]:
    """Returns `host:port`, and whether the scheme asks for TLS."""
    if "@" in endpoint:
        raise UserError("an etcd endpoint cannot hold a user or password; give them separately")
    match = _ENDPOINT.fullmatch(endpoint)
    if not match or not 0 < (port := int(match["port"] or DEFAULT_PORT)) < 65536:
        raise UserError(f"etcd endpoint {endpoint!r} is not HOST:PORT, http://HOST:PORT or https://HOST:PORT")
    return f"{match['host']}:{port}", match["scheme"] == "https"


def _tls_credentials(ca_file: str | None, cert_file: str | None, key_file: str | None) -> grpc.ChannelCredentials:
    if bool(cert_file) != bool(key_file):
        raise UserError("an etcd client certificate and its key must be given together")
    try:
        contents = [Path(file).read_bytes() if file else None for file in (ca_file, key_file, cert_file)]
    except OSError as error:
        raise UserError(f"cannot read the etcd TLS file {error.filename}: {error.strerror}") from error
    # gRPC accepts any bytes here, and later fails every call without saying why.
    checker = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca_file:
            checker.load_verify_locations(ca_file)
    except ssl.SSLError as error:
        raise UserError(f"the etcd CA file {ca_file} holds no PEM certificate") from error
    try:
        if cert_file:
            checker.load_cert_chain(cert_file, key_file, password="")
    except ssl.SSLError as error:
        raise UserError(f"{cert_file} and {key_file} are not a PEM certificate and its unencrypted key") from error
    return grpc.ssl_channel_credentials(*contents)
