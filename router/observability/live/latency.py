"""The latencies of the requests of the last few seconds. Prometheus' buckets are too coarse to hold against an SLO."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

WINDOW_S = 10.0
MISSES_WINDOW_S = 20.0
_MAX_SAMPLES = 4096

FirstToken = tuple[float, float]  # the time, and the TTFT
RequestEnd = tuple[float, float, float | None]  # the time, the TTFT, and the 99th-percentile ITL


class Window(msgspec.Struct, gc=False):
    """Each pair is the 50th and the 90th percentile. A figure with nothing to measure is None."""

    ttft_ms: tuple[float, float] | None
    # The percentiles are over requests, each of which counts with its own 99th percentile.
    itl_ms: tuple[float, float] | None = msgspec.field(name="gap_ms")
    ended: int
    attainment: float | None  # the share of the ended requests that met both targets


class Misses(NamedTuple):
    first_tokens: int
    late_first_tokens: int  # those that missed the TTFT target
    answers: int
    slow_answers: int  # those that missed the ITL target


class Latencies:
    def __init__(self) -> None:
        self._first_tokens: deque[FirstToken] = deque(maxlen=_MAX_SAMPLES)
        self._ends: deque[RequestEnd] = deque(maxlen=_MAX_SAMPLES)

    def first_token(self, now: float, ttft_s: float) -> None:
        self._first_tokens.append((now, ttft_s))

    def ended(self, now: float, ttft_s: float, itls_s: Sequence[float], *, failed: bool) -> None:
        """`itls_s` are the request's ITLs. For a request that never had a token, `ttft_s` is its whole wait."""
        p99_itl_s = heapq.nlargest(len(itls_s) // 100 + 1, itls_s)[-1] if itls_s else None
        self._ends.append((now, math.inf if failed else ttft_s, p99_itl_s))

    def take_samples(self) -> tuple[list[FirstToken], list[RequestEnd]]:
        """Removes and returns all samples. A worker sends them to the first process, whose monotonic clock it has."""
        first_tokens = list(self._first_tokens)
        ends = list(self._ends)
        self._first_tokens.clear()
        self._ends.clear()
        return first_tokens, ends

    def add_samples(self, first_tokens: list[FirstToken], ends: list[RequestEnd]) -> None:
        self._first_tokens.extend(first_tokens)
        self._ends.extend(ends)

    def misses(self, now: float, ttft_target_s: float, itl_target_s: float) -> Misses:
        since = now - MISSES_WINDOW_S
        late = [ttft_s > ttft_target_s for at, ttft_s in self._first_tokens if at >= since]
        slow = [itl_s > itl_target_s for at, _, itl_s in self._ends if at >= since and itl_s is not None]
        return Misses(first_tokens=len(late), late_first_tokens=sum(late), answers=len(slow), slow_answers=sum(slow))

    def window(self, now: float, slo_ttft_ms: float | None, slo_itl_ms: float | None) -> Window:
        since = now - WINDOW_S
        ttfts_s = [ttft_s for at, ttft_s in self._first_tokens if at >= since]
        ends = [(ttft_s, itl_s) for at, ttft_s, itl_s in self._ends if at >= since]
        itls_s = [itl_s for _, itl_s in ends if itl_s is not None]
        attainment = None
        if ends and slo_ttft_ms and slo_itl_ms:
            met = sum(1000 * ttft_s <= slo_ttft_ms and 1000 * (itl_s or 0) <= slo_itl_ms for ttft_s, itl_s in ends)
            attainment = round(met / len(ends), 4)
        return Window(
            ttft_ms=_percentiles_ms(ttfts_s), itl_ms=_percentiles_ms(itls_s), ended=len(ends), attainment=attainment
        )


def _percentiles_ms(samples_s: list[float]) -> tuple[float, float] | None:
    if not samples_s:
        return None
    ordered_s = sorted(samples_s)

    def percentile_ms(percent: int) -> float:
        rank = math.ceil(len(ordered_s) * percent / 100)
        return round(1000 * ordered_s[rank - 1], 1)

    return percentile_ms(50), percentile_ms(90)
