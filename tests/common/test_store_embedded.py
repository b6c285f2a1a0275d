"""Where the embedded registry is stricter or smaller than etcd."""

import asyncio
from contextlib import aclosing

import grpc
import pytest
from aetcd import rpc

from pdserve.common.registry import embedded
from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.store import RegistryError

PASSWORD = "correct horse"


@pytest.mark.parametrize("metadata", [(), (("token", "mistaken"),)], ids=["no token", "wrong token"])
@pytest.mark.parametrize(
    "method",
    ["KV/Range", "KV/Put", "KV/Txn", "Lease/LeaseGrant", "Lease/LeaseKeepAlive", "Lease/LeaseRevoke", "Watch/Watch"],
)
async def test_every_method_needs_a_login(method, metadata):
    async with embedded_registry(PASSWORD) as endpoint, connect_raw(endpoint) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await channel.unary_stream(f"/etcdserverpb.{method}")(b"", metadata=metadata).read()
    assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED


async def test_a_watcher_older_than_the_history_is_told_to_list_again(monkeypatch):
    monkeypatch.setattr(embedded, "HISTORY_REVISIONS", 2)
    async with embedded_registry(PASSWORD) as endpoint, connect_raw(endpoint) as channel:
        login = await rpc.AuthStub(channel).Authenticate(rpc.AuthenticateRequest(name=EMBEDDED_USER, password=PASSWORD))
        metadata = (("token", login.token),)
        for _ in range(3):
            await rpc.KVStub(channel).Put(rpc.PutRequest(key=b"/a"), metadata=metadata)
        request = rpc.WatchRequest(create_request=rpc.WatchCreateRequest(key=b"/a", start_revision=2))
        created, cancelled = [each async for each in rpc.WatchStub(channel).Watch([request], metadata=metadata)]
    assert created.created
    assert cancelled.canceled
    assert cancelled.compact_revision == 3


async def test_the_registry_stops_with_a_watch_and_a_lease_open():
    async with embedded_registry(PASSWORD) as endpoint:
        store = EtcdStore(endpoint, user=EMBEDDED_USER, password=PASSWORD)
        await store.put("/a", b"1", await store.grant(60))
        views = store.watch("/")
        assert await anext(views) == {"/a": b"1"}
    async with aclosing(views):
        with pytest.raises(RegistryError, match="cannot reach"):
            await store.get("/a")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(views), 0.2)
    await store.close()


def connect_raw(endpoint):
    return grpc.aio.insecure_channel(endpoint, [("grpc.enable_http_proxy", 0)])
