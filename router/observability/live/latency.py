"""The latencies of the requests of the last few seconds. Prometheus' buckets are too coarse to hold against an SLO."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

WINDOW_S = 10.0
MISSES_WINDOW_S = 20.0
_KEPT = 4096

_First = tuple[float, float]  # when, and the TTFT
_End = tuple[float, float, float | None]  # when, the TTFT, and the 99th-percentile gap


class Window(msgspec.Struct, gc=False):
    """Percentiles are the 50th and the 90th. A figure with nothing to measure is None."""

    ttft_ms: tuple[float, float] | None
    gap_ms: tuple[float, float] | None  # over requests, of each one's own 99th percentile
    ended: int
    attainment: float | None


class Misses(NamedTuple):
    first_tokens: int
    late_first_tokens: int
    answers: int
    slow_answers: int  # that missed the ITL target


class Latencies:
    def __init__(self) -> None:
        self._firsts: deque[_First] = deque(maxlen=_KEPT)
        self._ends: deque[_End] = deque(maxlen=_KEPT)

    def first_token(self, now: float, ttft_s: float) -> None:
        self._firsts.append((now, ttft_s))

    def ended(self, now: float, ttft_s: float, gaps_s: Sequence[float], *, failed: bool) -> None:
        """`ttft_s` is the whole wait, for a request that never had a token."""
        gap_s = heapq.nlargest(len(gaps_s) // 100 + 1, gaps_s)[-1] if gaps_s else None
        self._ends.append((now, math.inf if failed else ttft_s, gap_s))

    def hand_over(self) -> tuple[list[_First], list[_End]]:
        """Empties a worker's, for the first process to `take_over`. Their monotonic clock is the same."""
        recent = list(self._firsts), list(self._ends)
        self._firsts.clear()
        self._ends.clear()
        return recent

    async def take_over(self, firsts: list[_First], ends: list[_End]) -> None:
        self._firsts.extend(firsts)
        self._ends.extend(ends)

    def misses(self, now: float, ttft_target_s: float, itl_target_s: float) -> Misses:
        since = now - MISSES_WINDOW_S
        late = [ttft_s > ttft_target_s for when, ttft_s in self._firsts if when >= since]
        slow = [gap_s > itl_target_s for when, _, gap_s in self._ends if when >= since and gap_s is not None]
        return Misses(first_tokens=len(late), late_first_tokens=sum(late), answers=len(slow), slow_answers=sum(slow))

    def window(self, now: float, slo_ttft_ms: float | None, slo_itl_ms: float | None) -> Window:
        ttfts_s = [ttft_s for when, ttft_s in self._firsts if when >= now - WINDOW_S]
        ends = [(ttft_s, gap_s) for when, ttft_s, gap_s in self._ends if when >= now - WINDOW_S]
        attainment = None
        if ends and slo_ttft_ms and slo_itl_ms:
            met = sum(1000 * ttft_s <= slo_ttft_ms and 1000 * (gap_s or 0) <= slo_itl_ms for ttft_s, gap_s in ends)
            attainment = round(met / len(ends), 4)
        gaps_s = [gap_s for _, gap_s in ends if gap_s is not None]
        return Window(_percentiles_ms(ttfts_s), _percentiles_ms(gaps_s), len(ends), attainment)


def _percentiles_ms(samples_s: list[float]) -> tuple[float, float] | None:
    if not samples_s:
        return None
    samples_s.sort()
    p50, p90 = (round(1000 * samples_s[math.ceil(len(samples_s) * rank / 100) - 1], 1) for rank in (50, 90))
    return p50, p90
