import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.bench.goodput import Slo, allowed_misses, highest, longest_tenth


@given(st.integers(1, 450), st.integers(0, 6))
def test_counting_long_gaps_is_the_99th_percentile_by_nearest_rank(short, long):
    gaps_s = [0.01] * short + [0.05] * long
    expected = np.percentile(gaps_s, 99, method="inverted_cdf") <= 0.03
    assert Slo(1.0, 0.03).is_met(1.0, len(gaps_s), long) == expected


def test_a_late_first_token_misses_and_a_tenth_may_miss():
    assert not Slo(ttft_s=1.0).is_met(1.001, 0, 0)
    assert [allowed_misses(count) for count in (9, 10, 19, 20, 1000)] == [0, 1, 1, 2, 100]
    assert [longest_tenth(range(1, count + 1)) for count in (1, 10, 11, 100)] == [1, 10, 10, 91]


def search(limit, guess, **bounds):
    tried = []
    return highest(lambda load: tried.append(load) or load <= limit, guess, **bounds), tried


@given(st.floats(0.1, 50), st.floats(0.1, 50))
def test_the_search_is_within_2_percent_whatever_the_guess(limit, guess):
    found, tried = search(limit, guess)
    assert limit / 1.0201 < found <= limit
    assert found == search(limit, 1.0)[0]
    assert len(tried) == len(set(tried)) <= 15


@pytest.mark.parametrize("limit", [88, 95, 100, 107, 114])
def test_a_close_guess_takes_five_trials(limit):
    assert len(search(limit, 100)[1]) == 5


def test_the_search_keeps_to_its_bounds():
    found, tried = search(0.1, 10, floor=1)
    assert (found, min(tried)) == (0, 1)
    found, tried = search(1000, 10, ceiling=20)
    assert 20 / 1.02 < found == max(tried) <= 20
