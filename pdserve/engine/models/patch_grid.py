"""The order in which an encoder takes an item's patches, and what follows from their positions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.models.encoder import EncoderSpec, LearnedPositions

Indices = NDArray[np.int64]


class WindowRun(NamedTuple):
    """Windows of one size that follow each other, so that they can attend as one batch."""

    num_windows: int
    patches_per_window: int


class PatchGrid:
    """A token's patches follow each other, and so do a window's tokens."""

    def __init__(self, spec: EncoderSpec, *, token_rows: int, token_columns: int) -> None:
        self._spec = spec
        merge_size = spec.merge_size
        self.height = token_rows * merge_size
        self.width = token_columns * merge_size
        self.whole = [WindowRun(1, self.height * self.width)]
        self.windows = self.whole

        # For each token in the encoder's order, its place in the item, row after row.
        self.token_order: Indices = np.arange(token_rows * token_columns)
        if spec.window_size:
            self._order_by_window(spec.window_size, token_columns)
        rows, columns = np.divmod(self.token_order, token_columns)
        inner_rows, inner_columns = np.divmod(np.arange(merge_size**2), merge_size)
        self._rows = (rows[:, None] * merge_size + inner_rows).ravel()
        self._columns = (columns[:, None] * merge_size + inner_columns).ravel()
        self.patch_order: Indices = self._rows * self.width + self._columns

    def rope(self, theta: float) -> tuple[NDArray[np.float32], Indices]:
        """Returns a table, [position, cos|sin, head_dim / 4], and each patch's two positions, [patch, row|column]."""
        num_frequencies = self._spec.head_dim // 4
        frequencies = theta ** (-np.arange(num_frequencies) / num_frequencies)
        angles = np.outer(np.arange(max(self.height, self.width), dtype=np.float32), frequencies.astype(np.float32))
        return np.stack([np.cos(angles), np.sin(angles)], axis=1), np.stack([self._rows, self._columns], axis=1)

    def interpolation(self, table: LearnedPositions) -> tuple[Indices, NDArray[np.float32]]:
        """Returns the four entries of the table around each patch, and their weights. Both are [patch, 4]."""
        row_entries, row_weights = _neighbours(table, self.height)
        column_entries, column_weights = _neighbours(table, self.width)
        entries = row_entries[self._rows, :, None] * table.side + column_entries[self._columns, None, :]
        weights = row_weights[self._rows, :, None] * column_weights[self._columns, None, :]
        return entries.reshape(-1, 4), weights.reshape(-1, 4)

    def _order_by_window(self, window_size: int, token_columns: int) -> None:
        """Windows at the right and the lower edge are smaller. Sorting by size leaves at most four runs."""
        rows, columns = np.divmod(self.token_order, token_columns)
        window_of_token = rows // window_size * ceil_div(token_columns, window_size) + columns // window_size
        window_sizes = np.bincount(window_of_token)
        self.token_order = np.lexsort((window_of_token, window_sizes[window_of_token]))
        sizes, counts = np.unique(window_sizes * self._spec.merge_size**2, return_counts=True)
        self.windows = [WindowRun(int(count), int(size)) for size, count in zip(sizes, counts, strict=True)]


def _neighbours(table: LearnedPositions, length: int) -> tuple[Indices, NDArray[np.float32]]:
    """Returns the table's two entries on either side of each patch along one axis, and their weights."""
    patches = np.arange(length)
    if table.align_corners:
        places = patches * (table.side - 1) / max(1, length - 1)
    else:
        places = (patches + 0.5) * table.side / length - 0.5
    below = np.floor(places).astype(np.int64)
    entries = np.stack([below, below + 1], axis=1).clip(0, table.side - 1)
    share_above = (places - below).astype(np.float32)
    return entries, np.stack([1 - share_above, share_above], axis=1)
