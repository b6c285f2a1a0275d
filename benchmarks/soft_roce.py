"""Checks the rdma path between the soft-RoCE devices rxe0 and rxe1. soft_roce.sh runs this in its guest."""

import logging
import os
import subprocess
import time
from pathlib import Path

import numpy as np

from kvtransfer import PROBE_BLOCKS, Agent, HostPool, describe_environment
from tests.kvtransfer.rig import KEY, TOKEN, LenderProcess, eventually, wrong_blocks

# A read is small enough that an emulated CPU on a busy host is not mistaken for a stall.
BLOCKS = 32
BLOCK_BYTES = 64 << 10
LARGEST_PACKET_BYTES = 4096
HOLD_S = 8


def packets_received() -> int:
    time.sleep(0.1)  # The kernel caches these counters briefly.
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts").read_text())


def bytes_on_wire() -> int:
    return int(Path("/sys/class/net/borrower/statistics/rx_bytes").read_text())


def expect(holds: object, claim: str) -> None:
    print("ok    " if holds else "FAILED", claim, flush=True)
    if not holds:
        raise SystemExit(1)


def check(agent: Agent, pool: HostPool, lender: LenderProcess) -> None:
    source, target = np.random.default_rng(0).permuted([range(BLOCKS)] * 2, axis=1)

    def path_of_read() -> str:
        pool.array[:BLOCKS] = 0
        path = agent.read(lender.card, KEY, source, target).result().path
        if wrong := wrong_blocks(pool, source, target):
            raise SystemExit(f"blocks {wrong} arrived changed over {path}")
        return path

    before = packets_received()
    expect(path_of_read() == "rdma", f"{BLOCKS} scattered blocks arrive intact over rdma")
    packets = packets_received() - before
    expect(packets >= BLOCKS * BLOCK_BYTES // LARGEST_PACKET_BYTES, f"the device carried them, in {packets} packets")

    lender.freeze()
    expect(path_of_read() == "rdma", "reads are one-sided: they work while the lender is stopped")
    lender.thaw()

    # The lender's answers are held on the wire until after the read has been given up and done over TCP.
    subprocess.run(["tc", "qdisc", "add", "dev", "lender", "root", "netem", "delay", f"{HOLD_S}s"], check=True)
    expect(path_of_read() == "tcp", "a read that stalls on rdma is completed over tcp")
    subprocess.run(["tc", "qdisc", "change", "dev", "lender", "root", "netem", "delay", "0s"], check=True)
    pool.array[:BLOCKS] = 0
    before = bytes_on_wire()
    time.sleep(HOLD_S)
    late = bytes_on_wire() - before
    expect(late > BLOCK_BYTES and not pool.array[:BLOCKS].any(), f"{late} bytes come late, and none reaches the pool")
    expect(eventually(lambda: path_of_read() == "rdma", 60), "reads return to rdma once it has healed")

    lender.kill()
    expect(agent.read(lender.card, KEY, source, target).exception(), "a killed lender's read fails")


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="log    %(message)s")
    print("rdma:", describe_environment()["rdma"], flush=True)
    os.environ["UCX_NET_DEVICES"] = "rxe1:1"
    lender = LenderProcess("host", BLOCKS + PROBE_BLOCKS, BLOCK_BYTES, ["rdma", "tcp"])
    os.environ["UCX_NET_DEVICES"] = "rxe0:1"
    pool = HostPool(BLOCKS + PROBE_BLOCKS, BLOCK_BYTES)
    try:
        with Agent(pool, token=TOKEN, protocols=["rdma", "tcp"]) as agent:
            check(agent, pool, lender)
    finally:
        lender.kill()


if __name__ == "__main__":
    main()
