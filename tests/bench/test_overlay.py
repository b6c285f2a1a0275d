import pytest

from pdserve.bench.load.overlay import overlay, rate_per_s
from pdserve.bench.load.traces import Arrival
from pdserve.common.errors import UserError

# One request a second for 1,000 s, each known by its prompt's length, all with the same first 512 tokens.
TRACE = [Arrival(float(second), 1024 + second, 8, (0, 1 + second)) for second in range(1000)]


def test_one_copy_is_the_trace():
    assert overlay(TRACE, 1, 1000) == TRACE
    assert rate_per_s(TRACE) == 1


def test_copies_start_at_multiples_of_the_golden_ratio_and_go_round():
    first = overlay(TRACE, 3, 1)
    assert [arrival.input_len - 1024 for arrival in first] == [0, 237, 619]
    assert [arrival.at_s for arrival in first] == pytest.approx([0, 237 - 236.068, 619 - 618.034])
    whole = overlay(TRACE, 3, 1000)
    assert sorted(arrival.input_len for arrival in whole) == sorted(3 * [arrival.input_len for arrival in TRACE])
    assert whole == sorted(whole)


def test_more_copies_and_more_time_give_a_superset():
    loads = [set(overlay(TRACE, *size)) for size in [(0.3, 900), (0.3, 2500), (0.7, 2500), (1.5, 2500), (2, 2500)]]
    assert loads[0] < loads[1] < loads[2] < loads[3] < loads[4]
    assert [len(load) for load in loads[1:]] == pytest.approx([750, 1750, 3750, 5000], rel=0.06)


def test_prefixes_are_shared_within_a_lap_of_a_copy_and_nowhere_else():
    load = overlay(TRACE, 4, 3000)
    assert len({arrival.hash_ids[0] for arrival in load}) == 4 * 3
    assert len({arrival.hash_ids[1] for arrival in load}) == len(load)


@pytest.mark.parametrize("count", [1, 2])
def test_a_trace_without_a_rate_is_refused(count):
    with pytest.raises(UserError, match="same moment"):
        overlay([Arrival(0.0, 5, 5)] * count, 2, 10)
