"""Keeps the sequences' block tables on the GPU from step to step, at an address that CUDA graphs can rely on."""

import numpy as np
import torch

from pdserve.common.arithmetic import round_up
from pdserve.engine.backends.cuda.edits import upload
from pdserve.engine.backends.table_rows import TableRows
from pdserve.engine.step import Step


class BlockTables:
    def __init__(self, *, max_sequences: int, max_blocks: int, window_blocks: int = 0) -> None:
        # Sequences that sit a step out, as chunks and loans often do, keep their rows in the second half.
        num_rows = 2 * max_sequences
        # Each plane starts at a multiple of 16 bytes, since Triton compiles again for another alignment.
        row_length = round_up(max_blocks, 4)
        self._rows = TableRows(num_rows=num_rows, row_length=row_length, window_blocks=window_blocks)
        self._matrix = torch.zeros((1 + window_blocks) * num_rows * row_length, dtype=torch.int32, device="cuda")
        # `window_blocks[n]` has block n of each window page. A sequence's table has the same offset in all of these.
        self.blocks, *self.window_blocks = self._matrix.split(num_rows * row_length)

    def update(self, step: Step) -> list[int]:
        """Queues the writes that the step needs, and returns where each of its tables begins in `blocks`.

        Most steps of a few decodes add no block, and then nothing is queued.

        Attention reads the tables before it waits for the kernels ahead of it (see `overlap.py`). That is safe because
        every step begins with the embedding kernel, which does wait for these writes.
        """
        placement = self._rows.place(step)
        if placement.blocks:
            num_blocks = len(placement.blocks)
            sent = upload([placement.destinations().view(np.int32), np.array(placement.blocks, np.int32)], self.blocks)
            destinations = sent[: 2 * num_blocks].view(torch.int64)
            self._matrix.index_copy_(0, destinations, sent[2 * num_blocks :])
        return placement.offsets
