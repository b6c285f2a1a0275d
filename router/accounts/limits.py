"""Counts each key's requests and tokens against its limits, here and in Redis.

A limit is a bucket that holds a minute's worth and refills evenly. Its state is its *debt*: the seconds until it is
full again. A router's own debts never exceed the shared ones, so it can refuse without asking, and go on alone.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdserve.router.accounts.keys import KINDS, Key, cache_scope_of

if TYPE_CHECKING:
    from pdserve.router.accounts.redis import SharedRedis

MINUTE_S = 60.0
_SLACK_S = 1e-5  # for rounding, so that a limit of 7 admits 7

# For each of the two buckets it takes the least debt to assume, the most that admits, and the cost. It returns whether
# it admitted, and the debts. Only Redis's own clock is read.
_SCRIPT = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local stored = redis.call('HMGET', KEYS[1], 'requests', 'tokens')
local debts, admitted = {}, 1
for i = 1, 2 do
  debts[i] = math.max((tonumber(stored[i]) or 0) - now, tonumber(ARGV[3 * i - 2]))
  if debts[i] > tonumber(ARGV[3 * i - 1]) then admitted = 0 end
end
for i = 1, 2 do debts[i] = debts[i] + admitted * ARGV[3 * i] end
local function text(seconds) return string.format('%.6f', seconds) end
redis.call('HSET', KEYS[1], 'requests', text(now + debts[1]), 'tokens', text(now + debts[2]))
redis.call('EXPIRE', KEYS[1], math.ceil(math.max(debts[1], debts[2])) + 1)
return {admitted, text(debts[1]), text(debts[2])}
"""
_ANY_DEBT_S = 1e18


@dataclass(frozen=True)
class Standing:
    limit: int
    remaining: int
    reset_s: float  # until the bucket is full
    wait_s: float  # until it would admit a request


@dataclass(frozen=True)
class Verdict:
    name: str
    admitted: bool
    standings: dict[str, Standing]  # by kind
    cache_scope: str


class Limits:
    def __init__(self, redis: "SharedRedis | None", clock: Callable[[], float] = time.monotonic) -> None:
        self._redis = redis
        self._clock = clock
        self._full_at: dict[str, dict[str, float]] = {}  # by key and kind
        self._shared_since: dict[str, int] = {}  # the count of outages when Redis was last told a key's own debts

    async def admit(self, digest: str, key: Key) -> Verdict:
        """A request needs one request and one token in the buckets. Its tokens are charged as they become known."""
        most = {kind: MINUTE_S - MINUTE_S / limit + _SLACK_S for kind, limit in key.per_minute.items()}
        debts = self._debts(name := _name(digest, key))
        admitted = all(debts[kind] <= most_s for kind, most_s in most.items())
        if admitted and most:
            costs = _costs(key, "requests", 1)
            self._add(name, costs)
            if self._redis and await self._redis.ask(self._sharing(name, debts, most, costs)) is False:
                admitted = False
            debts = self._debts(name)
        standings = {
            kind: Standing(
                limit,
                max(0, min(limit, int(limit * (1 - (debts[kind] - _SLACK_S) / MINUTE_S)))),
                debts[kind],
                max(0.0, debts[kind] - most[kind]),
            )
            for kind, limit in key.per_minute.items()
        }
        return Verdict(key.name, admitted, standings, cache_scope_of(digest, key))

    def charge(self, digest: str, key: Key, tokens: int) -> float:
        """Returns the debt of tokens after it. `TokenMeter` bounds how far that overdraws the bucket."""
        name = _name(digest, key)
        if costs := _costs(key, "tokens", tokens):
            debts = self._debts(name)
            self._add(name, costs)
            if self._redis:
                self._redis.start(self._sharing(name, debts, {}, costs))
        return self._debts(name)["tokens"]

    def _debts(self, name: str) -> dict[str, float]:
        now = self._clock()
        full_at = self._full_at.get(name, {})
        return {kind: max(0.0, full_at.get(kind, now) - now) for kind in KINDS}

    def _add(self, name: str, costs: dict[str, float]) -> None:
        now = self._clock()
        self._full_at[name] = {kind: now + debt + costs.get(kind, 0) for kind, debt in self._debts(name).items()}

    def _sharing(
        self, name: str, debts: dict[str, float], most: dict[str, float], costs: dict[str, float]
    ) -> Callable[[], Awaitable[bool]]:
        async def share() -> bool:
            redis = self._redis
            assert redis is not None
            # What was spent during an outage, or lost with Redis's memory, counts once Redis is back.
            floors = {} if self._shared_since.get(name) == redis.outages else debts
            self._shared_since[name], asked_at = redis.outages, self._clock()
            arguments = [(floors.get(kind, 0), most.get(kind, _ANY_DEBT_S), costs.get(kind, 0)) for kind in KINDS]
            admitted, *shared = await redis.client.execute_command(  # type: ignore[no-untyped-call]
                "EVAL", _SCRIPT, 1, f"{redis.prefix}limits:{name}", *arguments[0], *arguments[1]
            )
            full_at = self._full_at[name]
            for kind, debt in zip(KINDS, shared, strict=True):
                refund = 0 if admitted else costs.get(kind, 0)
                full_at[kind] = max(full_at[kind] - refund, asked_at + float(debt))
            return bool(admitted)

        return share


def _name(digest: str, key: Key) -> str:
    """Other limits make other buckets, or a debt run up under a low limit would outlast its raising."""
    return ":".join([digest, *(str(key.per_minute.get(kind, 0)) for kind in KINDS)])


def _costs(key: Key, kind: str, count: int) -> dict[str, float]:
    return {kind: count * MINUTE_S / key.per_minute[kind]} if count and kind in key.per_minute else {}
