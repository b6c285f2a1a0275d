"""The router's own costs, in front of a node with the `sim` backend: no model runs.

    python -m benchmarks.router [chunks] [latency] [memory] [workers] [--minutes 10]
    python -m benchmarks.router against --checkout FOLDER

It exits with 1 if a target is missed. Rates are per CPU second of the server's process, and rivals take turns, so that
other load on the machine matters little.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import resource
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import psutil
import uvloop

from benchmarks.shapes import random_prompt, write_shape
from pdserve.common.profile import format_profile, read_profile
from pdserve.common.settings import ClusterSettings
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.channels import Credentials
from pdserve.common.wire.tokens import pack_tokens
from tests.support.cluster import up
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
def simulated(folder: Path, step_s: float, *flags: str, **options):
    """`pdctl serve`, with a node whose every step takes `step_s`."""
    flat = dict.fromkeys(("key_s", "pair_s", "sequence_s"), 0.0)
    curve = {"curve_tokens": [1, 2], "curve_s": [step_s, step_s], "kv_tokens": 1_500_000, "max_step_tokens": 2**17}
    (folder / "profile.json").write_bytes(format_profile(msgspec.structs.replace(read_profile(), **flat, **curve)))
    flags += ("--backend=sim", f"--sim-profile={folder / 'profile.json'}", "--max-num-seqs=4096", "--max-waiting=4096")
    flags += (f"--chat-template={TEMPLATE}", f"--cluster-token={TOKEN}")
    with up(folder, write_shape("qwen3-8b", folder), *flags, command="serve", **options) as router:
        router.port, router.first = urlsplit(router.url).port, psutil.Process(router.process.popen.pid)
        yield router


async def stream_round(port: int, processes: list[psutil.Process]) -> tuple[int, list[float], bytes]:
    """The chunks of STREAMS chats in one round, the CPU seconds of each process meanwhile, and a sample chunk."""
    clients = await asyncio.gather(*(connect(port) for _ in range(STREAMS)))
    for client in clients:
        client.chat(32, 4000)
    while not all(client.chunks for client in clients):
        await asyncio.sleep(0.1)
    chunks_before = sum(client.chunks for client in clients)
    before_s = list(map(cpu_s, processes))
    await asyncio.sleep(ROUND_S)
    spent_s = [cpu_s(process) - before for process, before in zip(processes, before_s, strict=True)]
    count = sum(client.chunks for client in clients) - chunks_before
    for client in clients:
        client.transport.close()
    return count, spent_s, b"data: " + clients[0].last.split(b"data: ")[1].partition(b"\r\n")[0]


@contextlib.contextmanager
def bare(chunk: bytes, step_s: float):
    with socket.create_server(("127.0.0.1", 0), backlog=STREAMS) as listener:
        command = [sys.executable, "-P", "-c", BARE, listener.fileno(), chunk.decode(), step_s]
        process = start_child(command, pass_fds=[listener.fileno()])
        try:
            yield listener.getsockname()[1], psutil.Process(process.pid)
        finally:
            process.kill()


async def chunks(folder: Path, _: argparse.Namespace) -> bool:
    """The target is held against a bare handler with the node's steps, which like the router sends a packet for each
    chunk. With no steps it outruns the client, and the kernel then puts several chunks in a packet."""
    with simulated(folder, STEP_S) as router:
        *_, sample = await stream_round(router.port, [])
        with bare(sample, STEP_S) as stepping, bare(sample, 0) as flat_out:
            rates = {server: [] for server in ((router.port, router.first), stepping, flat_out)}
            # A client on the server's core would interrupt it at every other chunk.
            *rest, own = cores = sorted(os.sched_getaffinity(0))
            for process in (psutil.Process(), *router.first.children(recursive=True)):
                pin(process, rest)
            for _ in range(ROUNDS):
                for (port, process), found in rates.items():
                    pin(process, [own])
                    count, (spent_s,), _ = await stream_round(port, [process])
                    found.append(count / spent_s)
            pin(psutil.Process(), cores)
    ours, theirs, most = map(statistics.median, rates.values())
    print(f"chunks: {ours:,.0f} a CPU second, against {theirs:,.0f} of bare ASGI: {ours / theirs:.2f}; target 0.5")
    print(f"chunks: bare ASGI with no steps sends {most:,.0f}: {ours / most:.2f}")
    return ours / theirs >= 0.5


async def latency(folder: Path, _: argparse.Namespace) -> bool:
    """A one-token chat over HTTP, against the same tokens sent straight to the node over gRPC."""
    with simulated(folder, 0.001) as router:
        node = router.node("mixed")
        client = await connect(router.port)
        channel = Credentials(ClusterSettings(), TOKEN).connect(node["id"], node["address"])
        call = channel.call("Generate")

        async def direct(attempt: int) -> None:
            start = pb.Start(attempt=attempt, tokens=pack_tokens(random_prompt(128)), prompt_len=128, max_len=129)
            await call.write(pb.Orders(starts=[start], receipt=True))
            while not (await call.read()).tokens:
                pass

        times_ms = {direct: [], (lambda _: client.chat(111, 1)): []}  # The template adds 17 tokens.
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


async def against(folder: Path, options: argparse.Namespace) -> bool:
    """This checkout's router and another's, in turns."""
    other = {"PYTHONPATH": str(options.checkout.resolve()), "PYTHONSAFEPATH": "1"}
    # Slow enough that neither router falls behind, since one that does sends several tokens in a chunk.
    step_s = 2 * STEP_S
    with simulated(folder, step_s) as ours, simulated(folder, step_s, env=other) as theirs:
        rates = {ours: [], theirs: []}
        *rest, own = cores = sorted(os.sched_getaffinity(0))
        for process in (psutil.Process(), *ours.first.children(recursive=True), *theirs.first.children(recursive=True)):
            pin(process, rest)
        for _ in range(3 * ROUNDS):
            for router, found in rates.items():
                pin(router.first, [own])
                count, (spent_s,), _ = await stream_round(router.port, [router.first])
                found.append(count / spent_s)
                await asyncio.to_thread(router.settled)
        pin(psutil.Process(), cores)
    our_rate, their_rate = map(statistics.median, rates.values())
    print(f"chunks: {our_rate:,.0f} a CPU second, against {their_rate:,.0f}: {our_rate / their_rate:.3f}; target 0.95")

    # Only a checkout's own code can call its node directly, so each runs its own `latency`.
    added_ms = {Path(__file__).parents[1]: [], options.checkout.resolve(): []}
    for _ in range(ROUNDS):
        for checkout, found in added_ms.items():
            command = [sys.executable, "-m", "benchmarks.router", "latency"]
            env = os.environ | {"PYTHONPATH": str(checkout)}
            run = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True, check=False)
            found.append(float(re.search(r"([\d.]+) more", run.stdout)[1]))
    our_ms, their_ms = map(statistics.median, added_ms.values())
    print(f"latency: {our_ms:.2f} ms added, against {their_ms:.2f}: {our_ms / their_ms:.3f}; target 1.05")
    return our_rate >= 0.95 * their_rate and our_ms <= 1.05 * their_ms


async def memory(folder: Path, options: argparse.Namespace) -> bool:
    """Each stream that ends is replaced at once. A tenth are cut off by their client."""

    minutes = options.minutes

    async def hold() -> None:
        nonlocal ended
        client = await connect(router.port)
        while True:
            tokens = random.randint(10, 90)
            is_cut = random.random() < 0.1
            try:
                async with asyncio.timeout(tokens / 2 if is_cut else None):
                    await client.chat(500, tokens)
            except TimeoutError:
                client.transport.close()
                client = await connect(router.port)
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
                sizes_mb.append(router.first.memory_info().rss / 1e6)
                own_mb.append(own_memory_mb(router.first.pid))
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
    """Tokenizing short prompts, which needs no node and so leaves the cores to the router; and streams' spread."""
    rates = []
    for count in (1, 2):
        with simulated(folder, 0.03, f"--workers={count}") as router:
            others = [router.process.expect(r"worker 2 is serving, as process (\d+)")[1]] if count > 1 else []
            processes = [router.first, *(psutil.Process(int(pid)) for pid in others)]
            began = time.monotonic()
            before_s = sum(map(cpu_s, processes))
            body = {"prompt": text(900)}

            async def tokenize(port: int = router.port, until: float = began + 3, body: dict = body) -> int:
                client = await connect(port)
                done = 0
                while time.monotonic() < until:
                    await client.post("/tokenize", body)
                    done += 1
                return done

            rates.append(sum(await asyncio.gather(*(tokenize() for _ in range(64)))) / (time.monotonic() - began))
            cores = (sum(map(cpu_s, processes)) - before_s) / (time.monotonic() - began)
            _, spent_s, _ = await stream_round(router.port, processes)
            shares = " and ".join(f"{each / sum(spent_s):.0%}" for each in spent_s)
            print(f"workers {count}: {rates[-1]:,.0f} /tokenize a second on {cores:.2f} cores; streams' CPU: {shares}")
    return rates[1] > 1.2 * rates[0]


def main() -> None:
    parts = {part.__name__: part for part in (chunks, latency, memory, workers)}
    usual = list(parts)
    parts["against"] = against
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Default: {' '.join(usual)}")
    parser.add_argument("--minutes", type=float, default=10, help="How long `memory` holds its streams.")
    parser.add_argument("--checkout", type=Path, help="Another commit's files, for `against`.")
    options = parser.parse_args()
    if "against" in options.parts and not options.checkout:
        parser.error("against needs --checkout")
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in options.parts or usual if not uvloop.run(parts[name](Path(folder), options))]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
