"""Defines goodput, for live runs and simulated ones alike, and searches for it.

Goodput is the highest rate at which 90% of requests meet the SLO. A request meets it if its first token is in time and
the 99th percentile of its own gaps between tokens is within the target. Percentiles here are by nearest rank.

The server must also keep up. Past capacity it can still serve 90% in time, by letting the rest queue without end.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ATTAINMENT = 0.9
RESOLUTION = 1.02
_MAX_MEAN_TTFT = 2.0  # times its target. The mean wait measures the queue, so a longer one does not clear.


@dataclass(frozen=True, slots=True)
class Slo:
    """A target that is not set is infinite."""

    ttft_s: float = math.inf
    itl_s: float = math.inf

    @staticmethod
    def from_ms(ttft_ms: float | None, itl_ms: float | None) -> "Slo":
        return Slo((ttft_ms or math.inf) / 1000, (itl_ms or math.inf) / 1000)

    def is_met(self, ttft_s: float, num_gaps: int, long_gaps: int) -> bool:
        """`long_gaps` is how many of the request's gaps were longer than `itl_s`."""
        return ttft_s <= self.ttft_s and long_gaps <= allowed_long_gaps(num_gaps)


def allowed_long_gaps(num_gaps: int) -> int:
    """How many of a request's gaps may exceed the target while their 99th percentile does not."""
    return num_gaps // 100


def allowed_misses(num_requests: int) -> int:
    """How many requests may miss the SLO in a run that attains it. With one more, the run can be stopped."""
    return num_requests // round(1 / (1 - ATTAINMENT))


def allowed_wait_s(num_requests: int, slo: Slo) -> float:
    """How long the waits for first tokens may be in all, in a run that keeps up."""
    return _MAX_MEAN_TTFT * slo.ttft_s * max(1, num_requests)


def longest_tenth(input_lens: Sequence[int]) -> int:
    """The least length of the longest tenth of these prompts. All that tie with it count as long."""
    return sorted(input_lens)[-math.ceil(len(input_lens) / 10)]


def highest(
    passes: Callable[[float], bool],
    guess: float,
    *,
    spread: float = 1.17,
    floor: float | None = None,
    ceiling: float | None = None,
) -> float:
    """The highest load that passes, to within 2%, given that lighter loads pass more easily. 0 if the floor fails.

    The first step from `guess` is by a factor of `spread`, and each further one twice as wide: five trials settle a
    guess that is within the default. The bounds default to a factor of 1,000 from the guess. Only powers of 1.02 are
    tried, so the answer does not depend on the guess, and equally good layouts tie.
    """
    bottom = _rung(floor or guess / 1000)
    top = max(bottom, _rung(ceiling or guess * 1000))
    passed = bottom - 1
    failed = top + 1
    rung = min(max(_rung(guess), bottom), top)
    step = max(1, round(math.log(spread, RESOLUTION)))
    while failed - passed > 1:
        if passes(RESOLUTION**rung):
            passed = rung
        else:
            failed = rung
        if failed > top:
            rung = min(passed + step, top)
        elif passed < bottom:
            rung = max(failed - step, bottom)
        else:
            rung = (passed + failed) // 2
        step *= 2
    return RESOLUTION**passed if passed >= bottom else 0.0


def _rung(load: float) -> int:
    return math.floor(math.log(load, RESOLUTION) + 1e-9)
