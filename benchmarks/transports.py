"""Times each kvtransfer path against the bare mechanism under it, on the same scattered blocks, between two processes.

    python benchmarks/transports.py [--device cuda] [--paths shm tcp ucx]

kvtransfer is timed from the call of `read` to its result. Repeats are interleaved, so that other load hits both alike.
"""

import argparse
import base64
import ctypes
import importlib
import json
import mmap
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvtransfer import PROBE_BLOCKS, Agent, HostPool, SwapSpace
from kvtransfer.transports.nixl import Worker, load_bindings

TOKEN = "benchmark"
KEY = b"loan"
PROTOCOLS = {"cuda_ipc": "ipc", "shm": "ipc", "tcp": "tcp", "ucx": "ucx"}
# The GPU's block of 2,359,296 bytes holds 16 tokens of an 8B model.
DEFAULTS = {
    "cpu": {"paths": ["shm", "tcp", "ucx"], "blocks": 512, "block_bytes": 512 << 10},
    "cuda": {"paths": ["cuda_ipc", "swap", "tcp"], "blocks": 256, "block_bytes": 2_359_296},
}

Move = Callable[[], object]


@dataclass
class Side:
    """One process's pool, and the scattered half of its blocks that is moved. Both processes draw the same lists."""

    pool: Any
    source: list[int]
    target: list[int]

    @classmethod
    def make(cls, settings: argparse.Namespace) -> "Side":
        usable_blocks = 2 * settings.blocks
        if settings.device == "cuda":
            from kvtransfer.cuda import CudaPool

            pool = CudaPool(usable_blocks + PROBE_BLOCKS, settings.block_bytes, device=0)
        else:
            pool = HostPool(usable_blocks + PROBE_BLOCKS, settings.block_bytes)
        generator = np.random.default_rng(0)
        source = generator.permutation(usable_blocks)[: settings.blocks].tolist()
        target = generator.permutation(usable_blocks)[: settings.blocks].tolist()
        return cls(pool=pool, source=source, target=target)

    def expected_bytes(self, block: int) -> memoryview:
        """The bytes that the lender keeps in this block."""
        return np.full(self.pool.block_bytes // 4, block + 1, np.uint32).data.cast("B")

    def check(self, move: Move) -> None:
        """Clears the target blocks, runs the move, and checks what arrived."""
        block = memoryview(bytearray(self.pool.block_bytes))
        for target in self.target:
            self.pool.write([target], block)
        move()
        for source, target in zip(self.source, self.target, strict=True):
            self.pool.read([target], block)
            if block.tobytes() != self.expected_bytes(source).tobytes():
                raise SystemExit(f"block {target} does not hold the lender's block {source}")


def transfer_all(transfer: Callable[[list[memoryview]], int], side: Side, blocks: list[int]) -> None:
    """Calls `transfer`, which sends or receives some bytes, until it has moved all of these blocks."""
    views = [side.pool.array[block].data for block in blocks]
    while views:
        done_bytes = transfer(views[:1024])
        if not done_bytes:
            raise ConnectionError("the other process has gone")
        while views and done_bytes >= len(views[0]):
            done_bytes -= len(views.pop(0))
        if done_bytes:
            views[0] = views[0][done_bytes:]


def lend(settings: argparse.Namespace) -> None:
    side = Side.make(settings)
    for block in side.source:
        side.pool.write([block], side.expected_bytes(block))
    with ExitStack() as stack:
        protocols = [PROTOCOLS[path] for path in settings.paths if path in PROTOCOLS]
        agent = stack.enter_context(Agent(side.pool, token=TOKEN, protocols=protocols or None))
        agent.grant(KEY, side.source)
        offer = {"card": agent.card.decode(), "address": side.pool.region.address}
        if settings.device == "cpu":
            server = socket.create_server(("127.0.0.1", 0))
            threading.Thread(target=serve_bare_tcp, args=(server, side), daemon=True).start()
            offer |= {"port": server.getsockname()[1], "memfd": f"/proc/{os.getpid()}/fd/{side.pool.fileno()}"}
            if "ucx" in settings.paths:
                worker = Worker(side.pool, side.pool.region, {}, lends=True)
                stack.callback(worker.close)
                offer["nixl"] = base64.b64encode(worker.metadata()).decode()
        print(json.dumps(offer), flush=True)
        sys.stdin.read()


def serve_bare_tcp(server: socket.socket, side: Side) -> None:
    connection, _ = server.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while connection.recv(1):
        transfer_all(connection.sendmsg, side, side.source)


def bare_tcp(side: Side, offer: dict[str, Any]) -> Move:
    """`sendmsg` and `recvmsg_into`, straight between the pools."""
    connection = socket.create_connection(("127.0.0.1", offer["port"]))

    def move() -> None:
        connection.sendall(b"?")
        transfer_all(lambda views: connection.recvmsg_into(views, 0, socket.MSG_WAITALL)[0], side, side.target)

    return move


def bare_shm(side: Side, offer: dict[str, Any]) -> Move:
    """One `memmove` for each block."""
    with Path(offer["memfd"]).open("rb") as file:
        lent = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)

    def move() -> None:
        local_address = side.pool.region.address
        lender_address = lent.ctypes.data
        size = side.pool.block_bytes
        for source, target in zip(side.source, side.target, strict=True):
            ctypes.memmove(local_address + target * size, lender_address + source * size, size)

    return move


def bare_ucx(side: Side, offer: dict[str, Any]) -> Move:
    """One NIXL READ, prepared beforehand, with a core spinning on it."""
    nixl = importlib.import_module(load_bindings().__package__)
    agent = nixl.nixl_agent("bare", nixl.nixl_agent_config(enable_prog_thread=False))
    local_address = side.pool.region.address
    lender_address = offer["address"]
    size = side.pool.block_bytes
    agent.register_memory([(local_address, side.pool.num_blocks * size, 0, "")], "DRAM")
    lender = agent.add_remote_agent(base64.b64decode(offer["nixl"]))
    targets = agent.get_xfer_descs([(local_address + block * size, size, 0) for block in side.target], "DRAM")
    sources = agent.get_xfer_descs([(lender_address + block * size, size, 0) for block in side.source], "DRAM")
    read = agent.initialize_xfer("READ", targets, sources, lender)

    def move() -> None:
        state = agent.transfer(read)
        while state == "PROC":
            state = agent.check_xfer_state(read)

    return move


def bare_gpu_copy(side: Side, *, host: str | None = None) -> Move:
    """One contiguous copy of as many bytes: on the GPU, or with pinned memory as its "source" or "target"."""
    import torch

    count = len(side.source)
    ends = {"source": side.pool.tensor[:count], "target": side.pool.tensor[count : 2 * count]}
    if host:
        ends[host] = torch.empty(ends[host].shape, dtype=torch.uint8, pin_memory=True)

    def move() -> None:
        ends["target"].copy_(ends["source"], non_blocking=True)
        torch.cuda.synchronize()

    return move


def compare(name: str, size_bytes: int, repeats: int, ours: Move, bare: Move | None) -> None:
    moves = {"ours": ours}
    if bare:
        moves["bare"] = bare
    rates: dict[str, list[float]] = {label: [] for label in moves}
    for repeat in range(repeats):
        for label in sorted(moves, reverse=repeat % 2 == 1):
            started = time.perf_counter()
            moves[label]()
            rates[label].append(size_bytes / (time.perf_counter() - started) / 1e9)
    line = ""
    for label, measured in rates.items():
        line += f"  {label} {statistics.median(measured):8.2f} (best {max(measured):8.2f})"
    if bare:
        ratios = [our_rate / bare_rate for our_rate, bare_rate in zip(rates["ours"], rates["bare"], strict=True)]
        line += f"  ours/bare {statistics.median(ratios):.2f}"
    print(f"{name:10}{line}", flush=True)


def time_path(path: str, side: Side, offer: dict[str, Any], settings: argparse.Namespace) -> None:
    with Agent(side.pool, token=TOKEN, protocols=[PROTOCOLS[path]]) as agent:
        card = offer["card"].encode()
        transfers = []

        def ours() -> None:
            transfers.append(agent.read(card, KEY, side.source, side.target).result())

        side.check(ours)
        if settings.device == "cpu":
            bare = {"shm": bare_shm, "tcp": bare_tcp, "ucx": bare_ucx}[path](side, offer)
            side.check(bare)
        else:
            bare = bare_gpu_copy(side) if path == "cuda_ipc" else None
        size_bytes = transfers[0].size_bytes
        compare(transfers[0].path, size_bytes, settings.repeats, ours, bare)
        if path == "cuda_ipc":
            kernel_s = statistics.median(transfer.duration_s for transfer in transfers)
            print(f"{'':10}  the kernel alone, by CUDA events: {size_bytes / kernel_s / 1e9:.0f}")


def time_swap(side: Side, repeats: int) -> None:
    swap = SwapSpace(side.pool, 2 * len(side.source))
    size_bytes = len(side.source) * side.pool.block_bytes

    def save() -> None:
        swap.save(side.target, side.source).result()

    def load() -> None:
        swap.load(side.source, side.target).result()

    compare("swap save", size_bytes, repeats, save, bare_gpu_copy(side, host="target"))
    compare("swap load", size_bytes, repeats, load, bare_gpu_copy(side, host="source"))
    swap.close()


def borrow(settings: argparse.Namespace) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], "--lend"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lender:
        side = Side.make(settings)
        offer = json.loads(next(line for line in lender.stdout or () if line.startswith(b"{")))
        print(
            f"GB/s for {settings.blocks} scattered blocks of {settings.block_bytes} bytes, median of {settings.repeats}"
        )
        for path in settings.paths:
            if path == "swap":
                time_swap(side, settings.repeats)
            else:
                time_path(path, side, offer, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--paths", nargs="+", choices=[*PROTOCOLS, "swap"])
    parser.add_argument("--blocks", type=int)
    parser.add_argument("--block-bytes", type=int)
    parser.add_argument("--repeats", type=int, default=41)
    parser.add_argument("--lend", action="store_true", help=argparse.SUPPRESS)
    defaults = DEFAULTS[parser.parse_args().device]
    parser.set_defaults(**defaults)
    settings = parser.parse_args()
    unavailable = set(settings.paths) - {*defaults["paths"], "ucx"}
    if unavailable:
        parser.error(f"--device {settings.device} has no {', '.join(unavailable)}")
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    if settings.lend:
        lend(settings)
    else:
        borrow(settings)


if __name__ == "__main__":
    main()
