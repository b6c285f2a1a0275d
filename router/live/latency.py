"""The latencies of the requests of the last few seconds. Prometheus' buckets are too coarse to hold against an SLO."""

import heapq
import math
from collections import deque
from collections.abc import Sequence

import msgspec

WINDOW_S = 10.0
_KEPT = 4096


class Window(msgspec.Struct, gc=False):
    """Percentiles are the 50th and the 90th. A figure with nothing to measure is None."""

    ttft_ms: tuple[float, float] | None
    gap_ms: tuple[float, float] | None  # over requests, of each one's own 99th percentile
    ended: int
    attainment: float | None


class Latencies:
    def __init__(self) -> None:
        self._firsts: deque[tuple[float, float]] = deque(maxlen=_KEPT)  # (when, TTFT)
        self._ends: deque[tuple[float, float, float | None]] = deque(maxlen=_KEPT)  # (when, TTFT, gap)

    def first_token(self, now: float, ttft_s: float) -> None:
        self._firsts.append((now, ttft_s))

    def ended(self, now: float, ttft_s: float, gaps_s: Sequence[float], *, failed: bool) -> None:
        """`ttft_s` is the whole wait, for a request that never had a token."""
        gap_s = heapq.nlargest(len(gaps_s) // 100 + 1, gaps_s)[-1] if gaps_s else None
        self._ends.append((now, math.inf if failed else ttft_s, gap_s))

    def window(self, now: float, slo_ttft_ms: float | None, slo_itl_ms: float | None) -> Window:
        for recent in (self._firsts, self._ends):
            while recent and recent[0][0] < now - WINDOW_S:
                recent.popleft()
        attainment = None
        if self._ends and slo_ttft_ms and slo_itl_ms:
            met = sum(1000 * ttft <= slo_ttft_ms and 1000 * (gap or 0) <= slo_itl_ms for _, ttft, gap in self._ends)
            attainment = round(met / len(self._ends), 4)
        return Window(
            _percentiles_ms([ttft_s for _, ttft_s in self._firsts]),
            _percentiles_ms([gap_s for _, _, gap_s in self._ends if gap_s is not None]),
            len(self._ends),
            attainment,
        )


def _percentiles_ms(samples_s: list[float]) -> tuple[float, float] | None:
    if not samples_s:
        return None
    samples_s.sort()
    p50, p90 = (round(1000 * samples_s[math.ceil(len(samples_s) * rank / 100) - 1], 1) for rank in (50, 90))
    return p50, p90
