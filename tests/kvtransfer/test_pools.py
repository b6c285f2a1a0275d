"""Pools and the swap space beside them."""

import os

import pytest

from kvtransfer import HostPool, SwapSpace
from tests.kvtransfer.rig import block_of, contents, fill, wrong_blocks


def test_a_host_pool_reads_and_writes_blocks_in_the_order_named(new_pool):
    pool = new_pool(block_bytes=16)
    pool.write([5, 6, 2], memoryview(b"a" * 16 + b"b" * 16 + b"c" * 16))
    out = bytearray(48)
    pool.read([2, 5, 6], memoryview(out))
    assert out == b"c" * 16 + b"a" * 16 + b"b" * 16
    assert pool.array[6].tobytes() == b"b" * 16


def test_a_host_pool_commits_only_the_memory_that_is_touched(new_pool):
    pool = new_pool(num_blocks=4096, block_bytes=1 << 20)
    pool.array[4000] = 1
    assert 1 << 20 <= os.fstat(pool.fileno()).st_blocks * 512 <= 4 << 20


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_nobody_can_resize_a_host_pool_and_no_child_inherits_it(new_pool, size):
    pool = new_pool(num_blocks=4, block_bytes=16)
    with pytest.raises(PermissionError):
        os.ftruncate(pool.fileno(), size)
    assert not os.get_inheritable(pool.fileno())


def test_a_view_outlives_its_pool():
    pool = HostPool(4, 16)
    view = pool.array[1]
    view[:] = 7
    pool.close()
    assert view.sum() == 7 * 16


@pytest.mark.parametrize(("shape", "named"), [((0, 16), "num_blocks"), ((4, 24), "block_bytes"), ((4, 0), "block_b")])
def test_a_bad_shape_is_refused_by_name(shape, named):
    with pytest.raises(ValueError, match=named):
        HostPool(*shape)


@pytest.mark.parametrize(("blocks", "named"), [([-1], "block -1"), ([34], "block 34"), ([0, 1], "buffer has 4096")])
def test_a_host_pool_refuses_blocks_that_do_not_fit(new_pool, blocks, named):
    with pytest.raises(ValueError, match=named):
        new_pool().write(blocks, memoryview(bytes(4096)))


@pytest.mark.parametrize("kind", ["host", "plain"])
def test_swapped_blocks_come_back_into_other_blocks(new_pool, cleanup, kind):
    pool = new_pool(kind)
    fill(pool, range(8))
    swap = SwapSpace(pool, 10)
    cleanup.callback(swap.close)
    swap.save([0, 1, 7, 3], [4, 5, 6, 0])
    swap.load([0, 5, 6, 4], [20, 21, 30, 9]).result(5)  # needs no wait for the save
    assert wrong_blocks(pool, [3, 1, 7, 0], [20, 21, 30, 9]) == []
    assert block_of(pool, 22) == bytes(4096)
    assert block_of(pool, 0) == contents(0, 4096)


@pytest.mark.parametrize(
    ("blocks", "slots", "named"), [([0], [4], "slot 4"), ([34], [0], "block 34"), ([0], [], "pair")]
)
def test_a_swap_space_refuses_what_is_out_of_range(new_pool, blocks, slots, named):
    with pytest.raises(ValueError, match=named):
        SwapSpace(new_pool(), 4).save(blocks, slots)
