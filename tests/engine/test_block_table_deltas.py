"""A step sends followers only the blocks that were added to each table."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from pdserve.engine.distributed.block_tables import StepDelta, TableMirror, TableSender
from pdserve.engine.step import ScheduledSequence


def make_step(tables):
    return [ScheduledSequence(1, 0, [5], blocks, table_id=table_id) for table_id, blocks in tables.items()]


def over_the_wire(delta):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(delta), type=StepDelta)


def sent_blocks(sender, tables):
    return [item.blocks for item in sender.encode(make_step(tables)).step]


def test_only_additions_are_sent_and_the_leader_s_tables_stay_whole():
    sender = TableSender()
    long_table = list(range(2048))
    assert sent_blocks(sender, {1: long_table, 2: [9]}) == [long_table, [9]]
    long_table.append(4000)
    step = make_step({1: long_table, 2: [9]})
    assert [item.blocks for item in sender.encode(step).step] == [[4000], []]
    assert step[0].blocks is long_table and len(long_table) == 2049


def test_a_table_without_an_id_is_always_sent_whole():
    sender = TableSender()
    assert [sent_blocks(sender, {0: blocks}) for blocks in ([1, 2], [1, 2], [3])] == [[[1, 2]], [[1, 2]], [[3]]]


def test_the_least_recently_used_table_is_evicted_and_comes_back_whole():
    sender = TableSender()
    for table_id in (1, 2, 1):
        sender.encode(make_step({table_id: [table_id]}))
    assert sender.encode(make_step({3: [3]})).evicted_table_ids == [2]
    assert sent_blocks(sender, {1: [1, 10]}) == [[10]]
    assert sent_blocks(sender, {2: [2, 20]}) == [[2, 20]]


@given(st.lists(st.dictionaries(st.integers(0, 12), st.lists(st.integers(0, 99), max_size=3), max_size=3), max_size=30))
def test_a_mirror_restores_every_step_and_stays_bounded(additions_by_step):
    sender = TableSender()
    mirror = TableMirror()
    tables = {}
    for additions in additions_by_step:
        tables[0] = []  # A table without an id has nothing to do with the one before.
        for table_id, blocks in additions.items():
            tables.setdefault(table_id, []).extend(blocks)
        step = make_step({table_id: tables[table_id] for table_id in additions})
        assert mirror.decode(over_the_wire(sender.encode(step))) == step
        assert len(mirror._tables) <= 2 * 3
