"""The standard loads over HTTP against one mixed node, with random weights.

    python -m benchmarks.standard_loads [--shape qwen3-30b-a3b] [--loads single long] [flags of pdctl serve]

Run `pdctl warmup` first, or this twice, for the start-up time with compiled kernels.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
import uvloop

from benchmarks.loads import DEFAULT_LOADS, LOADS, Run, measure
from benchmarks.shapes import SHAPES, write_shape
from pdserve.bench.load.client import drive
from pdserve.bench.load.requests import Request, synthetic
from pdserve.bench.load.summary import Summary, summarize
from pdserve.bench.load.target import Target
from tests.support.cluster import Endpoint, up


@dataclass(frozen=True)
class SampledTarget(Target):
    def encode(self, request: Request) -> bytes:
        return msgspec.json.encode(msgspec.json.decode(super().encode(request)) | {"temperature": 0.7, "top_p": 0.9})


def send(target: Target, shape: str, count: int, input_len: int, output_len: int) -> Summary:
    # A prompt of text may not have the tokens that stand for media.
    vocab_size = SHAPES[shape].get("image_token_id", SHAPES[shape]["vocab_size"])
    requests = synthetic(count, input_len, output_len, vocab_size=vocab_size, seed=random.getrandbits(32))
    summary = summarize(uvloop.run(drive(target, requests)))
    if summary.failed:
        raise SystemExit(f"{summary.failed} requests failed")
    return summary


def over_http(target: Target, shape: str) -> Run:
    return lambda *load: send(target, shape, *load).duration_s


def print_short_prompt(target: Target, shape: str) -> None:
    """For 128 tokens on an idle node and a new connection: the first token, and a whole answer of one token."""
    first_ms = []
    whole_ms = []
    for _ in range(21):
        time.sleep(0.05)
        first_ms.append(send(target, shape, 1, 128, 4).ttft_ms.p50)
        time.sleep(0.05)
        whole_ms.append(send(target, shape, 1, 128, 1).duration_s * 1000)
    first = statistics.median(first_ms)
    whole = statistics.median(whole_ms)
    print(f"{'TTFT of 128 tokens, ms':24}{first:12.1f}   ({whole:.1f} for a whole answer of one token)")


@contextmanager
def serve(shape: str, flags: list[str], timeout_s: float = 1200) -> Iterator[Endpoint]:
    with tempfile.TemporaryDirectory() as folder:
        model = write_shape(shape, folder)
        began = time.monotonic()
        with up(folder, model, "--load-format=dummy", *flags, command="serve", timeout_s=timeout_s) as cluster:
            node = cluster.node("mixed")
            print(f"{shape} with random weights, {node['backend']} on {', '.join(node['gpus']) or 'the CPU'}")
            print(f"{'ready after, s':24}{time.monotonic() - began:12.1f}")
            print(f"{'KV pool, GB':24}{node['kv_pool_bytes'] / 1e9:12.1f}")
            yield cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=DEFAULT_LOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sampled", action="store_true", help="at temperature 0.7 and top-p 0.9")
    options, flags = parser.parse_known_args()
    with serve(options.shape, flags) as cluster:
        target = (SampledTarget if options.sampled else Target)(cluster.url)
        measure(over_http(target, options.shape), options.loads, options.repeats)
        print_short_prompt(target, options.shape)


if __name__ == "__main__":
    main()
