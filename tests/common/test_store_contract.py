"""What every `Store` promises, checked against real etcd and the embedded registry alike."""

import asyncio
import secrets
from contextlib import AsyncExitStack, aclosing

import pytest

from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.store import RegistryError
from tests.support.etcd import Etcd

PASSWORD = "correct horse"


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        server.require_login(PASSWORD)
        yield server


@pytest.fixture(params=["etcd", "embedded"])
def server(request):
    """The real etcd, or None where the embedded registry is under test."""
    return request.getfixturevalue("etcd") if request.param == "etcd" else None


@pytest.fixture
async def connect(server):
    async with AsyncExitStack() as stack:
        if server:
            endpoint, user = server.endpoint, "root"
        else:
            endpoint, user = await stack.enter_async_context(embedded_registry(PASSWORD)), EMBEDDED_USER

        def connect(user=user, password=PASSWORD):
            store = EtcdStore(endpoint, user=user, password=password)
            stack.push_async_callback(store.close)
            return store

        yield connect


@pytest.fixture
async def store(connect):
    return connect()


@pytest.fixture
def prefix():
    return f"/{secrets.token_hex(4)}/"


@pytest.fixture
def key(prefix):
    return prefix + "key"


async def next_view(views):
    return await asyncio.wait_for(anext(views), 20)


async def test_get_returns_the_last_value_put(store, key):
    assert await store.get(key) is None
    for value in (b"first", b"\x00\xff", b""):
        await store.put(key, value)
        assert await store.get(key) == value


async def test_list_returns_only_keys_under_the_prefix(store, prefix):
    inside = {prefix + "a/": b"1", prefix + "a/b/c": b"2", prefix + "a/节点": b"3"}
    outside = {prefix + "a": b"4", prefix + "a.": b"5", prefix + "a0": b"6"}
    for key, value in (inside | outside).items():
        await store.put(key, value)
    assert await store.list(prefix + "a/") == inside
    assert await store.list(prefix + "none/") == {}
    assert (await store.list("")).items() >= (inside | outside).items()


async def test_a_cluster_larger_than_a_default_grpc_message_is_listed_and_watched(store, prefix):
    members = {f"{prefix}{index}": bytes(4096) for index in range(1100)}
    lease = await store.grant(60)
    writers = asyncio.Semaphore(50)

    async def register(key):
        async with writers:
            await store.put(key, members[key], lease)

    await asyncio.gather(*map(register, members))
    assert await store.list(prefix) == members
    async with aclosing(store.watch(prefix)) as views:
        assert await next_view(views) == members
        await store.revoke(lease)
        assert await next_view(views) == {}


async def test_racing_creators_agree_on_one_value(connect, key):
    values = [b"%d" % index for index in range(8)]
    standing = await asyncio.gather(*(connect().create(key, value) for value in values))
    assert set(standing) == {await connect().get(key)}
    assert standing[0] in values


async def test_a_created_key_belongs_to_the_winners_lease(store, key):
    winner, loser = await store.grant(60), await store.grant(60)
    assert await store.create(key, b"winner", winner) == b"winner"
    assert await store.create(key, b"loser", loser) == b"winner"
    await store.revoke(loser)
    assert await store.get(key) == b"winner"
    await store.revoke(winner)
    assert await store.create(key, b"next") == b"next"


async def test_replace_does_not_create(store, key):
    assert not await store.replace(key, b"value", b"")
    assert await store.get(key) is None


async def test_of_racing_replacers_one_wins(connect, store, key):
    await store.put(key, b"old")
    values = [b"%d" % index for index in range(8)]
    won = await asyncio.gather(*(connect().replace(key, value, b"old") for value in values))
    assert sum(won) == 1 and await store.get(key) == values[won.index(True)]
    assert await store.replace(key, values[won.index(True)], b"old")  # as when a request is sent twice


async def test_replace_keeps_the_lease(store, key):
    lease = await store.grant(60)
    await store.put(key, b"old", lease)
    assert await store.replace(key, b"new", b"old")
    assert await store.get(key) == b"new"
    await store.revoke(lease)
    assert await store.get(key) is None


async def test_put_takes_a_key_off_its_old_lease(store, key):
    lease = await store.grant(60)
    await store.put(key, b"leased", lease)
    await store.put(key, b"lasting")
    await store.revoke(lease)
    assert await store.get(key) == b"lasting"


async def test_a_revoked_lease_can_be_revoked_again_but_not_used(store, key):
    lease = await store.grant(60)
    await store.revoke(lease)
    await store.revoke(lease)
    assert not await store.refresh(lease)
    for write in (store.put, store.create):
        with pytest.raises(RegistryError, match="lease not found"):
            await write(key, b"value", lease)
    assert await store.get(key) is None


async def test_only_a_refreshed_lease_outlives_its_ttl(store, prefix):
    kept, dropped = await store.grant(2), await store.grant(2)
    await store.put(prefix + "kept", b"", kept)
    await store.put(prefix + "dropped", b"", dropped)
    async with aclosing(store.watch(prefix)) as views:
        assert len(await next_view(views)) == 2
        change = asyncio.create_task(next_view(views))
        while not change.done():
            assert await store.refresh(kept)
            await asyncio.wait([change], timeout=0.2)
        assert change.result() == {prefix + "kept": b""}
    assert await store.refresh(kept)
    assert not await store.refresh(dropped)


async def test_watch_yields_a_new_whole_view_after_each_change_under_its_prefix(connect, prefix):
    writer, lease = connect(), await connect().grant(60)
    a, b = prefix + "in/a", prefix + "in/b"
    async with aclosing(connect().watch(prefix + "in/")) as views:
        seen = [await next_view(views)]
        await writer.put(a, b"1", lease)
        seen.append(await next_view(views))
        await writer.put(prefix + "out", b"")
        await writer.create(b, b"2")
        seen.append(await next_view(views))
        await writer.replace(a, b"3", b"1")
        seen.append(await next_view(views))
        await writer.revoke(lease)
        seen.append(await next_view(views))
    assert seen == [{}, {a: b"1"}, {a: b"1", b: b"2"}, {a: b"3", b: b"2"}, {b: b"2"}]


async def test_a_watcher_that_falls_behind_catches_up_in_order(store, prefix, key):
    async with aclosing(store.watch(prefix)) as views:
        await next_view(views)
        for count in range(1, 51):
            await store.put(key, bytes([count]))
        seen = 0
        while seen < 50:
            [count] = (await next_view(views))[key]
            assert count > seen
            seen = count


async def test_cancelling_a_watch_leaves_no_task_and_a_working_store(store, prefix, key):
    views = store.watch(prefix)
    await next_view(views)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(views), 0.05)
    await store.put(key, b"value")
    assert await store.get(key) == b"value"
    assert not [task for task in asyncio.all_tasks() if task.get_coro().__name__ == "read"]


@pytest.mark.parametrize("login", [{"password": "wrong"}, {"user": "nobody"}])
async def test_a_wrong_login_is_refused_by_name(connect, key, login):
    with pytest.raises(RegistryError, match=r"127\.0\.0\.1:\d+ refused: .*invalid user ID or password"):
        await connect(**login).get(key)


async def test_keys_are_closed_to_a_client_that_does_not_log_in(connect, store, prefix, key):
    await store.put(key, b"secret")
    stranger = connect(user=None, password=None)
    for call in (
        lambda: stranger.get(key),
        lambda: stranger.list(prefix),
        lambda: stranger.put(key, b""),
        lambda: stranger.create(key, b""),
        lambda: stranger.replace(key, b"", b""),
    ):
        with pytest.raises(RegistryError, match="refused"):
            await call()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stranger.watch(prefix)), 0.2)
    assert await store.get(key) == b"secret"


async def test_a_closed_store_fails_its_calls(store, key):
    await store.close()
    with pytest.raises(RegistryError, match="closed"):
        await store.get(key)
