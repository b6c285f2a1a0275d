"""How `pdctl up` and a pod divide their GPUs among nodes."""

from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from pdserve.cli.local.places import Places


def gpus(count):
    return [str(index) for index in range(count)]


def test_nodes_of_two_sizes_get_their_own_gpus_and_share_the_spare_ones():
    places = Places(gpus(8), [2, 2, 1], None)
    first = [places.take(size) for size in (2, 2, 1)]
    assert [(place.devices, place.share) for place in first] == [(("0", "1"), 1), (("2", "3"), 1), (("4",), 1)]
    assert (places.room(2), places.room(1)) == (3, 4)
    assert places.take(2).devices == ("5", "6")
    assert "places for 2 such nodes beside the 3 of other pools" in places.objection(1, 3)
    assert places.take(2) is None
    places.give_back(first[0])
    assert [places.take(1).devices for _ in range(3)] == [("0",), ("1",), ("7",)]


def test_too_few_gpus_are_shared_and_a_warning_says_so(caplog):
    places = Places(gpus(2), [1, 1], 3)
    assert [(place.devices, place.share) for place in map(places.take, [1, 1, 1])] == [
        (("0",), 2),
        (("1",), 1),
        (("0",), 2),
    ]
    assert caplog.messages == ["2 nodes must share GPU 0: each gets 1/2 of its memory"]
    assert Places(gpus(1), [2], None).take(2).devices == ("0", "0")


def test_only_max_nodes_limits_a_cpu():
    assert Places([], [2, 1], None).room(2) is None
    places = Places([], [2, 1], 3)
    assert (places.take(2).devices, places.take(1).share, places.room(2)) == ((), 3, 2)


@given(st.integers(1, 8), st.lists(st.sampled_from([1, 2, 4]), min_size=1, max_size=6), st.integers(0, 3))
def test_the_first_nodes_always_fit_and_no_gpu_is_promised_more_memory_than_it_has(count, sizes, spare):
    places = Places(gpus(count), sizes, len(sizes) + spare if spare else None)
    taken = [places.take(size) for size in sorted(sizes, reverse=True) + [max(sizes)] * spare]
    promised = Counter()
    for place in taken:
        assert len(place.devices) == place.size
        promised.update(dict.fromkeys(place.devices, Fraction(1, place.share)))
    assert max(promised.values()) <= 1
    assert sorted(place.index for place in taken) == list(range(len(taken)))
