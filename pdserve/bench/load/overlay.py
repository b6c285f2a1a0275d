"""Scales a trace's load by overlaying shifted copies of it, since replaying it faster would also shorten its bursts."""

import itertools
import math
import random
from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter

from pdserve.bench.load.traces import Arrival
from pdserve.common.errors import UserError

# Multiples of this spread evenly over [0, 1), however many there are, so the copies' bursts do not coincide.
_GOLDEN_RATIO_FRACTION = 0.618034
_AT_S = attrgetter("at_s")


def length_s(trace: list[Arrival]) -> float:
    """Returns the time after which a trace repeats, which is one mean interval after its last arrival."""
    if not trace[-1].at_s > 0:
        raise UserError("the trace's requests all arrive at the same moment, so it has no rate")
    return trace[-1].at_s * len(trace) / (len(trace) - 1)


def rate_per_s(trace: list[Arrival]) -> float:
    """Returns the trace's mean request rate."""
    return len(trace) / length_s(trace)


def overlay(trace: list[Arrival], copies: float, duration_s: float) -> list[Arrival]:
    """Returns the first `duration_s` of `copies` copies of a trace, in order of arrival.

    Copy k starts frac(0.618034·k) of the way through the trace, and wraps around. A fractional copy keeps that share
    of its requests, so more copies or more time give a superset. No prefix is shared between copies, or between the
    laps of one copy, since the prefix cache would then hit more often than it does on the trace.
    """
    lap_s = length_s(trace)
    num_hash_ids = 1 + max((max(arrival.hash_ids) for arrival in trace if arrival.hash_ids), default=0)
    arrivals = []
    for copy in range(math.ceil(copies)):
        kept_share = copies - copy
        rng = random.Random(copy)
        start_s = (_GOLDEN_RATIO_FRACTION * copy % 1) * lap_s
        for at_s, lap, original in _cycle(trace, start_s, lap_s):
            if at_s >= duration_s:
                break
            if kept_share < 1 and rng.random() >= kept_share:
                continue
            hash_ids = original.hash_ids
            if hash_ids:
                offset = num_hash_ids * _cantor_pair(copy, lap)
                hash_ids = tuple([offset + hash_id for hash_id in hash_ids])
            arrivals.append(Arrival(at_s, original.input_len, original.output_len, hash_ids))
    arrivals.sort(key=_AT_S)
    return arrivals


def _cantor_pair(first: int, second: int) -> int:
    """Returns a different number for each pair of numbers."""
    total = first + second
    return total * (total + 1) // 2 + second


def _cycle(trace: list[Arrival], start_s: float, lap_s: float) -> Iterator[tuple[float, int, Arrival]]:
    """Repeats the trace for ever from `start_s`. Yields the time since then, the completed laps, and the request."""
    first = bisect_left(trace, start_s, key=_AT_S)
    for position in itertools.count(first):
        num_wraps, index = divmod(position, len(trace))
        arrival = trace[index]
        at_s = arrival.at_s - start_s + num_wraps * lap_s
        lap = (position - first) // len(trace)
        yield at_s, lap, arrival
