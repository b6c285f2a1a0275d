"""One router's buckets and its store, on a fake clock."""

import pytest

from pdserve.router.accounts.keys import ApiKey
from pdserve.router.accounts.limits import RateLimiter
from pdserve.router.accounts.store import LIFETIME_S, ResponseStore


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize("limit", [1, 3, 7, 1000])
async def test_a_minutes_requests_are_admitted_at_once_and_the_next_after_its_wait(limit):
    limits, key = RateLimiter(None, clock := Clock()), ApiKey("", {"requests": limit})
    verdicts = [await limits.admit("a", key) for _ in range(limit + 5)]
    assert [verdict.admitted for verdict in verdicts] == [True] * limit + [False] * 5
    assert [verdict.standings["requests"].remaining for verdict in verdicts[:limit]] == list(range(limit))[::-1]
    wait_s = verdicts[-1].standings["requests"].wait_s
    assert wait_s == pytest.approx(60 / limit, abs=1e-4) and (await limits.admit("b", key)).admitted
    clock.now += wait_s + 0.001
    assert [(await limits.admit("a", key)).admitted for _ in range(2)] == [True, False]
    clock.now += 3600  # An idle hour saves up no more than a minute does.
    assert sum([(await limits.admit("a", key)).admitted for _ in range(limit + 5)]) == limit


async def test_overdrawn_tokens_are_paid_back_before_the_next_request():
    limits, key = RateLimiter(None, clock := Clock()), ApiKey("", {"requests": 10, "tokens": 600})
    limits.charge("a", key, 1500)
    verdict = await limits.admit("a", key)
    assert not verdict.admitted and verdict.standings["requests"].remaining == 10
    assert verdict.standings["tokens"].wait_s == pytest.approx(90.1)
    assert (await limits.admit("a", ApiKey("", {"tokens": 6000}))).admitted  # Raising the limit lets it in at once.
    clock.now += 120
    assert (await limits.admit("a", key)).standings["tokens"].remaining == 300


async def test_idle_buckets_are_forgotten_and_those_in_debt_are_not():
    clock = Clock()
    limiter = RateLimiter(None, clock)
    for limit in range(1, 100):
        await limiter.admit("changed often", ApiKey(per_minute={"requests": limit}))
    overdrawn = ApiKey(per_minute={"tokens": 60})
    limiter.charge("overdrawn", overdrawn, 600)
    clock.now += 180
    verdict = await limiter.admit("overdrawn", overdrawn)
    assert not verdict.admitted and verdict.standings["tokens"].reset_s == pytest.approx(420)
    assert len(limiter._buckets) == 1


async def test_the_store_forgets_the_oldest_when_full_and_all_after_a_day():
    store = ResponseStore(None, 100_000, clock := Clock())
    for number in range(100):
        await store.save(str(number), bytes(9000))
    assert [number for number in range(100) if await store.load(str(number))] == list(range(90, 100))
    clock.now += LIFETIME_S
    assert await store.load("99") is None


async def test_a_key_that_fills_the_store_loses_only_its_own_responses():
    store = ResponseStore(None)
    await store.save("other:first", b"text")
    for number in range(12):
        await store.save(f"flood:{number}", bytes(8_000_000))
    assert await store.load("other:first") == b"text"
    assert [number for number in range(12) if await store.load(f"flood:{number}")] == list(range(4, 12))
