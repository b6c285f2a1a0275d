"""The soak's rule, on made-up samples. The soak itself is too long for the suite."""

import pytest

from tests.cluster.soak import growths

STEADY = {"memory_mb": 300.0, "descriptors": 40, "threads": 20, "blocks": 0}
SAMPLES = 900


def series(what, extra):
    return [{"router": STEADY, "node": STEADY | {what: STEADY[what] + extra(n)}} for n in range(SAMPLES)]


@pytest.mark.parametrize(("what", "total"), [("memory_mb", 10), ("descriptors", 6), ("threads", 6), ("blocks", 2)])
def test_a_slow_leak_is_found_under_the_noise_of_requests(what, total):
    (found,) = growths(series(what, lambda n: total * n // SAMPLES + n % 4 * 10))
    assert found.startswith(f"node: {what} grew from")


@pytest.mark.parametrize("what", STEADY)
def test_a_warm_up_and_requests_in_flight_are_no_growth(what):
    assert growths(series(what, lambda n: min(n, SAMPLES // 3))) == []
    assert growths(series(what, lambda n: n % 4 * n)) == []


def test_a_process_that_comes_after_the_warm_up_and_stays_is_growth():
    samples = [{"router": STEADY} | ({"router/0": STEADY} if n > SAMPLES // 2 else {}) for n in range(SAMPLES)]
    assert "router/0: memory_mb grew from 0 to 300" in growths(samples)
