"""The four standard loads over HTTP against one mixed node, with random weights.

    python -m benchmarks.standard_loads [--shape qwen3-30b-a3b] [--loads single step64] [flags of pdctl serve]

Run `pdctl warmup` first, or this twice, for the start-up time with compiled kernels.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import uvloop

from benchmarks.shapes import SHAPES, write_shape
from pdbench.client import Target, drive
from pdbench.load import synthetic
from pdbench.summary import Summary, summarize
from tests.support.cluster import up

Run = Callable[[int, int, int], Summary]  # from the number of requests, and the tokens in and out of each
LOADS: dict[str, tuple[str, Callable[[Run], float]]] = {
    "single": ("output tok/s", lambda run: run(1, 128, 512).output_tokens_per_s),
    "prefill": ("input tok/s", lambda run: run(16, 4096, 1).input_tokens_per_s),
    "step64": ("ms", lambda run: (run(64, 1024, 257).duration_s - run(64, 1024, 1).duration_s) / 256 * 1000),
    "batch": ("output tok/s", lambda run: run(256, 1024, 256).output_tokens_per_s),
}


def send(url: str, vocab_size: int, count: int, input_len: int, output_len: int) -> Summary:
    requests = synthetic(count, input_len, output_len, vocab_size=vocab_size, seed=random.getrandbits(32))
    summary = summarize(uvloop.run(drive(Target(url), requests)))
    if summary.failed:
        raise SystemExit(f"{summary.failed} requests failed")
    return summary


def measure(run: Run, names: list[str], repeats: int) -> None:
    run(8, 1024, 8)
    for name in names:
        unit, load = LOADS[name]
        figures = [load(run) for _ in range(repeats)]
        spread = f"(from {min(figures):,.1f} to {max(figures):,.1f})"
        print(f"{f'{name}, {unit}':24}{statistics.median(figures):12,.1f}   {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model, began = write_shape(options.shape, folder), time.monotonic()
        with up(folder, model, "--load-format=dummy", *flags, command="serve", timeout_s=1200) as cluster:
            node = cluster.node("mixed")
            print(f"{options.shape} with random weights, {node['backend']} on {', '.join(node['gpus']) or 'the CPU'}")
            print(f"{'ready after, s':24}{time.monotonic() - began:12.1f}")
            print(f"{'KV pool, GB':24}{node['kv_pool_bytes'] / 1e9:12.1f}")
            measure(partial(send, cluster.url, SHAPES[options.shape]["vocab_size"]), options.loads, options.repeats)


if __name__ == "__main__":
    main()
