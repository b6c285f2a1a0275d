"""What one client can do to the others, with a router in front of `sim` nodes: no model runs.

    python -m benchmarks.isolation [requests] [flood] [--long] [--only WORD]

`requests` sends each of `benchmarks.hostile_requests` alone to a router whose data is capped at 1 GiB, and gives the
longest hold on its event loop in CPU time. `flood` gives what one key's flood adds to another key's first token, on
nodes with the H100 profile's step times. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import json
import mmap
import multiprocessing
import re
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec
import psutil
import uvloop

from benchmarks.hostile_requests import CHAT, COMPLETIONS, CONTEXT, Case, chat, letters, past_limits, within_limits
from benchmarks.router import TEMPLATE
from benchmarks.shapes import random_prompt, write_shape
from pdserve.common.profile import format_profile, read_profile
from pdserve.common.runtime.process import raise_open_file_limit
from tests.support.cluster import up

MEMORY_CAP_BYTES = 2**30
MAX_HOLD_S = 0.1
MAX_REFUSAL_S = 3.0
MAX_ADDED_S = 1.0


def send(port: int, case: Case, body: bytes) -> tuple[int, bytes, int]:
    """Returns the status, the answer's first bytes, and its size."""
    head = f"POST {case.route} HTTP/1.1\r\ncontent-length: {len(body)}\r\nconnection: close\r\n".encode()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        with contextlib.suppress(ConnectionError):  # A refusal does not wait for the end of the request.
            connection.sendall(head + case.headers + b"\r\n" + body)
        first = connection.recv(4096)
        time.sleep(case.stall_s)
        size_bytes = len(first)
        last = first
        with contextlib.suppress(ConnectionResetError):
            while not case.leaves and (more := connection.recv(2**20)):
                size_bytes += len(more)
                first += more[: max(0, 4096 - len(first))]
                last = last[-500:] + more[-500:]
    has_failed_late = first.startswith(b"HTTP/1.1 200") and b'{"error":{"message"' in last
    status = 500 if has_failed_late else int(first.split()[1])
    return status, first, size_bytes


def peak_memory_mb(pid: int) -> float:
    """Returns the process's peak of resident memory since the last call."""
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_kb * 1024 / 1e6


def watch_loop(folder: Path) -> tuple[memoryview, dict[str, str]]:
    """Returns one double with the longest hold on a router's event loop, and the environment that makes it so."""
    watch = folder / "longest-hold"
    watch.write_bytes(bytes(8))
    with watch.open("r+b") as file:
        longest_s = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")
    return longest_s, {"PYTHONPATH": str(Path(__file__).with_name("loop_watch")), "LOOP_WATCH": str(watch)}


def requests(folder: Path, options: argparse.Namespace) -> bool:
    profile = msgspec.structs.replace(
        read_profile(),
        curve_tokens=[1, 2],
        curve_s=[0.008, 0.008],
        key_s=0.0,
        pair_s=0.0,
        sequence_s=0.0,
        kv_tokens=9_000_000,
        max_model_len=CONTEXT,
        max_step_tokens=2**14,
    )
    (folder / "profile.json").write_bytes(format_profile(profile))
    longest_s, env = watch_loop(folder)
    model = write_shape("qwen3-8b", folder, max_position_embeddings=CONTEXT)
    flags = [f"--model={model}", "--backend=sim", f"--sim-profile={folder / 'profile.json'}", "--max-num-seqs=1024"]
    is_met = True
    with up(folder, *flags, f"--chat-template={TEMPLATE}", env=env) as router:
        process = psutil.Process(router.process.popen.pid)
        process.rlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
        answer = b""
        print(f"{'':30} status  hold ms  peak MB  answer MB  seconds")
        for case in (*within_limits(), *past_limits()):
            if (case.is_long and not options.long) or options.only not in case.name:
                continue
            body = case.body
            if case.follows:
                body = {**body, "previous_response_id": re.search(rb"resp_\w+", answer)[0].decode()}
            body = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
            peak_memory_mb(process.pid)
            longest_s[0] = 0.0
            began = time.monotonic()
            status, answer, size_bytes = send(urlsplit(router.url).port, case, body)
            took_s = time.monotonic() - began
            router.settled()
            is_right = status == case.status and (status == 200 or took_s <= MAX_REFUSAL_S)
            is_right &= longest_s[0] <= MAX_HOLD_S
            is_met &= is_right
            figures = f"{1000 * longest_s[0]:8.0f} {peak_memory_mb(process.pid):8.0f} {size_bytes / 1e6:10.1f}"
            print(f"{case.name:30} {status:6} {figures} {took_s:8.1f}{'' if is_right else '  MISSED'}", flush=True)
            if status != case.status:
                print(answer[:600].decode(errors="replace"))
        if "unreachable" in router.process.log or "Traceback" in router.process.log:
            print(router.process.log[-3000:])
            is_met = False
    return is_met


class Flood(NamedTuple):
    concurrency: int
    route: str
    make_body: Callable[[], dict]


def floods() -> dict[str, Flood]:
    long_text = letters(400_000)

    def prompt_of(tokens: int, max_tokens: int) -> dict:
        return {"prompt": random_prompt(tokens), "max_tokens": max_tokens, "ignore_eos": True}

    return {
        "n=1024": Flood(4, CHAT, lambda: chat(n=1024, max_tokens=600)),
        "long answers": Flood(1200, CHAT, lambda: chat(letters(100), max_tokens=4000, stream=True, priority=-(2**63))),
        "long prompts": Flood(400, COMPLETIONS, lambda: prompt_of(4000, max_tokens=2000)),
        "longest prompts": Flood(40, COMPLETIONS, lambda: prompt_of(32_000, max_tokens=2000)),
        "tokenizing": Flood(16, "/tokenize", lambda: {"prompt": long_text}),
    }


async def first_token_s(http: aiohttp.ClientSession, prompt_tokens: int) -> float:
    body = {"prompt": letters(prompt_tokens), "max_tokens": 4, "stream": True}
    began = time.monotonic()
    async with http.post(COMPLETIONS, json=body, headers={"authorization": "Bearer other"}) as response:
        response.raise_for_status()
        await response.content.readuntil(b"data: {")
        waited_s = time.monotonic() - began
        await response.read()
    return waited_s


async def keep_asking(http: aiohttp.ClientSession, route: str, make_body) -> None:
    while True:
        async with http.post(route, json=make_body(), headers={"authorization": "Bearer flood"}) as response:
            async for _ in response.content.iter_any():
                pass
        if response.status == 429:
            await asyncio.sleep(1)
        else:
            response.raise_for_status()


def flood_until_killed(url: str, name: str) -> None:
    count, route, make_body = floods()[name]

    async def run() -> None:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as http:
            await asyncio.gather(*(keep_asking(http, route, make_body) for _ in range(count)))

    uvloop.run(run())


async def measure_floods(router, layout: str, only: str) -> bool:
    is_met = True
    async with aiohttp.ClientSession(router.url) as http:
        alone_s = {tokens: min([await first_token_s(http, tokens) for _ in range(3)]) for tokens in (4, 2000)}
        for name in [name for name in floods() if only in name]:
            # The flood has a process of its own, or its streams would delay this client's reading of its first token.
            flooding = multiprocessing.get_context("spawn").Process(target=flood_until_killed, args=(router.url, name))
            flooding.start()
            try:
                await asyncio.sleep(8)
                added_s = [await first_token_s(http, tokens) - alone_s[tokens] for _ in range(8) for tokens in alone_s]
                is_met &= flooding.is_alive() and max(added_s) <= MAX_ADDED_S
            finally:
                flooding.kill()
            median_s = statistics.median(added_s)
            print(f"{layout}, {name}: adds {median_s:.2f} s at the median, {max(added_s):.2f} s at most", flush=True)
            await asyncio.to_thread(router.settled)
    return is_met


def flood(folder: Path, options: argparse.Namespace) -> bool:
    (folder / "keys.yaml").write_text("version: 1\nkeys: [{key: flood}, {key: other}]")
    flags = [f"--model={write_shape('qwen3-8b', folder)}", "--backend=sim", f"--chat-template={TEMPLATE}"]
    flags.append(f"--api-keys-file={folder / 'keys.yaml'}")
    is_met = True
    layouts = {
        "one mixed node": ["--prefill=0", "--decode=0", "--mixed=1"],
        "prefill and decode": ["--prefill=1", "--decode=1", "--mixed=0"],
    }
    for layout, roles in layouts.items():
        with up(folder, *flags, *roles) as router:
            is_met &= uvloop.run(measure_floods(router, layout, options.only))
    return is_met


def main() -> None:
    parts = {part.__name__: part for part in (requests, flood)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Default: {' '.join(parts)}")
    parser.add_argument("--long", action="store_true", help="Also the request that takes many minutes.")
    parser.add_argument("--only", default="", help="Only the cases with this in their names.")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    raise_open_file_limit()
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in options.parts or parts if not parts[name](Path(folder), options)]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
