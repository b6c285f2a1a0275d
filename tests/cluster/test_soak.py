"""The soak's rule, on made-up samples. The soak itself is too long for the suite."""

import mmap
import os
from pathlib import Path

import pytest
from grpc._cython import cygrpc

from tests.cluster.soak import growths
from tests.support.memory import own_memory_mb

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


def test_memory_counts_what_a_process_made_and_not_the_pages_of_files():
    before_mb = own_memory_mb(os.getpid())
    with Path(cygrpc.__file__).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
        assert library.find(os.urandom(32)) < 0 and len(library) > 10e6
        with mmap.mmap(-1, 20_000_000, mmap.MAP_PRIVATE) as private, mmap.mmap(-1, 30_000_000) as shared:
            for memory in (private, shared):
                memory[:: mmap.PAGESIZE] = b"x" * len(range(0, len(memory), mmap.PAGESIZE))
            assert own_memory_mb(os.getpid()) - before_mb == pytest.approx(50, abs=5)
