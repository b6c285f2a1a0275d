"""Sends followers only the blocks that were added to each block table, so a step's size does not grow with contexts.

Each follower keeps a mirror of the recent tables. The leader decides which ones are evicted from the mirrors, and sends
a table whole if it comes back.
"""

from collections import OrderedDict

import msgspec

from pdserve.engine.step import Step

# A mirror holds this many tables for each sequence of the largest step so far. The margin is for running sequences
# that sit out some steps, and it bounds what the tables of ended sequences take.
_TABLES_PER_SEQUENCE = 2


class StepDelta(msgspec.Struct, array_like=True):
    # In this step, a sequence's `blocks` and `window_blocks` are only those that the mirrors lack.
    step: Step
    evicted_table_ids: list[int]


class TableSender:
    """The leader's record of what the mirrors hold. Every follower must get every delta, in order."""

    def __init__(self) -> None:
        # The lengths of each sequence's two tables, by table id, with the least recently used first.
        self._num_sent: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._max_tables = 0

    def encode(self, step: Step) -> StepDelta:
        additions = []
        for item in step:
            # An id of 0 promises nothing about the table, so it is sent whole and not mirrored.
            if item.table_id:
                num_blocks, num_window_blocks = self._num_sent.get(item.table_id, (0, 0))
                self._num_sent[item.table_id] = len(item.blocks), len(item.window_blocks)
                self._num_sent.move_to_end(item.table_id)
                item = msgspec.structs.replace(
                    item, blocks=item.blocks[num_blocks:], window_blocks=item.window_blocks[num_window_blocks:]
                )
            additions.append(item)

        self._max_tables = max(self._max_tables, _TABLES_PER_SEQUENCE * len(step))
        evicted = []
        while len(self._num_sent) > self._max_tables:
            table_id, _ = self._num_sent.popitem(last=False)
            evicted.append(table_id)
        return StepDelta(step=additions, evicted_table_ids=evicted)


class TableMirror:
    """A follower's copy of the block tables."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[list[int], list[int]]] = {}

    def decode(self, delta: StepDelta) -> Step:
        """Restores the delta's step in place. As on the leader, steps share a table's list, and it only ever grows."""
        for table_id in delta.evicted_table_ids:
            del self._tables[table_id]
        for item in delta.step:
            if item.table_id:
                blocks, window_blocks = self._tables.setdefault(item.table_id, ([], []))
                blocks += item.blocks
                window_blocks += item.window_blocks
                item.blocks = blocks
                item.window_blocks = window_blocks
        return delta.step
