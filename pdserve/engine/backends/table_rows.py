"""Assigns block tables to the rows of a matrix on the device, so that a step uploads only the blocks that are new.

This is the bookkeeping alone. A backend does the writes that it asks for, in order with its steps, so a row can be
given to another table while an earlier step that reads it is still running.

The matrix is [plane, row, page]. The first plane has the tables of full attention. If the model has windows, one more
plane follows for each block of a window page, so that every layer finds a plain table with one block for each page.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.step import ScheduledSequence, Step


@dataclass(slots=True)
class _Row:
    offset: int  # Where it begins in the flattened matrix.
    num_blocks: int = 0  # How much of its table has been written.
    num_window_pages: int = 0


@dataclass(slots=True)
class Placement:
    """Where a step's tables lie in the flattened matrix, and what must be written there before the step runs."""

    offsets: list[int]  # For each of the step's sequences, within a plane.
    blocks: list[int]  # The blocks to write. They form runs, of which each extends one table.
    run_offsets: list[int]
    run_lengths: list[int]

    def add_run(self, offset: int, blocks: list[int]) -> None:
        self.blocks += blocks
        self.run_offsets.append(offset)
        self.run_lengths.append(len(blocks))

    def destinations(self) -> NDArray[np.int64]:
        """Returns the place in the flattened matrix of each of `blocks`."""
        lengths = np.array(self.run_lengths, np.int64)
        starts_among_blocks = lengths.cumsum() - lengths
        shifts = np.array(self.run_offsets, np.int64) - starts_among_blocks
        return np.asarray(np.arange(len(self.blocks)) + shifts.repeat(lengths))


class TableRows:
    """Nothing tells a backend that a sequence has ended, so a new table takes the row that was least recently used."""

    def __init__(self, *, num_rows: int, row_length: int, window_blocks: int = 0) -> None:
        self._window_blocks = window_blocks
        self._num_rows = num_rows
        self._row_length = row_length
        self._free_offsets = [row * row_length for row in reversed(range(num_rows))]
        self._rows: OrderedDict[int, _Row] = OrderedDict()  # By table id, with the least recently used first.
        self._single_use_offsets: list[int] = []  # The rows of the latest step's tables with the id 0.

    def place(self, step: Step) -> Placement:
        """The time that this takes depends on the blocks that were added, and not on the lengths of the tables."""
        if len(step) > self._num_rows:
            raise ValueError(f"a step of {len(step)} sequences does not fit {self._num_rows} block tables")
        self._free_offsets += self._single_use_offsets
        self._single_use_offsets.clear()
        # All of the step's known tables count as used before any row is taken, so that none of them is evicted.
        for item in step:
            if item.table_id in self._rows:
                self._rows.move_to_end(item.table_id)

        placement = Placement(offsets=[], blocks=[], run_offsets=[], run_lengths=[])
        for item in step:
            row = self._rows.get(item.table_id) or self._take_row(item.table_id)
            placement.offsets.append(row.offset)
            # A row covers the longest sequence, so a step never reads the blocks that do not fit.
            added = item.blocks[row.num_blocks : self._row_length]
            if added:
                placement.add_run(row.offset + row.num_blocks, added)
                row.num_blocks += len(added)
            if len(item.window_blocks) > row.num_window_pages * self._window_blocks:
                self._add_window_pages(placement, row, item)
        return placement

    def _add_window_pages(self, placement: Placement, row: _Row, item: ScheduledSequence) -> None:
        width = self._window_blocks
        added = item.window_blocks[row.num_window_pages * width : self._row_length * width]
        plane_size = self._num_rows * self._row_length
        for block in range(width):
            placement.add_run((1 + block) * plane_size + row.offset + row.num_window_pages, added[block::width])
        row.num_window_pages += len(added) // width

    def _take_row(self, table_id: int) -> _Row:
        if self._free_offsets:
            row = _Row(self._free_offsets.pop())
        else:
            _, evicted = self._rows.popitem(last=False)
            row = _Row(evicted.offset)
        if table_id:
            self._rows[table_id] = row
        else:
            self._single_use_offsets.append(row.offset)
        return row
