"""Defines goodput, for live runs and simulated ones alike, and searches for it.

Goodput is the highest rate at which 90% of requests meet the SLO. A request meets it if its first token is in time and
the 99th percentile of its own gaps between tokens is within the target. Percentiles here are by nearest rank.

The server must also keep up. Past capacity it can still serve 90% in time, by letting the rest queue without end.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ATTAINMENT = 0.9
RESOLUTION = 1.02  # The ratio between neighbouring loads that a search tries.
# A server keeps up if its mean TTFT is at most this many times the target. The mean wait is proportional to the mean
# length of the queue, so this bounds the queue, which the share of requests in time does not.
_MAX_MEAN_TTFT = 2.0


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
    """The largest sum of all TTFTs in a run that keeps up."""
    return _MAX_MEAN_TTFT * slo.ttft_s * max(1, num_requests)


def longest_tenth(input_lens: Sequence[int]) -> int:
    """The shortest length among the longest tenth of these prompts. All that tie with it count as long."""
    return sorted(input_lens)[-math.ceil(len(input_lens) / 10)]


def highest(
    passes: Callable[[float], bool],
    guess: float,
    *,
    spread: float = 1.17,
    floor: float | None = None,
    ceiling: float | None = None,
) -> float:
    """Finds the highest load that passes, to within 2%, or returns 0 if even `floor` fails.

    It assumes that lighter loads pass more easily. The first step from `guess` is by a factor of `spread`, each further
    step is twice as wide, and a bisection follows. That takes five trials if the guess is within the default spread.
    The bounds default to a factor of 1,000 from the guess. Only powers of 1.02 are tried, so the answer does not
    depend on the guess, and equally good layouts tie.
    """
    min_exponent = _exponent_of(floor or guess / 1000)
    max_exponent = max(min_exponent, _exponent_of(ceiling or guess * 1000))
    passed = min_exponent - 1
    failed = max_exponent + 1
    exponent = min(max(_exponent_of(guess), min_exponent), max_exponent)
    step = max(1, round(math.log(spread, RESOLUTION)))
    while failed - passed > 1:
        if passes(RESOLUTION**exponent):
            passed = exponent
        else:
            failed = exponent
        if failed > max_exponent:
            exponent = min(passed + step, max_exponent)
        elif passed < min_exponent:
            exponent = max(failed - step, min_exponent)
        else:
            exponent = (passed + failed) // 2
        step *= 2
    return RESOLUTION**passed if passed >= min_exponent else 0.0


def _exponent_of(load: float) -> int:
    """The largest n for which RESOLUTION**n is at most `load`, allowing for rounding."""
    return math.floor(math.log(load, RESOLUTION) + 1e-9)
