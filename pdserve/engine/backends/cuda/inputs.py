"""The inputs that every step has, whatever its mixers, and the description of a step from which kernels plan."""

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.common.sampling import MIN_TEMPERATURE, Sampling
from pdserve.engine.backends.cuda.block_tables import BlockTables
from pdserve.engine.backends.cuda.sampler import PARAMETER_FORMAT, PARAMETER_WORDS
from pdserve.engine.backends.cuda.staging import StagingBuffer
from pdserve.engine.backends.sampling import noise_key
from pdserve.engine.layers.mrope import NUM_AXES, rope_positions
from pdserve.engine.step import Step, count_decodes, sampled_rows

_GREEDY_PARAMETERS = bytes(4 * PARAMETER_WORDS)
# This keeps a tiny parameter from becoming 0 in FP32, which would mean something else to the sampler.
_MIN_PARAMETER = 1e-30


@dataclass(slots=True)
class Batch:
    """A step's rows: first the decodes, each of which has one query, and then the tokens of the chunks."""

    step: Step
    table_offsets: list[int]  # Where each sequence's table begins in `BlockTables.blocks`.
    first_chunk: int  # The step's sequences from this index on are chunks.
    decode_lengths: NDArray[np.int32]  # The number of keys that each decode attends to.
    decode_table_offsets: NDArray[np.int32]
    max_decodes: int  # Launches are sized for this many decodes, which is more than there are if a graph pads them.


class Inputs:
    """Each vector is long enough for any step."""

    def __init__(
        self,
        *,
        max_tokens: int,
        max_samples: int,
        max_blocks: int,
        block_size: int,
        vocab_size: int,
        window_blocks: int = 0,
        has_mrope: bool = False,
    ) -> None:
        self.max_rows = max(max_tokens, max_samples)
        self.max_samples = max_samples
        self._block_size = block_size
        self._vocab_size = vocab_size
        self.tables = BlockTables(max_sequences=max_samples, max_blocks=max_blocks, window_blocks=window_blocks)
        self.buffer = StagingBuffer()
        self.tokens = self.buffer.add(self.max_rows)
        self.feeds = self.buffer.add(self.max_rows)  # As `ScheduledSequence.feed`, for each row.
        self.positions = self.buffer.add(self.max_rows)
        self.rope_positions = self.buffer.add(self.max_rows * NUM_AXES) if has_mrope else None  # [row, axis]
        # Where in the pool each row's KV of full attention goes, or 0 if the model has none. It is -1 for padding.
        self.slots = self.buffer.add(self.max_rows)
        self.sampled_rows = self.buffer.add(self.max_rows)
        self.sampling = self.buffer.add(max_samples * PARAMETER_WORDS)

    def stage(self, step: Step, *, padded_rows: int, as_decodes: bool) -> Batch:
        """Fills the vectors on the host, and pads them to a graph's size. Padding touches no KV and is not sampled.

        With `as_decodes`, each token of a chunk attends as a decode of its own. That is still causal, since a layer
        writes the KV of all rows before any of them attends.
        """
        table_offsets = self.tables.update(step)
        num_tokens = self._stage_tokens(step, padded_rows)
        if self.rope_positions:
            self.rope_positions.put(self._rope_positions(step, num_tokens).ravel(), pad_to=padded_rows * NUM_AXES)
        self.sampled_rows.put(sampled_rows(step), pad_to=padded_rows)
        self._stage_sampling(step)

        first_chunk = len(step) if as_decodes else count_decodes(step)
        num_decodes = num_tokens if as_decodes else first_chunk
        decode_table_offsets = np.array(table_offsets[:first_chunk], np.int32)
        if num_decodes > first_chunk:
            decode_table_offsets = decode_table_offsets.repeat([len(item.tokens) for item in step])
        return Batch(
            step=step,
            table_offsets=table_offsets,
            first_chunk=first_chunk,
            decode_lengths=self.positions.host[:num_decodes] + 1,
            decode_table_offsets=decode_table_offsets,
            max_decodes=max(num_decodes, padded_rows) if as_decodes else num_decodes,
        )

    def slot(self, blocks: list[int], position: int) -> int:
        return blocks[position // self._block_size] * self._block_size + position % self._block_size

    def pack_sampling(self, sampling: Sampling, position: int) -> bytes:
        """Returns the sampler's parameters for the token at `position`."""
        if sampling.temperature < MIN_TEMPERATURE:
            return _GREEDY_PARAMETERS
        inverse_temperature = max(1 / sampling.temperature, _MIN_PARAMETER)
        top_p = max(sampling.top_p, _MIN_PARAMETER)
        top_k = sampling.top_k if sampling.top_k < self._vocab_size else 0
        key = noise_key(sampling.seed, position)
        return struct.pack(PARAMETER_FORMAT, inverse_temperature, top_p, top_k, sampling.min_p, key)

    def _stage_tokens(self, step: Step, padded_rows: int) -> int:
        """Returns the number of tokens."""
        block_size = self._block_size
        tokens: list[int] = []
        feeds: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for item in step:
            span = range(item.start, item.end)
            tokens += item.tokens
            feeds.append(item.feed)
            feeds += [-1] * (len(span) - 1)
            positions += span
            if blocks := item.blocks:
                # This is `slot` written out, since a call for each token of a long chunk would delay the step.
                slots += [blocks[position // block_size] * block_size + position % block_size for position in span]
            else:
                slots += [0] * len(span)
        self.tokens.put(tokens, pad_to=padded_rows)
        self.feeds.put(feeds, pad_to=padded_rows, padding=-1)
        self.positions.put(positions, pad_to=padded_rows)
        self.slots.put(slots, pad_to=padded_rows, padding=-1)
        return len(tokens)

    def _rope_positions(self, step: Step, num_tokens: int) -> NDArray[np.int32]:
        """The text of all sequences is done at once, since a call for each decode would delay the step."""
        shifts = np.array([item.rope_shift for item in step], np.int32).repeat([len(item.tokens) for item in step])
        positions: NDArray[np.int32] = (self.positions.host[:num_tokens] + shifts)[:, None].repeat(NUM_AXES, axis=1)
        row = 0
        for item in step:
            if item.media:
                positions[row : row + len(item.tokens)] = rope_positions(item, range(item.start, item.end))
            row += len(item.tokens)
        return positions

    def _stage_sampling(self, step: Step) -> None:
        packed = b"".join(
            self.pack_sampling(item.sampling, position) for item in step if item.sampling for position in item.sampled
        )
        self.sampling.put(np.frombuffer(packed, np.int32))
