"""UCX between host pools. These need NIXL, and fail without it."""

import time

import numpy as np
import pytest

from kvtransfer import Agent, TransferError, describe_environment
from kvtransfer.transports import ucx
from tests.kvtransfer.rig import KEY, TOKEN, eventually, wrong_blocks

SHAPE = {"num_blocks": 34, "block_bytes": 1 << 18}


@pytest.fixture
def over_sockets(monkeypatch):
    """Makes UCX need the lender's CPU, so that freezing the lender stalls a read."""
    monkeypatch.setenv("UCX_TLS", "tcp")


@pytest.fixture
def devices(monkeypatch, tmp_path):
    """Stands in for the kernel's list of RDMA devices."""

    def add(name, state):
        port = tmp_path / name / "ports" / "1"
        port.mkdir(parents=True)
        (port / "state").write_text(state)

    monkeypatch.setattr(ucx, "_DEVICES", tmp_path)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    return add


@pytest.mark.parametrize("ucx_transports", ["all", "tcp"])
def test_scattered_blocks_arrive_over_ucx(new_agent, new_lender_process, monkeypatch, ucx_transports):
    monkeypatch.setenv("UCX_TLS", ucx_transports)
    monkeypatch.setattr(ucx, "_SLICE_BYTES", 3 << 18)
    lender = new_lender_process(["ucx", "tcp"], **SHAPE)
    agent, pool = new_agent(["ucx", "tcp"], **SHAPE)
    source, target = np.random.default_rng(0).permuted([range(32)] * 2, axis=1)
    assert agent.read(lender.card, KEY, source, target).result(20).path == "ucx"
    assert wrong_blocks(pool, source, target) == []


def test_an_aborted_ucx_read_writes_nothing_when_the_lender_wakes(
    new_agent, new_lender_process, over_sockets, monkeypatch
):
    lender = new_lender_process(["ucx"])
    agent, pool = new_agent(["ucx"])
    agent.connect(lender.card).result(20)
    lender.freeze()
    # One small block, since UCX aborts a lender that sends a second piece to a closed socket.
    with monkeypatch.context() as patch:
        patch.setattr(ucx, "STALL_S", 0.3)
        assert "ucx: no progress" in str(agent.read(lender.card, KEY, [1], [1]).exception(20))
    lender.thaw()
    assert eventually(lambda: not agent.read(lender.card, KEY, [20], [20]).exception(20))
    assert wrong_blocks(pool, [20], [20]) == []
    assert not pool.array[:16].any()


def test_a_lender_killed_during_a_ucx_read_fails_it(new_agent, new_lender_process, over_sockets):
    lender = new_lender_process(["ucx"], **SHAPE)
    agent, _ = new_agent(["ucx"], **SHAPE)
    agent.connect(lender.card).result(20)
    lender.freeze()
    read = agent.read(lender.card, KEY, range(16), range(16))
    assert eventually(read.running)
    lender.kill()
    assert "ucx: " in str(read.exception(20))
    assert "no progress" not in str(read.exception())


def test_a_process_that_used_ucx_exits_cleanly(new_agent, new_lender_process):
    lender = new_lender_process(["ucx"])
    new_agent(["ucx"])[0].read(lender.card, KEY, [0], [0]).result(20)
    lender.process.stdin.close()
    assert lender.process.wait(20) == 0


def test_idle_ucx_workers_sleep(new_agent):
    lender, _ = new_agent(["ucx"])
    new_agent(["ucx"])[0].connect(lender.card).result(20)
    used_s = time.process_time()
    time.sleep(0.4)
    assert time.process_time() - used_s < 0.1


def test_ucx_keys_are_not_given_without_the_token(new_agent):
    with pytest.raises(TransferError, match="different tokens"):
        new_agent(["ucx"], token="another")[0].connect(new_agent(["ucx"])[0].card).result(20)


def test_ucx_is_not_used_unless_named(new_agent):
    assert b"ucx" not in new_agent(None)[0].card


def test_rdma_is_refused_without_an_active_device(new_pool, devices):
    devices("mlx5_0", "1: DOWN\n")
    with pytest.raises(TransferError, match="rdma: this machine has no active RDMA device"):
        Agent(new_pool(), token=TOKEN, protocols=["rdma"])


@pytest.mark.parametrize(
    ("wanted", "ending"), [("all", "on a, b"), ("b:1,eth0", "on b"), ("^b:1", "on a"), ("lo", "RDMA device (a, b)")]
)
def test_rdma_devices_follow_the_users_choice(devices, monkeypatch, wanted, ending):
    devices("a", "4: ACTIVE\n")
    devices("b", "4: ACTIVE\n")
    monkeypatch.setenv("UCX_NET_DEVICES", wanted)
    assert describe_environment()["rdma"].endswith(ending)


def test_ucx_on_other_means_is_never_called_rdma(new_agent, devices):
    devices("unusable0", "4: ACTIVE\n")
    lender, _ = new_agent(["rdma", "tcp"])
    assert new_agent(["rdma", "tcp"])[0].connect(lender.card).result(20) == "tcp"
