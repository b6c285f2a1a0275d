"""Pools with known contents, and a lender in a process of its own: `python -m tests.kvtransfer.rig SETTINGS`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from kvtransfer import PROBE_BLOCKS, Agent, HostPool, Pool

TOKEN = "the tests' token"
KEY = b"loan"
ROOT = Path(__file__).parents[2]


class PlainPool(Pool):
    """A user's pool, with only `read` and `write`. Clearing `gate` holds its reads, as a hung device would."""

    def __init__(self, num_blocks, block_bytes):
        self.num_blocks, self.block_bytes = num_blocks, block_bytes
        self._rows = np.zeros((num_blocks, block_bytes), np.uint8)
        self.gate, self.held = threading.Event(), threading.Event()
        self.gate.set()

    def read(self, blocks, out):
        if not self.gate.is_set():
            self.held.set()
            self.gate.wait(20)
        out[:] = self._rows[list(blocks)].tobytes()

    def write(self, blocks, data):
        self._rows[list(blocks)] = np.frombuffer(data, np.uint8).reshape(len(blocks), -1)


def make_pool(kind, num_blocks, block_bytes):
    if kind == "cuda":
        from kvtransfer.cuda import CudaPool

        return CudaPool(num_blocks, block_bytes, 0)
    return {"host": HostPool, "plain": PlainPool}[kind](num_blocks, block_bytes)


def contents(block, block_bytes):
    """What a lender holds in this block."""
    return np.random.default_rng(block).bytes(block_bytes)


def fill(pool, blocks):
    for block in blocks:
        pool.write([block], memoryview(contents(block, pool.block_bytes)))


def block_of(pool, block):
    out = bytearray(pool.block_bytes)
    pool.read([block], memoryview(out))
    return bytes(out)


def wrong_blocks(pool, source, target):
    """The target blocks that do not hold what the lender has in their source blocks."""
    pairs = zip(source, target, strict=True)
    return [to for origin, to in pairs if block_of(pool, to) != contents(origin, pool.block_bytes)]


def lend(agent, pool, blocks=None):
    blocks = range(pool.num_blocks - PROBE_BLOCKS) if blocks is None else blocks
    fill(pool, blocks)
    agent.grant(KEY, blocks)


def eventually(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


class LenderProcess:
    """Lends `blocks` (by default all) under KEY until its input closes."""

    def __init__(self, kind, num_blocks, block_bytes, protocols, blocks=None):
        settings = json.dumps([kind, num_blocks, block_bytes, protocols, blocks])
        command = [sys.executable, "-m", "tests.kvtransfer.rig", settings]
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._card = None

    @property
    def card(self):
        if not self._card:
            self._card = next((line.strip() for line in self.process.stdout if line.startswith(b"{")), None)
        assert self._card, f"the lender ended with status {self.process.wait()}; see its captured stderr"
        return self._card

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


def main():
    kind, num_blocks, block_bytes, protocols, blocks = json.loads(sys.argv[1])
    pool = make_pool(kind, num_blocks, block_bytes)
    with Agent(pool, token=TOKEN, protocols=protocols) as agent:
        lend(agent, pool, blocks)
        print(agent.card.decode(), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
