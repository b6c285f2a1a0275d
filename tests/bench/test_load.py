import numpy as np
import pytest

from pdserve.bench.load.requests import from_trace, synthetic
from pdserve.bench.load.traces import Arrival


def test_synthetic_prompts_are_distinct_and_of_the_exact_length():
    requests = synthetic(5, 100, 7, vocab_size=10, seed=0)
    assert {(request.at_s, len(request.prompt), request.max_tokens) for request in requests} == {(0, 100, 7)}
    assert len({tuple(request.prompt) for request in requests}) == 5
    assert {token for request in requests for token in request.prompt} == set(range(10))


def test_the_seed_decides_prompts_and_times():
    first, again, other = (synthetic(3, 8, 1, vocab_size=1000, seed=seed, rate=5) for seed in (1, 1, 2))
    assert first == again
    assert first[1].prompt != other[1].prompt
    assert first[1].at_s != other[1].at_s


def test_a_rate_gives_exponential_intervals():
    intervals_s = np.diff([request.at_s for request in synthetic(2000, 1, 1, vocab_size=10, seed=0, rate=50)])
    assert intervals_s.mean() == pytest.approx(0.02, rel=0.1)
    assert intervals_s.std() == pytest.approx(0.02, rel=0.1)


def test_duration_is_on_the_clock_of_the_trace_whatever_the_speed():
    trace = [Arrival(at_s, 4, 2) for at_s in (0, 30, 59, 60, 90)]
    load = from_trace(trace, vocab_size=10, seed=0, duration_s=60, speed=2)
    assert [request.at_s for request in load] == [0, 15, 29.5]


def test_equal_hash_ids_give_equal_prefixes():
    trace = [Arrival(0, 1100, 1, (0, 1, 2)), Arrival(0, 1030, 1, (0, 3)), Arrival(0, 600, 1, (0, 1))]
    first, second, third = (request.prompt for request in from_trace(trace, vocab_size=32_000, seed=0))
    assert [len(first), len(second), len(third)] == [1100, 1030, 600]
    assert second[:512] == first[:512]
    assert second[512:520] != first[512:520]
    assert third == first[:600]
    assert from_trace(trace, vocab_size=32_000, seed=1)[0].prompt[:8] != first[:8]


def test_a_prompt_is_the_same_however_it_is_reached():
    load = from_trace([Arrival(0, 8, 1)] * 3, vocab_size=1000, seed=0)
    assert [load[-2], load[2]] == load[1:] == list(load)[1:]
