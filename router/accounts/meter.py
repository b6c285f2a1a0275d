"""Charges one API key's tokens as they are generated, and pauses its streams once it has overdrawn its bucket.

A token cannot wait for Redis or for another process. So the meter keeps a copy of the bucket's debt, sends its charges
in batches, and learns from the answer to each batch what other processes have spent.
"""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

from pdserve.router.accounts.limits import MINUTE_S

# Takes a number of tokens, and a callback for the bucket's debt after they have been charged.
Charge = Callable[[int, Callable[[float], None]], None]

MAX_DEBT_S = 2 * MINUTE_S  # One minute empties the bucket, and the second is the overdraft that is allowed.
# Each resume costs a node some work, so only one stream resumes for every so many tokens that have refilled.
_TOKENS_PER_RESUME = 32


class TokenMeter:
    """The `TokenBudget` that all running requests of one key share in one process."""

    def __init__(
        self,
        per_minute: int,
        charge: Charge,
        clock: Callable[[], float] = time.monotonic,
        *,
        batch_interval_s: float = 0.1,
        resume_interval_s: float = 5.0,
    ) -> None:
        """Paused streams wait for `resume_interval_s`, so that enough has refilled to be worth a resume."""
        self._batch_interval_s = batch_interval_s
        self._resume_interval_s = resume_interval_s
        self.per_minute = per_minute
        self._seconds_per_token = MINUTE_S / per_minute
        self._charge = charge
        self._clock = clock
        self._full_at = 0.0
        self._unsent_tokens = 0
        # The callbacks that resume the paused streams. The stream that has waited longest comes first.
        self._paused: dict[Callable[[], None], None] = {}
        self._batch_timer: asyncio.TimerHandle | None = None
        self._refill_timer: asyncio.TimerHandle | None = None

    def learn_debt(self, debt_s: float) -> None:
        self._full_at = max(self._full_at, self._clock() + debt_s + self._unsent_tokens * self._seconds_per_token)

    def wait_s(self, tokens: int) -> float:
        """Returns how long it takes until `tokens` fit into the bucket and its overdraft."""
        return max(0.0, self._debt_s() + tokens * self._seconds_per_token - MAX_DEBT_S)

    def spend(self, tokens: int) -> None:
        self._full_at = max(self._full_at, self._clock()) + tokens * self._seconds_per_token
        self._unsent_tokens += tokens
        if self._batch_timer is None:
            self._batch_timer = asyncio.get_running_loop().call_later(self._batch_interval_s, self.send_charges)

    def spend_one(self) -> bool:
        self.spend(1)
        return self._debt_s() < MAX_DEBT_S

    def send_charges(self) -> None:
        if self._batch_timer:
            self._batch_timer.cancel()
            self._batch_timer = None
        if tokens := self._unsent_tokens:
            self._unsent_tokens = 0
            self._charge(tokens, self.learn_debt)

    def when_refilled(self, resume: Callable[[], None]) -> None:
        self._paused[resume] = None
        self._schedule_resume()

    def stop_waiting(self, resume: Callable[[], None]) -> None:
        self._paused.pop(resume, None)

    def _debt_s(self) -> float:
        return max(0.0, self._full_at - self._clock())

    def _schedule_resume(self) -> None:
        if self._paused and self._refill_timer is None:
            self._refill_timer = asyncio.get_running_loop().call_later(self._resume_interval_s, self._resume_some)

    def _resume_some(self) -> None:
        self._refill_timer = None
        available_tokens = int((MAX_DEBT_S - self._debt_s()) / self._seconds_per_token)
        if available_tokens > 0:
            num_streams = max(1, available_tokens // _TOKENS_PER_RESUME)
            for resume in list(islice(self._paused, num_streams)):
                self._paused.pop(resume, None)
                resume()
        self._schedule_resume()
