"""Block tables that stay on a device are always right, and a step sends only the blocks that are new."""

from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.engine.backends.table_rows import TableRows
from pdserve.engine.step import ScheduledSequence

NUM_ROWS = 4
ROW_LENGTH = 12


class Device:
    """Does the writes of each placement to a NumPy array, and checks that the step then finds its tables there."""

    def __init__(self, window_blocks=0):
        self._window_blocks = window_blocks
        self._rows = TableRows(num_rows=NUM_ROWS, row_length=ROW_LENGTH, window_blocks=window_blocks)
        self._matrix = np.full((1 + window_blocks, NUM_ROWS * ROW_LENGTH), -1)

    def run(self, *tables):
        """Takes pairs of an id and a table. Returns the blocks that were sent."""
        step = [ScheduledSequence(0, 0, [0], blocks, table_id=table_id) for table_id, blocks in tables]
        for item in step:
            # The number of each window block says which page it belongs to, and which of that page's blocks it is.
            item.window_blocks = [1000 * (1 + n) + block for block in item.blocks for n in range(self._window_blocks)]
        placement = self._rows.place(step)
        self._matrix.flat[placement.destinations()] = placement.blocks
        for item, offset in zip(step, placement.offsets, strict=True):
            expected = item.blocks[:ROW_LENGTH]
            for plane, row in enumerate(self._matrix[:, offset : offset + len(expected)]):
                assert row.tolist() == [1000 * plane + block for block in expected]
        return placement.blocks


def test_only_added_blocks_are_sent():
    device = Device()
    assert device.run((1, [5, 6]), (2, [7])) == [5, 6, 7]
    assert device.run((2, [7]), (1, [5, 6])) == []
    assert device.run((1, [5, 6, 8]), (2, [7, 9, 3])) == [8, 9, 3]


def test_only_added_window_pages_are_sent():
    device = Device(window_blocks=2)
    assert device.run((1, [5, 6])) == [5, 6, 1005, 1006, 2005, 2006]
    assert device.run((1, [5, 6, 8])) == [8, 1008, 2008]


def test_a_table_without_an_id_is_sent_every_time():
    device = Device()
    for _ in range(2 * NUM_ROWS):
        assert device.run((0, [1, 2]), (0, [3])) == [1, 2, 3]


def test_the_least_recently_used_table_gives_up_its_row():
    device = Device()
    device.run((1, [1]), (2, [2]), (3, [3]), (4, [4]))
    device.run((1, [1]))
    assert device.run((5, [5])) == [5]
    assert device.run((1, [1]), (3, [3]), (4, [4]), (5, [5])) == []
    assert device.run((2, [2])) == [2]


def test_a_new_table_does_not_evict_one_that_comes_later_in_its_step():
    device = Device()
    device.run((1, [1]), (2, [2]), (3, [3]), (4, [4]))
    assert device.run((5, [5]), (1, [1]), (2, [2]), (3, [3])) == [5]


def test_a_table_that_is_longer_than_a_row_does_not_spill_into_the_next():
    device = Device()
    device.run((1, [1]), (2, [2]))
    device.run((1, list(range(1, 3 * ROW_LENGTH))))
    assert device.run((2, [2])) == []


def test_a_step_with_more_tables_than_rows_is_refused():
    with pytest.raises(ValueError, match="5 sequences does not fit 4 block tables"):
        Device().run(*[(0, [1])] * (NUM_ROWS + 1))


GROWTH_BY_TABLE = st.lists(st.tuples(st.integers(0, 2 * NUM_ROWS), st.integers(0, 3)), max_size=NUM_ROWS)


@given(st.lists(GROWTH_BY_TABLE, max_size=30), st.sampled_from([0, 3]))
def test_every_step_finds_its_tables_however_they_come_and_grow(steps, window_blocks):
    device = Device(window_blocks)
    tables = {}
    new_blocks = count()
    for growths in steps:
        step = []
        for table_id, growth in growths:
            table = tables.setdefault(table_id, []) if table_id else []
            table += [next(new_blocks) for _ in range(growth)]
            step.append((table_id, table))
        device.run(*step)
