"""Two routers' accounts and one real Redis, which is killed and frozen."""

import asyncio
import time

import pytest

from router.accounts import redis as redis_module
from router.accounts.accounts import HeldAccounts
from router.accounts.keys import digest_of
from tests.support.redis import PASSWORD, RedisServer

KEY = digest_of(b"sk-a")


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
async def routers(tmp_path, redis, monkeypatch):
    monkeypatch.setattr(redis_module, "_BEAT_S", 0.02)
    monkeypatch.setattr(redis_module, "PATIENCE_S", 0.5)  # A busy machine must not pass for an outage.
    path = tmp_path / "keys.yaml"
    path.write_text("version: 1\nkeys: [{key: sk-a, requests_per_minute: 6, tokens_per_minute: 100}]")
    pair = [HeldAccounts(None, str(path), redis.url) for _ in range(2)]
    running = [asyncio.create_task(accounts.run()) for accounts in pair]
    await connected(pair)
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
    routers[0].charge(KEY, 150)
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
        assert time.monotonic() - began < redis_module.PATIENCE_S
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
