"""GPU pools: CUDA IPC, staging for TCP, swapping and UCX."""

import numpy as np
import pytest

from kvtransfer import SwapSpace, describe_environment
from tests.kvtransfer.rig import KEY, block_of, eventually, fill, wrong_blocks

pytestmark = pytest.mark.gpu

BLOCK_BYTES = 2_359_296  # 16 tokens of an 8B model
SHAPE = {"kind": "cuda", "num_blocks": 34, "block_bytes": BLOCK_BYTES}
LARGE = SHAPE | {"num_blocks": 4002}  # 9.4 GB, so offsets pass 32 bits
SOURCE, TARGET = [3, 4, 5, 31, 0, 3], [10, 11, 2, 0, 31, 20]


@pytest.fixture
def torch():
    import torch

    return torch


def test_a_cuda_pool_is_a_zeroed_tensor_that_read_and_write_reach(new_pool, torch):
    pool = new_pool(**SHAPE)
    assert (pool.tensor.shape, pool.tensor.dtype) == ((34, BLOCK_BYTES), torch.uint8)
    assert pool.tensor.data_ptr() == pool.region.address
    assert not pool.tensor.any()
    pool.tensor[7] = 9
    torch.cuda.synchronize()
    pool.write([5, 2], memoryview(b"\1" * BLOCK_BYTES + b"\2" * BLOCK_BYTES))
    assert pool.tensor[:8, -1].tolist() == [0, 0, 2, 0, 0, 1, 0, 9]
    assert set(block_of(pool, 7)) == {9}
    assert describe_environment()["cuda_ipc"].startswith("available"), describe_environment()


def test_a_pool_too_large_for_the_gpu_is_a_memory_error(new_pool, torch):
    with pytest.raises(MemoryError, match="GB free"):
        new_pool("cuda", torch.cuda.mem_get_info()[1] // BLOCK_BYTES + 1, BLOCK_BYTES)


@pytest.mark.parametrize("block_bytes", [48, 16384 + 16])
def test_the_gather_kernel_stops_at_the_edge_of_a_block(new_agent, block_bytes):
    lender, _ = new_agent(["ipc"], lends=True, kind="cuda", block_bytes=block_bytes)
    agent, pool = new_agent(["ipc"], kind="cuda", block_bytes=block_bytes)
    assert agent.read(lender.card, KEY, SOURCE, TARGET).result(30).path == "cuda_ipc"
    assert wrong_blocks(pool, SOURCE, TARGET) == []
    assert not pool.tensor[sorted(set(range(32)) - set(TARGET))].any()


def test_cuda_ipc_outlives_a_lender_killed_in_mid_read_and_returns_its_memory(new_agent, new_lender_process, torch):
    from kvtransfer.cuda.gather import _gather

    source, target = [3999, 0, 2000, 2001], [1, 3999, 3000, 5]
    agent, pool = new_agent(["ipc"], **LARGE)
    kernels = _gather.device_caches[0][0]
    compiled, free_bytes = len(kernels), torch.cuda.mem_get_info()[0]
    lender = new_lender_process(["ipc"], blocks=source, **LARGE)
    assert agent.read(lender.card, KEY, source, target).result(30).path == "cuda_ipc"
    assert wrong_blocks(pool, source, target) == []

    pool.tensor.zero_()
    torch.cuda.synchronize()
    reads = [agent.read(lender.card, KEY, source * 1000, range(4000)) for _ in range(1000)]
    reads[2].result(30)
    lender.kill()
    errors = [read.exception(30) for read in reads]
    assert errors[-1], "the kill came after the last read"
    assert not any("CUDA_ERROR" in str(error) for error in errors), {str(error) for error in errors}
    assert wrong_blocks(pool, source * 2, [0, 1, 2, 3, 3996, 3997, 3998, 3999]) == []
    assert len(kernels) == compiled, "a read compiled the kernel again"
    returned = eventually(lambda: torch.cuda.mem_get_info()[0] > free_bytes - 2e9)
    assert returned, f"{(free_bytes - torch.cuda.mem_get_info()[0]) / 1e9:.1f} GB of the dead lender's is still held"


@pytest.mark.parametrize("protocol", ["ipc", "tcp"])
def test_a_read_does_not_wait_for_the_default_stream(new_agent, torch, protocol):
    lender, _ = new_agent([protocol], lends=True, **SHAPE)
    agent, pool = new_agent([protocol], **SHAPE)
    agent.connect(lender.card).result(30)
    torch.cuda._sleep(2_000_000_000)  # clock cycles: about a second
    agent.read(lender.card, KEY, SOURCE, TARGET).result(30)
    assert not torch.cuda.default_stream().query(), "the read ended only after the default stream's kernel"
    assert wrong_blocks(pool, SOURCE, TARGET) == []


@pytest.mark.parametrize(("lender_kind", "borrower_kind"), [("cuda", "host"), ("host", "cuda")])
def test_gpu_and_host_pools_meet_over_tcp(new_agent, lender_kind, borrower_kind):
    lender, _ = new_agent(lends=True, **SHAPE | {"kind": lender_kind})
    agent, pool = new_agent(**SHAPE | {"kind": borrower_kind})
    assert agent.read(lender.card, KEY, SOURCE, TARGET).result(30).path == "tcp"
    assert wrong_blocks(pool, SOURCE, TARGET) == []


@pytest.mark.parametrize("num_slots", [16, 100])  # either side of the size that PyTorch's pinned cache serves
def test_swapped_gpu_blocks_come_back_into_other_blocks(new_pool, cleanup, num_slots):
    pool = new_pool(**SHAPE)
    fill(pool, range(16))
    swap = SwapSpace(pool, num_slots)
    cleanup.callback(swap.close)
    slots = np.random.default_rng(0).permutation(num_slots)[:16]
    swap.save(range(16), slots).result(30)
    swap.load(slots, range(31, 15, -1)).result(30)
    assert wrong_blocks(pool, range(16), range(31, 15, -1)) == []


def test_ucx_moves_blocks_between_gpu_pools(new_agent, new_lender_process):
    lender = new_lender_process(["ucx"], **SHAPE)
    agent, pool = new_agent(["ucx"], **SHAPE)
    assert agent.read(lender.card, KEY, SOURCE, TARGET).result(30).path == "ucx"
    assert wrong_blocks(pool, SOURCE, TARGET) == []
