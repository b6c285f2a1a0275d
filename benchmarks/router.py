"""The router's own costs, in front of a node with the `sim` backend: no model runs.

    python -m benchmarks.router [chunks] [latency] [memory] [workers] [--minutes 10]
    python -m benchmarks.router against --checkout FOLDER

It exits with 1 if a target is missed. Rates are per CPU second of the server's process, and the servers that are
compared take turns, so that other load on the machine matters little. The checkout for `against` needs its own `.venv`.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import urlsplit

import msgspec
import psutil
import uvloop

from benchmarks.shapes import random_prompt, write_shape
from pdserve.common.profile import format_profile, read_profile
from pdserve.common.prompt import Prompt
from pdserve.common.runtime.process import raise_open_file_limit
from pdserve.common.settings import ClusterSettings
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Credentials
from pdserve.common.wire.prompt import write_prompt
from tests.support import cluster
from tests.support.memory import own_memory_mb
from tests.support.processes import start_child

STREAMS = 256
HELD_STREAMS = 2000
ROUNDS = 5
ROUND_S = 1.5
STEP_S = 0.008
TOKEN = "benchmark"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"

# The same uvicorn with nothing else: it sends one ready-made chunk to each stream, and waits for the next step.
BARE = """
import asyncio, socket, sys, uvicorn
step, message = asyncio.Event(), {"type": "http.response.body", "body": sys.argv[2].encode(), "more_body": True}
step_s, clock = float(sys.argv[3]), []
async def tick():
    while True:
        await asyncio.sleep(step_s)
        step.set()
        step.clear()
async def app(scope, receive, send):
    if step_s and not clock:
        clock.append(asyncio.create_task(tick()))
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    gone = asyncio.ensure_future(receive())
    while not gone.done():
        await send(message)
        await (step.wait() if step_s else asyncio.sleep(0))
config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Round(NamedTuple):
    chunks: int
    cpu_s: list[float]  # for each process that was watched
    sample_chunk: bytes


class Client(asyncio.Protocol):
    """One connection. It parses nothing, so as to leave the cores to the server."""

    chunks = 0

    def data_received(self, data: bytes) -> None:
        self.chunks += data.count(b"data: {")
        self.last = data
        if data.startswith(b"HTTP/") and not data.startswith(b"HTTP/1.1 200"):
            self.ended.set_exception(RuntimeError(data.decode()))
        elif data.endswith((b"0\r\n\r\n", b"}")) and not self.ended.done():
            self.ended.set_result(None)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def post(self, route: str, body: dict) -> asyncio.Future:
        self.ended = asyncio.get_running_loop().create_future()
        data = json.dumps(body).encode()
        self.transport.write(
            b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % (route.encode(), len(data)) + data
        )
        return self.ended

    def chat(self, prompt_tokens: int, max_tokens: int) -> asyncio.Future:
        messages = [{"role": "user", "content": text(prompt_tokens)}]
        body = {"messages": messages, "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
        return self.post("/v1/chat/completions", body)


def text(tokens: int) -> str:
    return "".join(random.choices(string.ascii_lowercase, k=tokens))


async def connect(port: int) -> Client:
    return (await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port))[1]


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def pin(process: psutil.Process, cores: list[int]) -> None:
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


@contextlib.contextmanager
def simulated(folder: Path, step_s: float, *flags: str):
    """Runs `pdctl serve` with a node whose every step takes `step_s`. The endpoint's `server` is its first process."""
    profile = msgspec.structs.replace(
        read_profile(),
        curve_tokens=[1, 2],
        curve_s=[step_s, step_s],
        key_s=0.0,
        pair_s=0.0,
        sequence_s=0.0,
        kv_tokens=1_500_000,
        max_step_tokens=2**17,
    )
    (folder / "profile.json").write_bytes(format_profile(profile))
    flags += ("--backend=sim", f"--sim-profile={folder / 'profile.json'}", "--max-num-seqs=4096", "--max-waiting=4096")
    flags += (f"--chat-template={TEMPLATE}", f"--cluster-token={TOKEN}")
    with cluster.up(folder, write_shape("qwen3-8b", folder), *flags, command="serve") as router:
        router.server = Server(port=urlsplit(router.url).port, process=psutil.Process(router.process.popen.pid))
        yield router


async def stream_round(port: int, processes: list[psutil.Process]) -> Round:
    """Streams STREAMS chats for ROUND_S, and counts their chunks and the CPU time of each process meanwhile."""
    clients = await asyncio.gather(*(connect(port) for _ in range(STREAMS)))
    for client in clients:
        client.chat(prompt_tokens=32, max_tokens=4000)
    while not all(client.chunks for client in clients):
        await asyncio.sleep(0.1)
    chunks_before = sum(client.chunks for client in clients)
    before_s = list(map(cpu_s, processes))
    await asyncio.sleep(ROUND_S)
    spent_s = [cpu_s(process) - before for process, before in zip(processes, before_s, strict=True)]
    count = sum(client.chunks for client in clients) - chunks_before
    for client in clients:
        client.transport.close()
    sample_chunk = b"data: " + clients[0].last.split(b"data: ")[1].partition(b"\r\n")[0]
    return Round(chunks=count, cpu_s=spent_s, sample_chunk=sample_chunk)


async def chunk_rates(servers: list[Server], rounds: int, settle=lambda: None) -> list[float]:
    """Returns each server's median of chunks per CPU second. The servers take turns on a core of their own."""
    cores = sorted(os.sched_getaffinity(0))
    # A client on the server's core would interrupt it at every other chunk.
    *other_cores, server_core = cores
    pin(psutil.Process(), other_cores)
    for server in servers:
        for child in server.process.children(recursive=True):
            pin(child, other_cores)
    rates = {server: [] for server in servers}
    for _ in range(rounds):
        for server in servers:
            pin(server.process, [server_core])
            result = await stream_round(server.port, [server.process])
            rates[server].append(result.chunks / result.cpu_s[0])
            await asyncio.to_thread(settle)
    pin(psutil.Process(), cores)
    return [statistics.median(rates[server]) for server in servers]


@contextlib.contextmanager
def bare(chunk: bytes, step_s: float):
    with socket.create_server(("127.0.0.1", 0), backlog=STREAMS) as listener:
        command = [sys.executable, "-P", "-c", BARE, listener.fileno(), chunk.decode(), step_s]
        process = start_child(command, pass_fds=[listener.fileno()])
        try:
            yield Server(port=listener.getsockname()[1], process=psutil.Process(process.pid))
        finally:
            process.kill()


async def chunks(folder: Path, _: argparse.Namespace) -> bool:
    """Compares the router's rate of chunks with that of a bare ASGI handler.

    The target is held against a handler with the node's steps, which like the router sends a packet for each chunk.
    With no steps the handler outruns the client, and the kernel then puts several chunks in a packet.
    """
    with simulated(folder, STEP_S) as router:
        chunk = (await stream_round(router.server.port, [])).sample_chunk
        with bare(chunk, STEP_S) as stepping, bare(chunk, 0) as unpaced:
            ours, theirs, peak = await chunk_rates([router.server, stepping, unpaced], ROUNDS)
    print(f"chunks: {ours:,.0f} a CPU second, against {theirs:,.0f} of bare ASGI: {ours / theirs:.2f}; target 0.5")
    print(f"chunks: bare ASGI with no steps sends {peak:,.0f}: {ours / peak:.2f}")
    return ours / theirs >= 0.5


async def latency(folder: Path, _: argparse.Namespace) -> bool:
    """A one-token chat over HTTP, against the same tokens sent straight to the node over gRPC."""
    with simulated(folder, 0.001) as router:
        node = router.node("mixed")
        client = await connect(router.server.port)
        channel = Credentials(ClusterSettings(), TOKEN).connect(node["id"], node["address"])
        call = channel.call("Generate")

        async def direct(attempt: int) -> None:
            prompt = write_prompt(Prompt(random_prompt(128)))
            start = pb.Start(attempt=attempt, prompt=prompt, prompt_len=128, max_len=129)
            await call.write(pb.Commands(starts=[start], receipt=True))
            while not (await call.read()).tokens:
                pass

        async def through_router(_attempt: int) -> None:
            await client.chat(prompt_tokens=111, max_tokens=1)  # The template adds 17 tokens.

        times_ms = {direct: [], through_router: []}
        for attempt in range(1, 301):
            for send, found in times_ms.items():
                await asyncio.sleep(0.01)
                began = time.perf_counter()
                await send(attempt)
                found.append((time.perf_counter() - began) * 1000)
        await channel.close()
    alone, routed = map(statistics.median, times_ms.values())
    print(f"latency: {routed:.2f} ms, against {alone:.2f} ms straight to the node: {routed - alone:.2f} more; target 3")
    return routed - alone <= 3


def added_latency_ms(checkout: Path, python: Path) -> float:
    """Runs a checkout's own `latency`, because only its own code can call its node directly."""
    command = [python, "-m", "benchmarks.router", "latency"]
    run = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=False)
    found = re.search(r"(-?[\d.]+) more", run.stdout)
    if not found:
        sys.exit(f"`latency` failed in {checkout}:\n{run.stderr}")
    return float(found[1])


async def against(folder: Path, options: argparse.Namespace) -> bool:
    """Compares this checkout's router with another's, in turns."""
    checkout = options.checkout.resolve()
    programs = checkout / ".venv" / "bin"
    # The steps are slow enough that neither router falls behind, since one that does sends several tokens in a chunk.
    step_s = 2 * STEP_S
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(simulated(folder, step_s))
        with patch.object(cluster, "PDCTL", [programs / "pdctl"]):
            theirs = stack.enter_context(simulated(folder, step_s))

        def settle() -> None:
            ours.settled()
            theirs.settled()

        our_rate, their_rate = await chunk_rates([ours.server, theirs.server], 3 * ROUNDS, settle)
    print(f"chunks: {our_rate:,.0f} a CPU second, against {their_rate:,.0f}: {our_rate / their_rate:.3f}; target 0.95")

    our_times_ms = []
    their_times_ms = []
    for _ in range(ROUNDS):
        our_times_ms.append(added_latency_ms(cluster.ROOT, Path(sys.executable)))
        their_times_ms.append(added_latency_ms(checkout, programs / "python"))
    our_ms = statistics.median(our_times_ms)
    their_ms = statistics.median(their_times_ms)
    print(f"latency: {our_ms:.2f} ms added, against {their_ms:.2f}: {our_ms / their_ms:.3f}; target 1.05")
    return our_rate >= 0.95 * their_rate and our_ms <= 1.05 * their_ms


async def memory(folder: Path, options: argparse.Namespace) -> bool:
    """Each stream that ends is replaced at once. A tenth are cut off by their client."""
    minutes = options.minutes

    async def hold() -> None:
        nonlocal ended
        client = await connect(router.server.port)
        while True:
            tokens = random.randint(10, 90)
            is_cut = random.random() < 0.1
            try:
                async with asyncio.timeout(tokens / 2 if is_cut else None):
                    await client.chat(500, tokens)
            except TimeoutError:
                client.transport.close()
                client = await connect(router.server.port)
            ended += 1

    with simulated(folder, 1.0) as router:
        ended = 0
        sizes_mb = []
        own_mb = []
        counts = []
        async with asyncio.TaskGroup() as group:
            holders = [group.create_task(hold()) for _ in range(HELD_STREAMS)]
            for _ in range(20):
                await asyncio.sleep(minutes * 3)
                sizes_mb.append(router.server.process.memory_info().rss / 1e6)
                own_mb.append(own_memory_mb(router.server.process.pid))
                counts.append(await asyncio.to_thread(router.count, "streams"))
            for holder in holders:
                holder.cancel()
    # The first fifth fills the caches. Two percent is allowed for the allocator's wandering.
    growth = statistics.median(own_mb[-4:]) / statistics.median(own_mb[4:8]) - 1
    print(f"memory: MB, every {minutes * 3:g} s: {' '.join(f'{size:.0f}' for size in sizes_mb)}")
    print(
        f"memory: at most {max(sizes_mb):.0f} MB for {statistics.median(counts):,.0f} streams, {ended:,} of which came "
        f"and went; {growth:+.1%} from the second fifth to the last; target 500 MB and no growth"
    )
    return max(sizes_mb) <= 500 and growth <= 0.02 and statistics.median(counts) >= 0.95 * HELD_STREAMS


async def workers(folder: Path, _: argparse.Namespace) -> bool:
    """Measures /tokenize, which needs no node and so leaves the cores to the router, and how streams spread."""

    async def tokenize(port: int, body: dict, until: float) -> int:
        client = await connect(port)
        done = 0
        while time.monotonic() < until:
            await client.post("/tokenize", body)
            done += 1
        return done

    rates = []
    for count in (1, 2):
        with simulated(folder, 0.03, f"--workers={count}") as router:
            others = [router.process.expect(r"worker 2 is serving, as process (\d+)")[1]] if count > 1 else []
            processes = [router.server.process, *(psutil.Process(int(pid)) for pid in others)]
            began = time.monotonic()
            before_s = sum(map(cpu_s, processes))
            body = {"prompt": text(900)}
            requests = await asyncio.gather(*(tokenize(router.server.port, body, until=began + 3) for _ in range(64)))
            elapsed_s = time.monotonic() - began
            rates.append(sum(requests) / elapsed_s)
            cores = (sum(map(cpu_s, processes)) - before_s) / elapsed_s
            spent_s = (await stream_round(router.server.port, processes)).cpu_s
            shares = " and ".join(f"{process_s / sum(spent_s):.0%}" for process_s in spent_s)
            print(f"workers {count}: {rates[-1]:,.0f} /tokenize a second on {cores:.2f} cores; streams' CPU: {shares}")
    return rates[1] > 1.2 * rates[0]


def main() -> None:
    parts = {part.__name__: part for part in (chunks, latency, memory, workers)}
    default_parts = list(parts)
    parts["against"] = against
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Default: {' '.join(default_parts)}")
    parser.add_argument("--minutes", type=float, default=10, help="How long `memory` holds its streams.")
    parser.add_argument("--checkout", type=Path, help="Another commit's files with their .venv, for `against`.")
    options = parser.parse_args()
    if "against" in options.parts and not (options.checkout and (options.checkout / ".venv/bin/pdctl").exists()):
        parser.error("against needs --checkout, a folder that has .venv/bin/pdctl")
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    raise_open_file_limit()
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in options.parts or default_parts if not uvloop.run(parts[name](Path(folder), options))]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
