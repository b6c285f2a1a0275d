"""The ranks' machinery without a model: collectives, the choice of heads to read, and what waits for every rank."""

import asyncio
import os
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import ValidationError
from msgspec.msgpack import Decoder, encode
from msgspec.structs import replace

from kvtransfer import Agent, HostPool, SwapSpace, TransferError
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import ClusterSettings, EngineSettings, ModelSettings, NodeSettings, Role
from pdserve.engine.backends.base import Backend
from pdserve.engine.client import EngineClient
from pdserve.engine.distributed import host_group
from pdserve.engine.distributed.blocks import RankBlocks, RankCard, node_card
from pdserve.engine.distributed.commands import Channel, Connect
from pdserve.engine.distributed.follower import Follower
from pdserve.engine.distributed.futures import JoinedFuture
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.distributed.layout import gpu_indices
from pdserve.engine.distributed.leader import Followers, LeadingBackend, LeadingBlocks
from pdserve.engine.distributed.rank_info import make_rank_infos
from pdserve.engine.models.shard import Shard
from pdserve.engine.step import ScheduledSequence
from pdserve.engine.vitals import Vitals
from pdserve.node.config import NodeConfig
from pdserve.node.node import _rdma_devices
from tests.kvtransfer.rig import PlainPool, eventually

HEADS, HEAD_BYTES, BLOCKS = 6, 64, 10


def on_each_rank(size, job):
    with make_rank_infos(size) as rank_infos, ThreadPoolExecutor(size) as pool:
        return list(pool.map(job, [HostGroup(rank_info) for rank_info in rank_infos], timeout=60))


@pytest.mark.parametrize("size", [2, 3, 8])
def test_collectives_give_every_rank_the_same_bits_however_the_ranks_race(monkeypatch, size):
    monkeypatch.setattr(host_group, "_SLOT_BYTES", 64)
    rng = np.random.default_rng(0)
    rounds = [rng.standard_normal((size, 3, width), np.float32) for width in rng.integers(1, 30, 40)]

    def job(group):
        return [(group.all_reduce(x[group.rank]), group.all_gather(x[group.rank])) for x in rounds]

    first, *others = on_each_rank(size, job)
    for index, x in enumerate(rounds):
        total, gathered = first[index]
        assert np.allclose(total, x.sum(0), atol=1e-5) and np.array_equal(gathered, np.hstack(x))
        assert all(np.array_equal(other[index][0], total) for other in others)
        assert all(np.array_equal(other[index][1], gathered) for other in others)


def test_work_in_parts_fails_if_their_results_cannot_be_combined():
    parts = [Future(), Future()]
    joined = JoinedFuture(parts, sum)
    parts[0].set_result(1)
    parts[1].set_result(None)
    assert isinstance(joined.exception(0), TypeError)


@pytest.fixture
def open_channels():
    """Returns each rank's channels. After the test they hang up, which makes their receiving threads close them."""

    def open_channel(endpoint):
        lifeline = stack.enter_context(socket.socket(fileno=os.dup(endpoint.lifeline_fd)))
        stack.callback(lifeline.shutdown, socket.SHUT_RDWR)
        return Channel(replace(endpoint, lifeline_fd=os.dup(endpoint.lifeline_fd)))

    def open_all(size):
        with make_rank_infos(size) as rank_infos:
            return [[open_channel(endpoint) for endpoint in rank_info.endpoints] for rank_info in rank_infos]

    with ExitStack() as stack:
        yield open_all


def test_a_follower_that_cannot_answer_ends(open_channels):
    with ThreadPoolExecutor(1) as pool:
        (leader,), (own,) = open_channels(2)
        later = Future()
        blocks = SimpleNamespace(rank_card=RankCard(0, 1, b""), connect=lambda card: later)
        follower = Follower(SimpleNamespace(gpus=[]), blocks, own, Vitals())
        running = pool.submit(follower.run)
        try:
            later.set_result(object())
            leader.send(encode((1, Connect(b""))))
            assert isinstance(running.exception(10), TypeError)
        finally:
            follower._steps.put(SystemExit())


async def test_a_start_fails_if_the_engine_s_events_cannot_be_read(tiny_model):
    engine = EngineClient()
    engine._decoder = Decoder(int)
    starting = engine.start("n", "error", ModelFiles(tiny_model, ""), EngineSettings(backend="sim"), "token")
    try:
        with pytest.raises(ValidationError):
            await asyncio.wait_for(starting, 60)
    finally:
        await engine.close()


def test_a_rank_that_waits_for_a_late_one_sleeps():
    def job(group):
        time.sleep(0.5 * (group.rank == 1))
        began = time.thread_time()
        return group.all_reduce_min([7 << 40, -5, 9][group.rank]), time.thread_time() - began < 0.1

    assert on_each_rank(3, job) == [(-5, True)] * 3


class HeldBackend(Backend):
    """Its steps end when the test says so."""

    name = dtype = weights = capacity = pool = depth = None

    def __init__(self):
        self.gpus, self.steps = [], []

    def forward(self, step):
        self.steps.append((step, Future()))

    def sample(self, edits):
        return self.steps[-1][1]


@pytest.fixture
def new_node(open_channels):
    """Real agents, channels and followers, with threads for processes. Head h of block b is filled with 10 h + b."""

    def make(size, protocol="ipc", *, filled=False, make_pool=HostPool):
        node = SimpleNamespace(pools=[], ranks=[], heads=[], backends=[HeldBackend() for _ in range(size)])
        for rank in range(size):
            heads = range(HEADS)[Shard(rank, size).part(HEADS)]
            pool = make_pool(BLOCKS + 2, len(heads) * HEAD_BYTES)
            if filled:
                pool.write(range(BLOCKS), memoryview(b"".join(expected(heads, block) for block in range(BLOCKS))))
            agent = stack.enter_context(Agent(pool, token="t", protocols=[protocol], heads=len(heads)))
            node.pools.append(pool)
            node.heads.append(heads)
            node.ranks.append(RankBlocks(pool, agent, SwapSpace(pool, 4), heads, rank))
        channels = open_channels(size)
        for rank in range(1, size):
            follower = Follower(node.backends[rank], node.ranks[rank], channels[rank][0], Vitals())
            threading.Thread(target=follower.run, daemon=True).start()
        followers = Followers(channels[0])
        node.backend = LeadingBackend(node.backends[0], followers)
        node.blocks = LeadingBlocks(node.ranks[0], followers) if size > 1 else node.ranks[0]
        return node

    with ExitStack() as stack:
        yield make


def expected(heads, block):
    return b"".join(bytes([10 * head + block]) * HEAD_BYTES for head in heads)


def holds(node, block, source):
    return [pool.array[block].tobytes() for pool in node.pools] == [expected(heads, source) for heads in node.heads]


SIZES = [(1, 1), (2, 1), (1, 2), (2, 3), (3, 2), (12, 2), (1, 12)]  # 12 ranks replicate the heads


@pytest.mark.parametrize(
    ("protocol", "path", "lender_size", "size"),
    [*((*way, *sizes) for way in [("ipc", "shm"), ("tcp", "tcp")] for sizes in SIZES), ("ucx", "ucx", 2, 3)],
)
def test_each_rank_gets_its_heads_from_a_node_of_any_size(new_node, protocol, path, lender_size, size):
    lender, node = new_node(lender_size, protocol, filled=True), new_node(size, protocol)
    assert node.blocks.connect(lender.blocks.card).result(30) == path
    lender.blocks.grant(b"key", [7, 2])
    transfer = node.blocks.read(lender.blocks.card, b"key", [7, 2], [0, 5]).result(30)
    assert holds(node, 0, 7) and holds(node, 5, 2)
    assert (transfer.path, transfer.size_bytes) == (path, 2 * max(HEADS, size) * HEAD_BYTES)


def test_a_grant_returns_only_once_every_rank_has_it_and_a_revocation_reaches_them_all(new_node):
    lender, node = new_node(3, "tcp", filled=True), new_node(3, "tcp")
    grant = lender.ranks[2].grant
    lender.ranks[2].grant = lambda *arguments: (time.sleep(0.3), grant(*arguments))
    lender.blocks.grant(b"key", [1])
    node.blocks.read(lender.blocks.card, b"key", [1], [0]).result(10)
    lender.blocks.revoke(b"key")
    lender.blocks.grant(b"other", [1])
    assert all("no loan" in str(rank.read(lender.blocks.card, b"key", [1], [0]).exception(10)) for rank in node.ranks)


def test_a_read_that_failed_on_one_rank_ends_only_when_the_others_have_stopped_writing(new_node):
    lender, node = new_node(2, "tcp", filled=True, make_pool=PlainPool), new_node(2, "tcp")
    node.blocks.connect(lender.blocks.card).result(10)
    lender.ranks[1].grant(b"key", [1, 2])
    lender.pools[1].gate.clear()
    running, queued = (node.blocks.read(lender.blocks.card, b"key", [block], [block]) for block in (1, 2))
    assert lender.pools[1].held.wait(10)
    assert not running.cancel() and not queued.cancel()
    assert queued.exception(10) and not running.done()
    lender.pools[1].gate.set()
    assert isinstance(running.exception(10), TransferError)
    assert node.pools[1].array[1].any() and not node.pools[1].array[2].any()


def test_swaps_and_poison_reach_every_rank_in_order(new_node):
    node = new_node(3, filled=True)
    node.blocks.swap(True, [4, 6], [3, 0]).result(10)
    node.blocks.poison(4)
    node.blocks.swap(False, [1, 2], [0, 3]).result(10)
    assert holds(node, 1, 6) and holds(node, 2, 4)
    assert all((pool.array[4] == 255).all() for pool in node.pools)


def test_a_step_is_finished_when_its_last_rank_is_but_fails_with_its_leader(new_node):
    node, step = new_node(3), [ScheduledSequence(1, 0, [5, 6], [3], seal=True)]
    first, second = node.backend.launch(step), node.backend.launch(step)
    assert eventually(lambda: all([sent for sent, _ in backend.steps] == [step] * 2 for backend in node.backends))
    node.backends[0].steps[0][1].set_result([9])
    node.backends[1].steps[0][1].set_result([])
    time.sleep(0.1)
    assert not first.done()
    node.backends[2].steps[0][1].set_result([])
    assert first.result(10) == [9]
    node.backends[0].steps[1][1].set_exception(MemoryError())
    assert isinstance(second.exception(0), MemoryError)


def test_followers_get_the_leader_s_block_tables_and_ids_even_after_an_eviction(new_node):
    node = new_node(3)
    tables = {table_id: [] for table_id in range(6)}
    # Steps have one sequence, so the mirrors hold two tables. Table 1 is evicted twice, and 0 is no id.
    for number, table_id in enumerate([1, 1, 2, 3, 1, 0, 0, 1, 4, 5, 1]):
        tables[table_id] = [*tables[table_id], number] if table_id else [number]
        step = [ScheduledSequence(7, number, [5], tables[table_id], table_id=table_id)]
        node.backend.launch(step)
        assert eventually(lambda count=number + 1: all(len(backend.steps) == count for backend in node.backends))
        assert [backend.steps[-1][0] for backend in node.backends] == [step] * 3


@pytest.mark.parametrize(("card", "named"), [(b"{}", "malformed"), (node_card([RankCard(0, 3, b"")]), "KV head 3")])
def test_a_card_that_cannot_be_read_from_fails_the_read(new_node, card, named):
    assert named in str(new_node(1).blocks.read(card, b"key", [0], [0]).exception(10))


@pytest.mark.parametrize(
    ("device", "size", "indices"), [(None, 3, [0, 1, 2]), ("2, 2", 2, [2, 2]), ("5", 1, [5]), ("cpu", 4, None)]
)
def test_each_rank_has_its_gpu(device, size, indices):
    assert gpu_indices(EngineSettings(device=device, tensor_parallel_size=size)) == indices


@pytest.mark.parametrize(("device", "size"), [("0", 2), ("0,1", 1), ("0,", 2), ("0,-1", 2), ("gpu:0,gpu:1", 2)])
def test_devices_that_do_not_fit_the_size_are_refused(device, size):
    with pytest.raises(UserError, match=f"--device {device} does not fit --tensor-parallel-size {size}"):
        gpu_indices(EngineSettings(device=device, tensor_parallel_size=size))


@pytest.mark.parametrize(
    ("device", "names"), [("3,0", ["d:2", "a:1"]), (None, ["c:1", "d:2"]), ("cpu", ["c:1", "d:2"])]
)
def test_each_rank_takes_the_rdma_device_of_its_gpu(device, names):
    engine, node = EngineSettings(device=device, tensor_parallel_size=2), NodeSettings(rdma_devices="a, b,c,d:2")
    assert _rdma_devices(NodeConfig(Role.MIXED, ModelSettings(), engine, node, ClusterSettings(), index=1)) == names
