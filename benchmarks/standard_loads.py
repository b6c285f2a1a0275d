"""The four standard loads over HTTP against one mixed node, with random weights.

    python -m benchmarks.standard_loads [--shape qwen3-0.6b] [flags of pdctl serve]

Run `pdctl warmup` first, or this twice, for the start-up time with compiled kernels.
"""

import argparse
import random
import statistics
import tempfile
import time

import uvloop

from benchmarks.shapes import SHAPES, VOCAB, write_shape
from pdbench.client import Target, drive
from pdbench.load import synthetic
from pdbench.summary import Summary, summarize
from tests.support.cluster import up

REPEATS = 3


def run(url: str, count: int, input_len: int, output_len: int) -> Summary:
    requests = synthetic(count, input_len, output_len, vocab_size=VOCAB, seed=random.getrandbits(32))
    summary = summarize(uvloop.run(drive(Target(url), requests)))
    if summary.failed:
        raise SystemExit(f"{summary.failed} requests failed")
    return summary


def measure(url: str) -> None:
    loads = {
        "single, output tok/s": lambda: run(url, 1, 128, 512).output_tokens_per_s,
        "prefill, input tok/s": lambda: run(url, 16, 4096, 1).input_tokens_per_s,
        "step64, ms": lambda: (run(url, 64, 1024, 257).duration_s - run(url, 64, 1024, 1).duration_s) / 256 * 1000,
        "batch, output tok/s": lambda: run(url, 256, 1024, 256).output_tokens_per_s,
    }
    run(url, 8, 1024, 8)
    for name, load in loads.items():
        figures = [load() for _ in range(REPEATS)]
        print(f"{name:24}{statistics.median(figures):12,.1f}   (from {min(figures):,.1f} to {max(figures):,.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model, began = write_shape(options.shape, folder), time.monotonic()
        with up(folder, model, "--load-format=dummy", *flags, command="serve", timeout_s=1200) as cluster:
            node = cluster.node("mixed")
            print(f"{options.shape} with random weights, {node['backend']} on {', '.join(node['gpus']) or 'the CPU'}")
            print(f"{'ready after, s':24}{time.monotonic() - began:12.1f}")
            print(f"{'KV pool, GB':24}{node['kv_pool_bytes'] / 1e9:12.1f}")
            measure(cluster.url)


if __name__ == "__main__":
    main()
