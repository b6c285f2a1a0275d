"""An in-memory registry for `pdctl up`. It speaks the part of etcd's API that `EtcdStore` uses, and no more."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from aetcd import rpc  # type: ignore[import-untyped]

EMBEDDED_USER = "pdserve"
# A watcher that falls further behind than this is told to list again.
HISTORY_REVISIONS = 1024

_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),
    # Clients may ping as often as etcd lets them.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]
_Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def embedded_registry(password: str) -> AsyncIterator[str]:
    """Serves on a free loopback port, to clients that log in as `EMBEDDED_USER`. Yields the endpoint."""
    if not password:
        raise ValueError("the embedded registry needs a password")
    keyspace = _Keyspace()
    server = grpc.aio.server(handlers=_Service(keyspace, password).handlers(), options=_SERVER_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(grace=None)
        keyspace.close()


class _NoSuchLease(Exception):
    """The lease expired, was revoked or never existed."""


@dataclass
class _Lease:
    ttl_s: int
    expiry: asyncio.TimerHandle


class _Keyspace:
    """Keys, leases and recent changes. Requests are handled without awaiting, so each is atomic."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Any] = {}
        self._leases: dict[int, _Lease] = {}
        self._revision = 1
        self._history: deque[list[Any]] = deque(maxlen=HISTORY_REVISIONS)
        self._changed = asyncio.Event()

    def range(self, request: Any) -> Any:
        keys = sorted(key for key in self._entries if _covers(request, key))
        found = [self._entries[key] for key in keys]
        header = rpc.ResponseHeader(revision=self._revision)
        return rpc.RangeResponse(header=header, count=len(found), kvs=[] if request.count_only else found)

    def put(self, request: Any) -> Any:
        lease = self._entries[request.key].lease if request.ignore_lease else request.lease
        if lease and lease not in self._leases:
            raise _NoSuchLease
        entry = rpc.KeyValue(key=request.key, value=request.value, lease=lease, mod_revision=self._revision + 1)
        self._entries[request.key] = entry
        self._commit_revision([rpc.Event(type=rpc.Event.PUT, kv=entry)])
        return rpc.PutResponse()

    def transact(self, request: Any) -> Any:
        succeeded = all(self._holds(compare) for compare in request.compare)
        operations = request.success if succeeded else request.failure
        responses = []
        for operation in operations:
            if operation.HasField("request_put"):
                responses.append(rpc.ResponseOp(response_put=self.put(operation.request_put)))
            else:
                responses.append(rpc.ResponseOp(response_range=self.range(operation.request_range)))
        return rpc.TxnResponse(succeeded=succeeded, responses=responses)

    def grant(self, request: Any) -> Any:
        lease = secrets.randbits(62) + 1
        ttl_s = max(request.TTL, 1)
        self._start_countdown(lease, ttl_s)
        return rpc.LeaseGrantResponse(ID=lease, TTL=ttl_s)

    def refresh(self, request: Any) -> Any:
        lease = self._leases.get(request.ID)
        if lease:
            lease.expiry.cancel()
            self._start_countdown(request.ID, lease.ttl_s)
        return rpc.LeaseKeepAliveResponse(ID=request.ID, TTL=lease.ttl_s if lease else 0)

    def revoke(self, request: Any) -> Any:
        if request.ID not in self._leases:
            raise _NoSuchLease
        self._end_lease(request.ID)
        return rpc.LeaseRevokeResponse()

    async def watch(self, request: Any) -> AsyncIterator[Any]:
        revision = request.start_revision or self._revision + 1
        yield rpc.WatchResponse(created=True)
        while True:
            while revision > self._revision:
                await self._changed.wait()
            oldest = self._revision - len(self._history) + 1
            if revision < oldest:
                yield rpc.WatchResponse(canceled=True, compact_revision=oldest)
                return
            events = [event for event in self._history[revision - oldest] if _covers(request, event.kv.key)]
            if events:
                yield rpc.WatchResponse(events=events)
            revision += 1

    def close(self) -> None:
        for lease in self._leases.values():
            lease.expiry.cancel()

    def _holds(self, compare: Any) -> bool:
        """`EtcdStore` asks only whether a key has a value, or is absent."""
        entry = self._entries.get(compare.key)
        if compare.target == rpc.Compare.VALUE:
            return entry is not None and entry.value == compare.value
        return entry is None

    def _start_countdown(self, lease: int, ttl_s: int) -> None:
        expiry = asyncio.get_running_loop().call_later(ttl_s, self._end_lease, lease)
        self._leases[lease] = _Lease(ttl_s=ttl_s, expiry=expiry)

    def _end_lease(self, lease: int) -> None:
        self._leases.pop(lease).expiry.cancel()
        gone = [key for key, entry in self._entries.items() if entry.lease == lease]
        for key in gone:
            del self._entries[key]
        if gone:
            entries = [rpc.KeyValue(key=key, mod_revision=self._revision + 1) for key in gone]
            self._commit_revision([rpc.Event(type=rpc.Event.DELETE, kv=entry) for entry in entries])

    def _commit_revision(self, events: list[Any]) -> None:
        self._revision += 1
        self._history.append(events)
        self._changed.set()
        self._changed = asyncio.Event()


class _Service:
    """Puts a keyspace behind etcd's method names and a log-in."""

    def __init__(self, keyspace: _Keyspace, password: str) -> None:
        self._keyspace = keyspace
        self._password = password.encode()
        self._token = secrets.token_hex(16)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        services = {
            "Auth": {"Authenticate": _unary(self._authenticate, rpc.AuthenticateRequest)},
            "KV": {
                "Range": self._guarded(self._keyspace.range, rpc.RangeRequest),
                "Put": self._guarded(self._keyspace.put, rpc.PutRequest),
                "Txn": self._guarded(self._keyspace.transact, rpc.TxnRequest),
            },
            "Lease": {
                "LeaseGrant": self._guarded(self._keyspace.grant, rpc.LeaseGrantRequest),
                "LeaseKeepAlive": self._guarded(self._keyspace.refresh, rpc.LeaseKeepAliveRequest),
                "LeaseRevoke": self._guarded(self._keyspace.revoke, rpc.LeaseRevokeRequest),
            },
            "Watch": {
                "Watch": grpc.unary_stream_rpc_method_handler(self._watch, rpc.WatchRequest.FromString, _serialize)
            },
        }
        return [
            grpc.method_handlers_generic_handler(f"etcdserverpb.{name}", methods) for name, methods in services.items()
        ]

    async def _authenticate(self, request: Any, context: _Context) -> Any:
        if request.name != EMBEDDED_USER or not secrets.compare_digest(request.password.encode(), self._password):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "authentication failed, invalid user ID or password")
        return rpc.AuthenticateResponse(token=self._token)

    async def _require_login(self, context: _Context) -> None:
        tokens = [str(value).encode() for name, value in context.invocation_metadata() or () if name == "token"]
        if not tokens or not secrets.compare_digest(tokens[0], self._token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "invalid auth token")

    def _guarded(self, method: Callable[[Any], Any], request_type: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(request: Any, context: _Context) -> Any:
            await self._require_login(context)
            try:
                return method(request)
            except _NoSuchLease:
                await context.abort(grpc.StatusCode.NOT_FOUND, "requested lease not found")

        return _unary(handle, request_type)

    async def _watch(self, request: Any, context: _Context) -> None:
        await self._require_login(context)
        async for response in self._keyspace.watch(request.create_request):
            await context.write(response)


def _unary(handle: Callable[[Any, _Context], Any], request_type: Any) -> "grpc.RpcMethodHandler[Any, Any]":
    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString, _serialize)


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())


def _covers(request: Any, key: bytes) -> bool:
    """Whether the key is in the request's range. No end means one key, and an end of a zero byte means no bound."""
    if not request.range_end:
        return bool(key == request.key)
    return bool(request.key <= key and (request.range_end == b"\0" or key < request.range_end))
