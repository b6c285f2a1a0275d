"""Counts each API key's requests and tokens against its rate limits, in this router and in Redis.

Each limit is a token bucket that holds one minute's allowance and refills evenly. A bucket's state is its *debt*: the
seconds until it is full again. A router's own debts never exceed the shared ones in Redis. So a router can refuse a
request without asking Redis, and can go on alone while Redis is down.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pdserve.router.accounts.keys import LIMIT_KINDS, ApiKey, cache_scope_of

if TYPE_CHECKING:
    from pdserve.router.accounts.redis import SharedRedis

MINUTE_S = 60.0
_ROUNDING_SLACK_S = 1e-5  # Without it, rounding could make a limit of 7 admit only 6.

# The script takes three arguments for each of the two buckets: the minimum debt to assume, the maximum debt that still
# admits, and the cost. It returns whether it admitted, and both debts. It reads no clock but that of Redis.
_CHARGE_SCRIPT = """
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
_UNLIMITED_DEBT_S = 1e18

SecondsByKind = dict[str, float]


@dataclass(frozen=True)
class Standing:
    """How a key stands against one of its limits."""

    limit: int
    remaining: int
    reset_s: float  # The time until the bucket is full.
    wait_s: float  # The time until the bucket would admit a request.


@dataclass(frozen=True)
class Verdict:
    """Whether a request is admitted, with what the API needs to know about its key."""

    name: str
    admitted: bool
    standings: dict[str, Standing]  # By the kind of limit.
    cache_scope: str


@dataclass
class _Buckets:
    """The request bucket and the token bucket of one key."""

    name: str
    full_at: SecondsByKind = field(default_factory=dict)
    # The value of `SharedRedis.outages` when Redis was last told this router's own debts.
    outages_when_shared: int | None = None

    def debts(self, now: float) -> SecondsByKind:
        return {kind: max(0.0, self.full_at.get(kind, now) - now) for kind in LIMIT_KINDS}

    def add(self, costs: SecondsByKind, now: float) -> None:
        self.full_at = {kind: now + debt + costs.get(kind, 0) for kind, debt in self.debts(now).items()}


class RateLimiter:
    def __init__(self, redis: "SharedRedis | None", clock: Callable[[], float] = time.monotonic) -> None:
        self._redis = redis
        self._clock = clock
        self._buckets: dict[str, _Buckets] = {}
        self._next_sweep_at = clock() + MINUTE_S

    async def admit(self, digest: str, key: ApiKey) -> Verdict:
        """Admits a request if the buckets hold one request and one token. Its tokens are charged later."""
        max_debts = {kind: MINUTE_S - MINUTE_S / limit + _ROUNDING_SLACK_S for kind, limit in key.per_minute.items()}
        buckets = self._buckets_of(digest, key)
        debts = buckets.debts(self._clock())
        admitted = all(debts[kind] <= max_debt for kind, max_debt in max_debts.items())
        if admitted and key.per_minute:
            costs = _costs(key, "requests", 1)
            buckets.add(costs, self._clock())
            if self._redis:
                charge = self._redis_charge(buckets, own_debts=debts, max_debts=max_debts, costs=costs)
                # If Redis gives no answer, this router's own decision stands.
                admitted = await self._redis.ask(charge) is not False
            debts = buckets.debts(self._clock())
        standings = {kind: _standing(limit, debts[kind], max_debts[kind]) for kind, limit in key.per_minute.items()}
        return Verdict(name=key.name, admitted=admitted, standings=standings, cache_scope=cache_scope_of(digest, key))

    def charge(self, digest: str, key: ApiKey, tokens: int) -> float:
        """Charges tokens, and returns the token bucket's new debt. `TokenMeter` bounds how far it is overdrawn."""
        buckets = self._buckets_of(digest, key)
        if costs := _costs(key, "tokens", tokens):
            debts = buckets.debts(self._clock())
            buckets.add(costs, self._clock())
            if self._redis:
                self._redis.start(self._redis_charge(buckets, own_debts=debts, max_debts={}, costs=costs))
        return buckets.debts(self._clock())["tokens"]

    def _buckets_of(self, digest: str, key: ApiKey) -> _Buckets:
        self._forget_idle_buckets()
        # The limits are part of the name. Otherwise a debt from a low limit would remain after the limit was raised.
        limits = [str(key.per_minute.get(kind, 0)) for kind in LIMIT_KINDS]
        name = ":".join([digest, *limits])
        if name not in self._buckets:
            self._buckets[name] = _Buckets(name)
        return self._buckets[name]

    def _forget_idle_buckets(self) -> None:
        """Drops the buckets that have been full for a minute, so that revoked keys and old limits do not pile up."""
        now = self._clock()
        if now < self._next_sweep_at:
            return
        self._next_sweep_at = now + MINUTE_S
        self._buckets = {
            name: buckets for name, buckets in self._buckets.items() if any(buckets.debts(now - MINUTE_S).values())
        }

    def _redis_charge(
        self, buckets: _Buckets, *, own_debts: SecondsByKind, max_debts: SecondsByKind, costs: SecondsByKind
    ) -> Callable[[], Awaitable[bool]]:
        """Returns a call that charges the shared buckets, adopts their debts and tells whether they admitted."""

        async def charge() -> bool:
            redis = self._redis
            assert redis is not None
            # What was spent during an outage, or was lost with the memory of Redis, counts once Redis is back.
            min_debts = {} if buckets.outages_when_shared == redis.outages else own_debts
            buckets.outages_when_shared = redis.outages
            arguments = []
            for kind in LIMIT_KINDS:
                arguments += [min_debts.get(kind, 0), max_debts.get(kind, _UNLIMITED_DEBT_S), costs.get(kind, 0)]
            asked_at = self._clock()
            admitted, *shared_debts = await redis.client.execute_command(  # type: ignore[no-untyped-call]
                "EVAL", _CHARGE_SCRIPT, 1, f"{redis.prefix}limits:{buckets.name}", *arguments
            )
            for kind, shared_debt in zip(LIMIT_KINDS, shared_debts, strict=True):
                refund = 0 if admitted else costs.get(kind, 0)
                buckets.full_at[kind] = max(buckets.full_at[kind] - refund, asked_at + float(shared_debt))
            return bool(admitted)

        return charge


def _standing(limit: int, debt_s: float, max_debt_s: float) -> Standing:
    fraction_left = 1 - (debt_s - _ROUNDING_SLACK_S) / MINUTE_S
    remaining = max(0, min(limit, int(limit * fraction_left)))
    return Standing(limit=limit, remaining=remaining, reset_s=debt_s, wait_s=max(0.0, debt_s - max_debt_s))


def _costs(key: ApiKey, kind: str, count: int) -> SecondsByKind:
    """Returns the debt that `count` requests or tokens add. It is empty if the key has no such limit."""
    if not count or kind not in key.per_minute:
        return {}
    return {kind: count * MINUTE_S / key.per_minute[kind]}
