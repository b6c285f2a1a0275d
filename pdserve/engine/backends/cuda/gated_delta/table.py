"""The table of 32-bit words from which the kernels learn a step. Their launches depend only on its number of rows.

A *short* sequence runs token by token. The others are cut into *tiles* of 64 tokens. The table holds, in this order:

- the number of short sequences, of all sequences and of tiles;
- a record for each sequence, with the short ones first;
- each tile's sequence, and the number of that sequence's tokens before it;
- the blocks of the states that the records name.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.step import ScheduledSequence, Step

TILE_TOKENS = tl.constexpr(64)
# A longer chunk has all of the convolution's new history among its own tokens.
MAX_SHORT_TOKENS = 8

_COUNT_WORDS = tl.constexpr(3)
_RECORD_WORDS = tl.constexpr(5)
_TILE_WORDS = tl.constexpr(2)


def max_table_words(*, max_rows: int, max_sequences: int, max_drafts: int, state_blocks: int) -> int:
    max_tiles = ceil_div(max_rows, TILE_TOKENS.value) + max_sequences
    max_states = 2 * max_sequences + max_drafts
    index_words = _COUNT_WORDS.value + max_sequences * _RECORD_WORDS.value + max_tiles * _TILE_WORDS.value
    return int(index_words) + max_states * state_blocks


def make_table(step: Step, *, state_blocks: int, all_short: bool) -> NDArray[np.int32]:
    # Each sequence is listed with its first row.
    short: list[tuple[int, ScheduledSequence]] = []
    long: list[tuple[int, ScheduledSequence]] = []
    first_row = 0
    for item in step:
        is_short = all_short or item.drafts or len(item.tokens) <= MAX_SHORT_TOKENS
        (short if is_short else long).append((first_row, item))
        first_row += len(item.tokens)

    tiles: list[int] = []
    for sequence, (_, item) in enumerate(long, len(short)):
        for start in range(0, len(item.tokens), TILE_TOKENS.value):
            tiles += (sequence, start)

    words = [len(short), len(step), len(tiles) // _TILE_WORDS.value]
    states: list[bytes] = []
    first_state = len(words) + len(step) * _RECORD_WORDS.value + len(tiles)
    for first_row, item in short + long:
        states_out = first_state + len(states) * state_blocks
        states += item.states_out
        if not item.state_in:
            state_in = 0
        elif item.state_in == item.states_out[0]:
            state_in = states_out
        else:
            state_in = first_state + len(states) * state_blocks
            states.append(item.state_in)
        words += (first_row, len(item.tokens), item.drafts, state_in, states_out)
    return np.concatenate([np.array(words + tiles, np.int32), np.frombuffer(b"".join(states), np.int32)])


@triton.jit
def load_counts(table: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the number of short sequences, of all sequences and of tiles."""
    return tl.load(table), tl.load(table + 1), tl.load(table + 2)


@triton.jit
def load_record(table: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a sequence's first row, its numbers of tokens and of drafts, and where its states' blocks are listed.

    The place of `state_in` is 0 if that is all zeros. The blocks of `states_out` are listed one state after another.
    """
    record = table + _COUNT_WORDS + sequence * _RECORD_WORDS
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3), tl.load(record + 4)


@triton.jit
def load_tile(table: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's rows, their places among the sequence's tokens, which of them exist, and its `state_in`."""
    _, num_sequences, _ = load_counts(table)
    entry = table + _COUNT_WORDS + num_sequences * _RECORD_WORDS + tile * _TILE_WORDS
    first_row, num_tokens, _, state_in, _ = load_record(table, tl.load(entry))
    tokens = tl.load(entry + 1) + tl.arange(0, TILE_TOKENS)
    return (first_row + tokens).to(tl.int64), tokens, tokens < num_tokens, state_in
