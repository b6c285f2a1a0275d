"""Scales a trace's load by laying copies of it over each other. Replaying it faster would also shorten its bursts."""

import math
import random
from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter

from pdserve.bench.load.traces import Arrival
from pdserve.common.errors import UserError

# Multiples of the golden ratio lie evenly around a circle, however many there are.
_SHIFT = 0.618034
_AT_S = attrgetter("at_s")


def length_s(trace: list[Arrival]) -> float:
    """The time after which a trace repeats: its last arrival plus one mean gap, so that its ends do not meet."""
    if not trace[-1].at_s > 0:
        raise UserError("the trace's requests all arrive at the same moment, so it has no rate")
    return trace[-1].at_s * len(trace) / (len(trace) - 1)


def rate_per_s(trace: list[Arrival]) -> float:
    """The mean rate of one copy."""
    return len(trace) / length_s(trace)


def overlay(trace: list[Arrival], copies: float, duration_s: float) -> list[Arrival]:
    """The first `duration_s` of `copies` copies of a trace, in order of arrival.

    Copy k starts frac(0.618034·k) of the way through and goes round. A fractional copy keeps that share of its
    requests, so more copies or more time give a superset. No prefix is shared between copies, or between the laps of
    one, since the cache would then hit more often than the trace does.
    """
    lap_s = length_s(trace)
    num_ids = 1 + max((max(arrival.hash_ids) for arrival in trace if arrival.hash_ids), default=0)
    arrivals = []
    for copy in range(math.ceil(copies)):
        share = copies - copy
        draw = random.Random(copy).random
        for at_s, lap, (_, input_len, output_len, hash_ids) in _round(trace, _SHIFT * copy % 1 * lap_s, lap_s):
            if at_s >= duration_s:
                break
            if share < 1 and draw() >= share:
                continue
            if hash_ids:
                offset = num_ids * ((copy + lap) * (copy + lap + 1) // 2 + lap)  # Cantor's number for the pair
                hash_ids = tuple([offset + hash_id for hash_id in hash_ids])
            arrivals.append(Arrival(at_s, input_len, output_len, hash_ids))
    arrivals.sort(key=_AT_S)
    return arrivals


def _round(trace: list[Arrival], start_s: float, lap_s: float) -> Iterator[tuple[float, int, Arrival]]:
    """For ever, each request from `start_s` on, with its time since then and the laps completed before it."""
    first = position = bisect_left(trace, start_s, key=_AT_S)
    while True:
        wraps, index = divmod(position, len(trace))
        yield trace[index].at_s - start_s + wraps * lap_s, (position - first) // len(trace), trace[index]
        position += 1
