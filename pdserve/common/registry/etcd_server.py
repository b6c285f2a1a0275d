"""The connection to one etcd server: the log-in, calls with a deadline, and a watch that notices a dead server."""

import asyncio
import math
import re
from collections.abc import AsyncGenerator
from typing import Any

import grpc
from aetcd import rpc  # type: ignore[import-untyped]

ATTEMPT_TIMEOUT_S = 2.0
WATCH_PROBE_INTERVAL_S = 2.0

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
_REFUSALS = {
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
}
# A learner, or a server that is still joining, answers with these words. From etcd 3.6 on they have a refusal's code,
# although another server would serve the call.
_NOT_SERVING_YET = re.compile(r"not supported for learner|not capable")
# These mean that we must log in again. Only the first of them has a status code of its own.
_STALE_LOGIN = re.compile(r"invalid auth token|user name is empty|revision .* is old")
# These match gRPC's long accounts of a failure to connect, and capture the words that say why.
_CONNECT_FAILURE = re.compile(
    r"failed to connect to all addresses; last error: \w+: ipv[46]:\S+ (?:Failed.*?host: )?(.+)"
)
_LOOKUP_FAILURE = re.compile(r"errors resolving (\S+?):\d+: .*: ([^:\]]+)\]")


class ServerError(Exception):
    """One server did not do what was asked."""

    def __init__(self, cause: str | None, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(cause or code.name)
        self.code = code

    @property
    def is_refusal(self) -> bool:
        """Whether every server of the cluster would answer alike."""
        return self.code in _REFUSALS and not _NOT_SERVING_YET.search(str(self))


class Server:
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

    async def call(self, request: Any, time_left_s: float = math.inf) -> Any:
        timeout_s = min(ATTEMPT_TIMEOUT_S, time_left_s)
        try:
            async with asyncio.timeout(timeout_s):
                token = await self._log_in()
                try:
                    return await self._send(request, token)
                except ServerError as failure:
                    if not (self._login and _STALE_LOGIN.search(str(failure))):
                        raise
                return await self._send(request, await self._log_in(stale=token))
        except TimeoutError:
            # An etcd that lost its data does not refuse an old token: it waits to reach the token's log index.
            self._token = None
            raise ServerError(f"no answer from {self.address} in {timeout_s:.1f} s") from None

    async def follow(self, prefix: str) -> AsyncGenerator[dict[str, bytes], None]:
        """Yields what is under `prefix`, now and after each change, until it raises `ServerError`."""
        listing = await self.call(rpc.RangeRequest(**key_range(prefix)))
        view = values_of(listing)
        revision = listing.header.revision
        create = rpc.WatchCreateRequest(**key_range(prefix), start_revision=revision + 1)
        method: grpc.aio.UnaryStreamMultiCallable[Any, Any] = self._channel.unary_stream(
            "/etcdserverpb.Watch/Watch", rpc.WatchRequest.SerializeToString, rpc.WatchResponse.FromString
        )
        stream = method(rpc.WatchRequest(create_request=create), metadata=_metadata(self._token))
        try:
            await self._next_response(stream, prefix, revision)  # The first response only confirms the watch.
            while True:
                yield dict(view)
                response = await self._next_response(stream, prefix, revision)
                for event in response.events:
                    revision = event.kv.mod_revision
                    if event.type == rpc.Event.DELETE:
                        view.pop(_key(event.kv), None)
                    else:
                        view[_key(event.kv)] = event.kv.value
        except ServerError:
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
            while True:
                await asyncio.wait([read], timeout=WATCH_PROBE_INTERVAL_S)
                if read.done():
                    break
                # A quiet prefix and a frozen or cut-off server look alike. Only the first can answer a quorum read.
                probe = rpc.RangeRequest(key=key_range(prefix)["key"], count_only=True)
                answer = await self.call(probe)
                if answer.header.revision < revision:
                    raise ServerError("the revision went backwards")
        finally:
            if not read.done():
                read.cancel()
            elif not read.cancelled():
                read.exception()  # Otherwise asyncio would log a read that failed together with its probe.
        try:
            response: Any = grpc.aio.EOF if read.cancelled() else read.result()
        except grpc.aio.AioRpcError as error:
            raise ServerError(plain_cause(error.details()), error.code()) from error
        if response is grpc.aio.EOF:
            raise ServerError("the stream ended")
        if response.canceled:
            raise ServerError(response.cancel_reason or "the history was compacted")
        return response

    async def _log_in(self, stale: str | None = None) -> str:
        """Returns the token, which is empty where none is needed. Concurrent calls share one log-in."""
        if not self._login:
            return ""
        async with self._logging_in:
            if self._token is None or self._token == stale:
                try:
                    response = await self._send(self._login, token=None)
                    self._token = str(response.token)
                except ServerError as failure:
                    if "authentication is not enabled" not in str(failure):
                        raise
                    self._token = ""
            return self._token

    async def _send(self, request: Any, token: str | None) -> Any:
        if self._closed:
            raise ServerError("the store is closed")
        path, response_type = _METHODS[type(request)]
        method = self._channel.unary_unary(path, type(request).SerializeToString, response_type.FromString)
        try:
            return await method(request, metadata=_metadata(token))
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, which must not look like a cancellation of their callers.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise ServerError("the store is closed") from None
        except grpc.aio.AioRpcError as error:
            raise ServerError(plain_cause(error.details()), error.code()) from error


def plain_cause(details: str | None) -> str | None:
    """Cuts gRPC's account of a failure down to its cause. An account that is worded otherwise stays whole."""
    if found := _CONNECT_FAILURE.fullmatch(details or ""):
        return found[1]
    if found := _LOOKUP_FAILURE.fullmatch(details or ""):
        return f"the name {found[1]} does not resolve ({found[2]})"
    return details


def _metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    # `hasleader` makes a server that is cut off from its cluster fail calls and end watches instead of stalling.
    return (("hasleader", "true"), ("token", token)) if token else (("hasleader", "true"),)


def key_range(prefix: str) -> dict[str, bytes]:
    """Returns the fields of a request for every key that starts with `prefix`."""
    if not prefix:
        return {"key": b"\0", "range_end": b"\0"}
    start = prefix.encode()
    # UTF-8 has no byte 0xFF, so the last byte can always be raised.
    return {"key": start, "range_end": start[:-1] + bytes([start[-1] + 1])}


def _key(entry: Any) -> str:
    # Another program's binary key must not end a watch.
    return str(entry.key, errors="backslashreplace")


def values_of(listing: Any) -> dict[str, bytes]:
    return {_key(entry): entry.value for entry in listing.kvs}
