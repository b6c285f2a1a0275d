"""Two routers' accounts and one real Redis, which is killed and frozen."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from pdserve.common.errors import UserError
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.accounts.keys import digest_of
from pdserve.router.accounts.redis import SharedRedis
from tests.support.certificates import make_certificates
from tests.support.ports import free_port
from tests.support.redis import PASSWORD, RedisServer

KEY = digest_of(b"sk-a")


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def connect(url):
    # The patience is long, so that a busy machine does not pass for an outage.
    return SharedRedis(url, "default", patience_s=2, heartbeat_interval_s=0.02)


@pytest.fixture
async def routers(tmp_path, redis):
    async with running_routers(tmp_path, redis.url) as pair:
        await connected(pair)
        yield pair


@asynccontextmanager
async def running_routers(folder, url):
    path = folder / "keys.yaml"
    path.write_text("version: 1\nkeys: [{key: sk-a, requests_per_minute: 6, tokens_per_minute: 100}]")
    pair = [LocalAccounts(keys_file=str(path), redis=connect(url)) for _ in range(2)]
    running = [asyncio.create_task(accounts.run()) for accounts in pair]
    yield pair
    for task in running:
        assert not task.done()
        task.cancel()
    await asyncio.wait(running)
    for accounts in pair:
        await accounts._redis.client.connection_pool.disconnect()


async def eventually(condition):
    async with asyncio.timeout(10):
        while not await condition():
            await asyncio.sleep(0.01)


async def connected(routers):
    async def all_up():
        return all(accounts._redis.is_up for accounts in routers)

    await eventually(all_up)


async def admitted(*routers):
    return [(await accounts.admit(KEY, True)).admitted for accounts in routers]


async def test_a_burst_over_two_routers_gets_exactly_the_limit(routers):
    verdicts = await asyncio.gather(*(accounts.admit(KEY, True) for accounts in routers * 20))
    assert sum(verdict.admitted for verdict in verdicts) == 6
    assert (await routers[0].admit(KEY, True)).standings["requests"].wait_s <= 10  # A refusal costs nothing.


async def test_tokens_spent_at_one_router_are_missing_at_the_other(routers, redis):
    routers[0].charge(KEY, 150, lambda debt_s: None)
    await eventually(lambda: asyncio.to_thread(redis.client.keys))
    verdict = await routers[1].admit(KEY, True)
    assert not verdict.admitted and 20 < verdict.standings["tokens"].wait_s < 31
    (name,) = redis.client.keys()
    assert name.decode() == f"pdserve:default:v1:limits:{KEY}:6:100" and 0 < redis.client.ttl(name) <= 92


async def test_each_goes_on_from_the_shared_count_and_an_empty_redis_is_told_of_it(routers, redis, caplog):
    a, b = routers
    assert await admitted(b, b, a) == [True] * 3
    redis.kill()
    assert await admitted(a, a, b) == [True] * 3
    await asyncio.to_thread(redis.start)
    await connected(routers)
    assert await admitted(a, a, b) == [True, False, False]
    assert "until Redis is back" in caplog.text and PASSWORD not in caplog.text


async def test_only_the_first_request_waits_for_a_frozen_redis(routers, redis):
    with redis.frozen():
        assert await admitted(routers[0]) == [True]
        began = time.monotonic()
        assert await admitted(*[routers[0]] * 6) == [True] * 5 + [False]
        await routers[0].save(KEY, "r", b"made meanwhile")
        assert await routers[0].load(KEY, "r") == b"made meanwhile"
        assert time.monotonic() - began < 0.5  # Well under one wait for Redis.
    await eventually(lambda: routers[1].load(KEY, "r"))


async def test_a_deletion_holds_at_every_router_and_through_an_outage(routers, redis):
    a, b = routers
    for name in ("kept", "early", "late"):
        await a.save(KEY, name, b"text")
    assert await b.load(KEY, "early") == b"text" and await b.load("other key", "early") is None
    assert not await b.delete("other key", "early") and await b.delete(KEY, "early")
    assert await a.load(KEY, "early") is None and not await a.delete(KEY, "early")
    await asyncio.sleep(0.3)
    redis.kill()
    assert [await a.load(KEY, name) for name in ("kept", "early")] == [b"text", None]
    assert not await b.delete(KEY, "late")  # It cannot tell whether there is one.
    await asyncio.to_thread(redis.start)

    async def is_gone():
        return await a.load(KEY, "late") is None

    await eventually(is_gone)
    assert await a.load(KEY, "kept") == b"text"


async def test_a_key_that_fills_redis_loses_only_its_own_responses(routers, redis):
    redis.client.config_set("maxmemory", 64 * 2**20)
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    a, b = routers
    await a.save("other key", "first", b"text")
    for number in range(80):
        await a.save(KEY, str(number), bytes(2**20))
    assert await b.load("other key", "first") == b"text"
    assert [number for number in range(80) if await b.load(KEY, str(number))] == list(range(49, 80))
    for number in range(74, 80):  # What is deleted leaves room.
        assert await b.delete(KEY, str(number))
    await a.save(KEY, "last", bytes(5 * 2**20))
    assert await b.load(KEY, "49") and await b.load(KEY, "last")


async def test_a_response_of_the_first_release_has_no_share_and_is_read_and_deleted(routers, redis):
    redis.client.set(f"pdserve:default:v1:responses:{KEY}:old", b"text", ex=3600)
    assert await routers[0].load(KEY, "old") == b"text"
    assert await routers[0].delete(KEY, "old") and await routers[1].load(KEY, "old") is None


async def test_a_redis_that_restarts_empty_gets_the_routers_responses_again(routers, redis):
    a, b = routers
    await a.save(KEY, "r", b"text")
    await a._store.catch_up()
    redis.kill()
    await asyncio.to_thread(redis.start)
    await eventually(lambda: b.load(KEY, "r"))


async def assert_shared(routers, name):
    await connected(routers)
    await routers[0].save(KEY, name, b"\xfftext")
    assert await routers[1].load(KEY, name) == b"\xfftext"


async def test_options_that_change_the_shape_of_answers_are_overruled(tmp_path, redis):
    async with running_routers(tmp_path, f"{redis.url}?protocol=3&decode_responses=True") as routers:
        await assert_shared(routers, "r")
        assert await routers[1].delete(KEY, "r")
        await routers[0]._store.catch_up()
        assert not routers[0]._store._local


async def test_a_unix_socket_serves_with_a_password_and_a_database(tmp_path):
    with RedisServer(tmp_path, "--unixsocket", tmp_path / "s") as redis:
        async with running_routers(tmp_path, f"unix://:{PASSWORD}@{tmp_path}/s?db=3") as routers:
            await assert_shared(routers, "r")
        assert list(redis.client.info("keyspace")) == ["db3"]


async def test_tls_needs_trust_in_both_directions(tmp_path, caplog):
    ours, theirs, port = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "theirs"), free_port()
    files = ("--tls-ca-cert-file", ours.ca_file, "--tls-cert-file", ours.cert_file, "--tls-key-file", ours.key_file)
    url = f"rediss://:{PASSWORD}@127.0.0.1:{port}?ssl_certfile={ours.cert_file}&ssl_keyfile={ours.key_file}"
    with RedisServer(tmp_path, "--tls-port", port, *files):
        async with running_routers(tmp_path, f"{url}&ssl_ca_certs={ours.ca_file}") as routers:
            await assert_shared(routers, "r")
        async with running_routers(tmp_path, f"{url}&ssl_ca_certs={theirs.ca_file}") as routers:
            await eventually(lambda: asyncio.sleep(0, "certificate verify failed" in caplog.text))
            assert await routers[0].load(KEY, "r") is None
    with pytest.raises(UserError, match=r"ssl_ca_certs.*No such file"):
        LocalAccounts(redis_url=f"{url}&ssl_ca_certs={tmp_path}/absent.pem")


async def test_routers_leave_a_server_that_has_become_a_replica_for_its_successor(tmp_path):
    name = tmp_path / "name"  # It stands in for a host's name, which a failover points at another server.
    name.symlink_to("old")
    with RedisServer(tmp_path, "--unixsocket", "old") as old, RedisServer(tmp_path, "--unixsocket", "new") as new:
        async with running_routers(tmp_path, f"unix://:{PASSWORD}@{name}") as routers:
            await assert_shared(routers, "before")
            old.client.replicaof("127.0.0.1", free_port())
            name.unlink()
            name.symlink_to("new")
            await routers[0].save(KEY, "after", b"text")
            await eventually(lambda: asyncio.to_thread(new.client.keys, "*:after"))


async def test_a_full_redis_is_one_outage_although_it_answers_reads(routers, redis, caplog):
    redis.client.config_set("maxmemory", 1)
    for _ in range(3):
        assert await admitted(routers[0]) == [True]
        await asyncio.sleep(0.1)
    assert caplog.text.count("until Redis is back") == 1 and "maxmemory" in caplog.text
    redis.client.config_set("maxmemory", 0)
    await assert_shared(routers, "r")


async def test_the_beat_ends_at_whichever_moment_it_is_cancelled(redis):
    for turns in range(1, 12):
        shared = connect(redis.url)
        beating = asyncio.Event()

        async def beat(shared=shared, beating=beating):
            beating.set()
            await shared.client.ping()

        running = asyncio.create_task(shared.run(beat))
        await beating.wait()
        for _ in range(turns - 1):
            await asyncio.sleep(0)
        running.cancel()
        assert (await asyncio.wait([running], timeout=5))[0]
        await shared.client.connection_pool.disconnect()
