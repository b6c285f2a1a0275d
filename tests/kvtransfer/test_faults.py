"""Lenders that freeze, die or leave, and paths that fail and heal."""

import logging
import threading
import time
from pathlib import Path

import pytest

from kvtransfer import TransferError, peer, route, transports
from kvtransfer.transports.base import Link
from kvtransfer.transports.shm import ShmTransport
from kvtransfer.transports.tcp import TcpTransport
from tests.kvtransfer.rig import KEY, eventually, wrong_blocks


def borrowed_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum("kvtransfer-pool" in line and " r--s " in line for line in lines)


@pytest.fixture
def faulty(monkeypatch):
    """Registers a transport ahead of TCP whose reads first call `fault`, and move nothing if that returns True."""

    class FaultyLink(Link):
        def __init__(self, sound):
            super().__init__(sound.channel)
            self.sound = sound

        def read(self, *arguments):
            return 0.0 if Faulty.fault() else self.sound.read(*arguments)

    class Faulty(ShmTransport):
        path = protocol = "faulty"
        fault = staticmethod(lambda: False)

        def open(self, channel, lender):
            return FaultyLink(super().open(channel, lender))

    monkeypatch.setattr(transports, "TRANSPORTS", [Faulty, TcpTransport])
    monkeypatch.setattr(route, "FIRST_BAN_S", 0.05)
    return Faulty


def fail():
    raise OSError("the cable is out")


def test_a_frozen_lender_fails_its_own_reads_and_writes_nothing_when_it_wakes(new_agent, new_lender_process):
    frozen = new_lender_process(["tcp"])
    healthy, _ = new_agent(["tcp"], lends=True)
    agent, pool = new_agent()
    agent.connect(frozen.card).result(10)
    frozen.freeze()
    reads = [agent.read(frozen.card, KEY, [block], [block]) for block in range(20)]
    assert reads.pop().cancel()
    agent.read(healthy.card, KEY, [30], [30]).result(10)
    assert not reads[0].done()
    assert "no progress" in str(reads[0].exception(10))
    assert all("no progress" in str(read.exception(2)) for read in reads)  # one timeout serves the whole queue

    frozen.thaw()
    assert eventually(lambda: not agent.read(frozen.card, KEY, [25], [25]).exception(10))
    assert wrong_blocks(pool, [25, 30], [25, 30]) == []
    assert not pool.array[:20].any()


def test_a_frozen_lender_is_still_read_through_a_mapping_but_cannot_be_connected_to(new_agent, new_lender_process):
    lender = new_lender_process()
    connected, pool = new_agent()
    connected.connect(lender.card).result(10)
    lender.freeze()
    late = new_agent()[0].connect(lender.card)
    connected.read(lender.card, KEY, [1], [2]).result(10)
    assert wrong_blocks(pool, [1], [2]) == []
    assert "shm: no progress for 3 s; tcp: no progress for 1 s" in str(late.exception(10))


def test_a_mapping_survives_its_owner_in_mid_read_and_is_then_let_go(new_agent, new_lender_process, monkeypatch):
    lender = new_lender_process()
    agent, pool = new_agent()
    before = borrowed_mappings()
    agent.connect(lender.card).result(10)
    assert borrowed_mappings() == before + 1

    copy_rows = transports.shm.copy_rows
    monkeypatch.setattr(transports.shm, "copy_rows", lambda *arguments: (lender.kill(), copy_rows(*arguments)))
    assert agent.read(lender.card, KEY, range(32), range(32)).result(10).path == "shm"
    assert wrong_blocks(pool, range(32), range(32)) == []
    assert eventually(lambda: borrowed_mappings() == before)
    assert "not running on this machine" in str(agent.read(lender.card, KEY, [0], [0]).exception(10))


def test_a_lender_killed_during_a_tcp_read_fails_it(new_agent, new_lender_process):
    lender = new_lender_process(["tcp"])
    agent, _ = new_agent()
    agent.connect(lender.card).result(10)
    lender.freeze()
    read = agent.read(lender.card, KEY, [0], [0])
    assert eventually(read.running)
    lender.kill()
    with pytest.raises(TransferError, match=r"tcp: (Connection|the peer closed)"):
        read.result(10)


def test_an_idle_link_is_dropped_and_made_again_on_demand(new_agent, monkeypatch):
    monkeypatch.setattr(peer, "IDLE_S", 0.05)
    lender, _ = new_agent(lends=True)
    agent, pool = new_agent()
    mappings, threads = borrowed_mappings(), set(threading.enumerate())
    agent.connect(lender.card).result(10)
    assert eventually(lambda: borrowed_mappings() == mappings and set(threading.enumerate()) <= threads)
    agent.read(lender.card, KEY, [1], [2]).result(10)
    assert wrong_blocks(pool, [1], [2]) == []


def test_closing_waits_for_the_read_in_flight_and_fails_the_rest(new_agent):
    lender, lent = new_agent(["tcp"], lends=True, kind="plain")
    agent, _ = new_agent()
    agent.connect(lender.card).result(10)
    lent.gate.clear()
    in_flight, queued = agent.read(lender.card, KEY, [0], [0]), agent.read(lender.card, KEY, [1], [1])
    assert lent.held.wait(10)
    threading.Timer(0.2, lent.gate.set).start()
    agent.close()
    assert in_flight.result(0).size_bytes == 4096
    assert "closed" in str(queued.exception(0))


def test_a_path_that_moves_wrong_bytes_is_passed_over(new_agent, faulty, caplog):
    caplog.set_level(logging.INFO, "kvtransfer")
    faulty.fault = lambda: True
    assert new_agent(None)[0].connect(new_agent(None)[0].card).result(10) == "tcp"
    assert "faulty: the probe's bytes arrived changed" in caplog.text


def test_a_failing_path_gives_way_within_the_read_and_returns_once_healed(new_agent, faulty):
    lender, _ = new_agent(None, lends=True)
    agent, pool = new_agent(None)
    assert agent.connect(lender.card).result(10) == "faulty"
    faulty.fault = fail
    assert agent.read(lender.card, KEY, [1], [2]).result(10).path == "tcp"
    assert wrong_blocks(pool, [1], [2]) == []
    faulty.fault = lambda: False
    assert eventually(lambda: agent.read(lender.card, KEY, [1], [2]).result(10).path == "faulty")


def test_a_probe_that_hangs_delays_neither_its_own_lender_nor_another(new_agent, faulty, cleanup):
    lender, _ = new_agent(None, lends=True)
    other, _ = new_agent(["tcp"], lends=True)
    agent, _ = new_agent(None)
    faulty.fault = fail
    assert agent.connect(lender.card).result(10) == "tcp"
    hanging, release = threading.Event(), threading.Event()
    cleanup.callback(release.set)
    faulty.fault = lambda: (hanging.set(), release.wait(30), fail())
    time.sleep(route.FIRST_BAN_S)
    agent.connect(lender.card)
    assert hanging.wait(10)
    assert agent.read(lender.card, KEY, [1], [1]).result(10).path == "tcp"
    assert agent.read(other.card, KEY, [2], [2]).result(10).path == "tcp"
