"""Recurrent states as rows in the pool's blocks, which is how the kernels of every backend address them."""

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.cache.groups import STATE_VALUE_BYTES, BlockLayout, State
from pdserve.engine.step import Step


class StateRows:
    """The pool is FP32 [block, shard, row, value]. A shard's part of a state fills the rows of its blocks in turn."""

    def __init__(self, layout: BlockLayout) -> None:
        assert layout.state and isinstance(layout.state.cache.retention, State)
        self._layout = layout
        self.row_values = layout.state.cache.retention.row_values
        self.num_shards = len(layout.shards)
        self.num_blocks = layout.shape.state_blocks
        self.rows_per_block = layout.state_values_per_block // self.row_values
        assert self.rows_per_block * self.row_values * STATE_VALUE_BYTES == layout.shard_bytes
        self._rows_per_layer = layout.state.cache.values_per_shard // self.row_values
        num_used_rows = len(layout.state.layers) * self._rows_per_layer
        self.unused_rows = range(num_used_rows, self.num_blocks * self.rows_per_block)

    def of_layer(self, layer: int) -> range:
        first_row = self._layout.state_offset(layer) // self.row_values
        return range(first_row, first_row + self._rows_per_layer)

    def states_to_wipe(self, step: Step) -> NDArray[np.int32]:
        """Returns [state, block] for the states that the step writes to new blocks, if states have unused rows.

        A state is lent in whole blocks, so its `unused_rows` must not keep another request's data.
        """
        new_states = [state for item in step for state in item.states_out if state != item.state_in]
        return self.unpack(new_states if self.unused_rows else [])

    def unpack(self, states: list[bytes]) -> NDArray[np.int32]:
        """Returns [state, block]."""
        return np.frombuffer(b"".join(states), np.int32).reshape(-1, self.num_blocks)
