"""Reads that work, and reads that are refused."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

from kvtransfer import Agent, TransferError, describe_environment
from tests.kvtransfer.rig import KEY, ROOT, TOKEN, block_of, eventually, wrong_blocks

SOURCE, TARGET = [3, 4, 5, 31, 0, 3], [10, 11, 2, 0, 31, 20]


@pytest.mark.parametrize(("protocol", "path"), [("ipc", "shm"), ("tcp", "tcp")])
def test_scattered_blocks_arrive_from_another_process(new_agent, new_lender_process, protocol, path):
    lender = new_lender_process([protocol])
    agent, pool = new_agent([protocol])
    transfer = agent.read(lender.card, KEY, SOURCE, TARGET).result(10)
    assert (transfer.path, transfer.size_bytes) == (path, 6 * 4096)
    assert transfer.duration_s > 0
    assert wrong_blocks(pool, SOURCE, TARGET) == []
    assert not pool.array[sorted(set(range(32)) - set(TARGET))].any()


@pytest.mark.parametrize(("lender_kind", "borrower_kind"), [("plain", "host"), ("host", "plain"), ("host", "host")])
@pytest.mark.parametrize(("num_blocks", "block_bytes"), [(1300, 16), (5, 9 << 20)])
def test_tcp_carries_many_slices_for_any_pool(new_agent, lender_kind, borrower_kind, num_blocks, block_bytes):
    shape = {"num_blocks": num_blocks, "block_bytes": block_bytes}
    lender, _ = new_agent(["tcp"], lends=True, kind=lender_kind, **shape)
    agent, pool = new_agent(kind=borrower_kind, **shape)
    source, target = np.random.default_rng(0).permutation(num_blocks - 2), range(num_blocks - 2)
    assert agent.read(lender.card, KEY, source, target).result(10).path == "tcp"
    assert wrong_blocks(pool, source, target) == []


def test_many_lenders_are_proved_and_read_at_once(new_agent):
    lenders = [new_agent(lends=True)[0] for _ in range(16)]
    agent, pool = new_agent()
    reads = [agent.read(lender.card, KEY, [index], [index + 1]) for index, lender in enumerate(lenders)]
    assert {read.result(10).path for read in reads} == {"shm"}
    assert wrong_blocks(pool, range(16), range(1, 17)) == []


def test_an_empty_read_moves_nothing(new_agent):
    lender, _ = new_agent(["tcp"])
    assert new_agent()[0].read(lender.card, KEY, [], []).result(10).size_bytes == 0


def test_the_best_path_that_both_allow_is_chosen_and_logged_once(new_agent, caplog):
    caplog.set_level(logging.INFO, "kvtransfer")
    agent, _ = new_agent(None)
    assert agent.connect(new_agent(None)[0].card).result(10) == "shm"
    tcp_only, _ = new_agent(["tcp"])
    assert [agent.connect(tcp_only.card).result(10) for _ in range(3)] == ["tcp"] * 3
    (line,) = [message for message in caplog.messages if "over tcp" in message]
    assert "shm: the lender does not offer it" in line


def test_agents_with_no_path_in_common_say_so(new_agent):
    with pytest.raises(TransferError, match="shm: the lender does not offer it"):
        new_agent(["ipc"])[0].connect(new_agent(["tcp"])[0].card).result(10)


def test_reads_share_one_connection(new_agent):
    lender, _ = new_agent(["tcp"], lends=True)
    agent, _ = new_agent()
    agent.connect(lender.card).result(10)
    before = set(threading.enumerate())
    for _ in range(20):
        agent.read(lender.card, KEY, [1], [1]).result(10)
    assert set(threading.enumerate()) <= before  # a lender starts a thread for each connection


def test_over_tcp_only_blocks_lent_under_the_key_can_be_read(new_agent):
    lender, _ = new_agent(["tcp"], lends=True)
    agent, pool = new_agent()
    lender.grant(b"small", [1])
    lender.grant(b"small", [2])
    with pytest.raises(TransferError, match="block 3 is not part of the loan"):
        agent.read(lender.card, b"small", [1, 3], [0, 1]).result(10)
    assert not pool.array[:2].any()
    agent.read(lender.card, b"small", [1, 2], [0, 1]).result(10)
    assert wrong_blocks(pool, [1, 2], [0, 1]) == []
    lender.revoke(b"small")
    lender.revoke(b"never granted")
    with pytest.raises(TransferError, match="no loan"):
        agent.read(lender.card, b"small", [1], [0]).result(10)


def test_a_loan_revoked_in_mid_read_leaks_nothing_and_keeps_the_path(new_agent):
    lender, lent = new_agent(["tcp"], lends=True, kind="plain")
    agent, pool = new_agent()
    agent.connect(lender.card).result(10)
    lent.gate.clear()
    read = agent.read(lender.card, KEY, [1], [1])
    assert lent.held.wait(10)
    lender.revoke(KEY)
    lent.write([1], memoryview(b"s" * 4096))
    lender.grant(KEY, [1, 2])  # a new loan, though under the old key
    lent.gate.set()
    with pytest.raises(TransferError, match="revoked"):
        read.result(10)
    assert block_of(pool, 1) == bytes(4096)
    agent.read(lender.card, KEY, [2], [2]).result(10)
    assert wrong_blocks(pool, [2], [2]) == []


@pytest.mark.parametrize("protocol", ["ipc", "tcp"])
def test_a_different_token_is_refused(new_agent, protocol):
    lender, _ = new_agent([protocol], lends=True)
    assert TOKEN.encode() not in lender.card
    with pytest.raises(TransferError, match="different tokens"):
        new_agent([protocol], token="another")[0].read(lender.card, KEY, [0], [0]).result(10)


def test_a_caller_that_speaks_another_protocol_is_dropped_and_harms_no_one(new_agent):
    lender, _ = new_agent(["tcp"], lends=True)
    with socket.create_connection(("127.0.0.1", json.loads(lender.card)["port"]), 10) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n".ljust(64))
        with stranger.makefile("rb") as answer:
            assert answer.read()[64:] == bytes(32)  # the challenge, then no signature, then the end
    assert new_agent()[0].read(lender.card, KEY, [0], [0]).result(10).path == "tcp"


@pytest.mark.parametrize(
    ("source", "target", "named"),
    [
        ([32], [0], "source block 32"),
        ([-1], [0], "source block -1"),
        ([0], [32], "target block 32"),
        ([0, 1], [0], "do not pair"),
        ([0, 1], [5, 5], "twice"),
        ([0.5], [0], "integer"),
    ],
)
def test_bad_indices_fail_only_their_own_read(new_agent, source, target, named):
    lender, _ = new_agent(lends=True)
    agent, _ = new_agent()
    with pytest.raises(TransferError, match=named):
        agent.read(lender.card, KEY, source, target).result(10)
    assert agent.read(lender.card, KEY, [0], [0]).result(10).path == "shm"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"version": 1}, "version 1"),
        ({"port": "80"}, "malformed"),
        ({"block_bytes": 32}, "4096 bytes in 1 here, and 32 bytes in 1"),
        ({"heads": 0}, "heads differ in size"),
        ({"id": "an earlier agent"}, "another agent answers"),
        ({"num_blocks": 1000}, "another agent answers"),
    ],
)
def test_a_card_that_does_not_fit_is_refused_by_name(new_agent, change, named):
    card = json.dumps(json.loads(new_agent()[0].card) | change).encode()
    with pytest.raises(TransferError, match=named):
        new_agent()[0].connect(card).result(10)


@pytest.mark.parametrize("card", [b"", b"[]", b"{}", b"\xff"])
def test_bytes_that_are_no_card_fail_the_future(new_agent, card):
    assert "malformed" in str(new_agent()[0].connect(card).exception(10))


@pytest.mark.parametrize(
    ("protocols", "named"), [(["ipc"], "shm: the pool is not a HostPool"), (["nvlink"], "some of"), ([], "some of")]
)
def test_an_agent_with_no_usable_protocol_does_not_start(new_pool, protocols, named):
    with pytest.raises(TransferError, match=named):
        Agent(new_pool("plain"), token=TOKEN, protocols=protocols)


def test_closing_leaves_no_thread_or_descriptor(new_pool):
    pools = new_pool(), new_pool(), new_pool("plain")
    threads, fds = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))  # noqa: PTH208
    agents = [Agent(pool, token=TOKEN, protocols=["ipc", "tcp"]) for pool in pools]
    assert [agent.connect(agents[0].card).result(10) for agent in agents] == ["shm", "shm", "tcp"]
    for agent in agents * 2:
        agent.close()
    assert eventually(lambda: set(threading.enumerate()) <= threads)
    assert len(os.listdir("/proc/self/fd")) <= len(fds)  # noqa: PTH208
    assert "closed" in str(agents[1].connect(agents[0].card).exception(10))


def test_the_environment_is_described_without_a_pool():
    described = describe_environment()
    assert described["shm"].startswith("available")
    assert all(line.startswith(("available: ", "unavailable: ")) for line in described.values())


def test_importing_the_package_loads_no_accelerator_library():
    script = "import sys, kvtransfer; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"torch", "triton", "cuda", "nixl_cu12", "nixl_cu13"} & set(loaded)
