"""What a router says of a missed SLO, from made-up reports and a fake clock."""

import re

import pytest

from pdserve.router.observability.live.latency import Latencies, Misses
from pdserve.router.scaling.misses import Cause, Slo, SloWatch
from tests.router.test_planner import D, M, P, view

MET, LATE, SLOW = Misses(100, 1, 100, 2), Misses(100, 40, 100, 0), Misses(100, 0, 100, 51)
SCALING = "Autoscale is at its --max of 3"


def watch(history, load, roles=(P, D, D), itl_s=0.03, overrun_s=0.0, backlog_tokens=0, held_back=0):
    """`history` has the misses of each second, and `load` each node's tokens a second in and out."""
    watcher, told = SloWatch(Slo(1, itl_s)), []
    for now, misses in enumerate(history):
        nodes = [view(f"n{n}", role, now * load[0], now * load[1], backlog_tokens) for n, role in enumerate(roles)]
        for node in nodes:
            node.held_back = held_back
            node.overruns.usual_worst_s = overrun_s
        watcher.look(nodes, misses, now)
        if news := watcher.news(now, SCALING):
            told.append((now, news))
    return watcher.miss, told


@pytest.mark.parametrize(
    ("misses", "state", "cause", "words"),
    [
        (LATE, {"load": (39_000, 10), "backlog_tokens": 90_000}, Cause.PREFILL_FULL, "prompts queue.*More nodes would"),
        (LATE, {"load": (500, 6000), "held_back": 9}, Cause.DECODE_FULL, "decoding is at the limit.*nodes that decode"),
        (LATE, {"load": (2000, 10)}, Cause.OTHER, "at most 40,000 tokens.*higher --slo-ttft-ms"),
        (SLOW, {"load": (500, 12_000)}, Cause.DECODE_FULL, "decoding is at the limit.*nodes that decode"),
        (SLOW, {"load": (9000, 500), "overrun_s": 0.018}, Cause.CHUNKS, "18 ms later.*More prefill nodes"),
        (SLOW, {"load": (100, 500), "overrun_s": 0.04}, Cause.OTHER, "stall.*40 ms later.*Free cores"),
        (SLOW, {"load": (100, 500), "itl_s": 0.005, "roles": [M]}, Cause.OTHER, "takes 7.0 ms.*higher --slo-itl-ms"),
    ],
)
def test_a_long_miss_is_told_once_with_its_target_its_cause_and_what_would_help(misses, state, cause, words):
    miss, ((told_at, message),) = watch([misses] * 200, **state)
    assert miss.cause is cause and 30 <= told_at <= 32
    assert ("40% of first tokens missed the TTFT" if misses is LATE else "51% of answers missed the ITL") in message
    assert re.search(words, message)
    assert message.endswith("Neither other roles nor more nodes would." if cause is Cause.OTHER else f"{SCALING}.")


def test_a_short_miss_and_a_few_stray_ones_are_not_told():
    assert watch([LATE] * 25 + [MET] * 100 + [Misses(4, 2, 4, 2)] * 100, (2000, 10)) == (None, [])


def test_a_miss_is_told_again_after_ten_minutes_and_so_is_its_end():
    _, told = watch([LATE] * 700 + [MET] * 100, (2000, 10))
    assert [now for now, _ in told] == [31, 631, 729] and "has not been missed" in told[-1][1]


def test_misses_are_counted_by_target_over_the_last_twenty_seconds():
    latencies = Latencies()
    for now, ttft_s, itls_s in ((1, 9, [9]), (20, 1.5, [0.01]), (21, 0.5, [0.01, 0.04]), (22, 0.5, [])):
        latencies.first_token(now, ttft_s)
        latencies.ended(now, ttft_s, itls_s, failed=False)
    assert latencies.misses(30, 1, 0.03) == Misses(first_tokens=3, late_first_tokens=1, answers=2, slow_answers=1)
