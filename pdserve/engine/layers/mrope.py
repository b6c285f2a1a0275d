"""M-RoPE: a token has a time, a row and a column, and each of a head's frequencies turns with one of the three.

The families differ only in which frequency follows which axis. For text, the three positions are equal.
"""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from pdserve.common.errors import UserError
from pdserve.engine.models.options import Options
from pdserve.engine.step import ScheduledSequence

TIME = 0
ROW = 1
COLUMN = 2
NUM_AXES = 3

RopeAxes = tuple[int, ...]  # The axis of each frequency, from the highest to the lowest.
Sections = tuple[int, int, int]
_Size = Annotated[int, msgspec.Meta(ge=0, le=4096)]


def axes_in_sections(options: Options, num_frequencies: int, *, default: Sections) -> RopeAxes:
    """The highest frequencies follow the time, the next the row, and the lowest the column."""
    rope_options(options).require({"mrope_interleaved": (False,)})
    num_times, num_rows, num_columns = read_sections(options, num_frequencies, default=default)
    return (TIME,) * num_times + (ROW,) * num_rows + (COLUMN,) * num_columns


def interleaved_axes(options: Options, num_frequencies: int, *, default: Sections) -> RopeAxes:
    """The axes take turns. Once the row or the column has had its share, its turns go to the time."""
    rope_options(options).require({"mrope_interleaved": (True,)})
    sections = read_sections(options, num_frequencies, default=default)
    turns = (divmod(frequency, NUM_AXES) for frequency in range(num_frequencies))
    return tuple(axis if turn < sections[axis] else TIME for turn, axis in turns)


def read_sections(options: Options, num_frequencies: int, *, default: Sections) -> Sections:
    sections: Sections = rope_options(options).read("mrope_section", tuple[_Size, _Size, _Size], default)
    if sum(sections) != num_frequencies:
        raise UserError(
            f"config.json's mrope_section {list(sections)} must add up to the {num_frequencies} pairs that RoPE rotates"
        )
    return sections


def rope_options(options: Options) -> Options:
    return options.within("rope_scaling" if options.raw.get("rope_scaling") else "rope_parameters")


def rope_positions(item: ScheduledSequence, positions: range) -> NDArray[np.int64]:
    """Returns [token, axis] for a sequence's tokens at `positions`, which may reach past the item's end."""
    indices = np.arange(positions.start, positions.stop)
    result = (indices + item.rope_shift)[:, None].repeat(NUM_AXES, axis=1)
    for use in item.media:
        span = use.span
        first, end = indices.searchsorted([span.start, span.end])
        rows, columns = np.divmod(indices[first:end] - span.start, span.columns)
        result[first:end, TIME] = span.time
        result[first:end, ROW] = span.origin + rows
        result[first:end, COLUMN] = span.origin + columns
        result[end:] = (indices[end:] - span.end + span.next_position)[:, None]
    return result
