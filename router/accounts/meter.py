"""Charges one key's tokens as they are made, and holds its streams back once it has overdrawn its bucket.

A token cannot wait for Redis or another process. So the meter keeps a copy of the bucket's debt, sends its charges in
batches, and learns from each answer what others have spent.
"""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

from pdserve.router.accounts.limits import MINUTE_S

Charge = Callable[[int, Callable[[float], None]], None]  # takes the tokens, and whom to tell the debt after them

MAX_DEBT_S = 2 * MINUTE_S  # an empty bucket, and as much again of overdraft
_BATCH_S = 0.1
# Each resume costs a node some work, so streams wait for this much refill, and only as many go on as it can feed.
_REFILL_S = 5.0
_TOKENS_PER_RESUME = 32


class TokenMeter:
    """A `TokenBudget`."""

    def __init__(self, per_minute: int, charge: Charge, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_minute = per_minute
        self._token_s = MINUTE_S / per_minute
        self._charge = charge
        self._clock = clock
        self._full_at = 0.0
        self._unsent = 0
        self._held: dict[Callable[[], None], None] = {}  # the streams that wait for a refill, the longest first
        self._batch_timer: asyncio.TimerHandle | None = None
        self._refill_timer: asyncio.TimerHandle | None = None

    def learn_debt(self, debt_s: float) -> None:
        self._full_at = max(self._full_at, self._clock() + debt_s + self._unsent * self._token_s)

    def wait_s(self, tokens: int) -> float:
        """How long until so many tokens fit into the bucket and its overdraft."""
        return max(0.0, self._debt_s() + tokens * self._token_s - MAX_DEBT_S)

    def spend(self, tokens: int) -> None:
        self._full_at = max(self._full_at, self._clock()) + tokens * self._token_s
        self._unsent += tokens
        if self._batch_timer is None:
            self._batch_timer = asyncio.get_running_loop().call_later(_BATCH_S, self.send_charges)

    def spend_one(self) -> bool:
        self.spend(1)
        return self._debt_s() < MAX_DEBT_S

    def send_charges(self) -> None:
        if self._batch_timer:
            self._batch_timer.cancel()
            self._batch_timer = None
        if tokens := self._unsent:
            self._unsent = 0
            self._charge(tokens, self.learn_debt)

    def when_refilled(self, resume: Callable[[], None]) -> None:
        self._held[resume] = None
        self._look_later()

    def stop_waiting(self, resume: Callable[[], None]) -> None:
        self._held.pop(resume, None)

    def _debt_s(self) -> float:
        return max(0.0, self._full_at - self._clock())

    def _look_later(self) -> None:
        if self._held and self._refill_timer is None:
            self._refill_timer = asyncio.get_running_loop().call_later(_REFILL_S, self._resume_some)

    def _resume_some(self) -> None:
        self._refill_timer = None
        tokens = int((MAX_DEBT_S - self._debt_s()) / self._token_s)
        if tokens > 0:
            for resume in list(islice(self._held, max(1, tokens // _TOKENS_PER_RESUME))):
                self._held.pop(resume, None)
                resume()
        self._look_later()
