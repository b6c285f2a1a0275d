"""The standard loads under each quantization scheme, against their targets on an H100, in one command.

    python -m benchmarks.quantized_speed [--shapes qwen3-8b] [--schemes bf16 wint4] [flags of pdctl serve]

It first compiles the kernels of all rows side by side, on two layers of each shape. A row that fails or runs out of
time is reported, and the others go on.
"""

import argparse
import re
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass

from benchmarks.loads import Figures, measure, worded
from benchmarks.shapes import write_shape
from benchmarks.standard_loads import over_http, serve
from pdserve.bench.load.target import Target
from tests.support.cluster import PDCTL
from tests.support.processes import start_child

DENSE = "qwen3-8b"
SPARSE = "qwen3-30b-a3b"
BASELINE = "bf16"
WEIGHTS = "weights, GB"
POOL = "tokens per GB of pool"
_SMALLER_IS_BETTER = ("step64", WEIGHTS)


@dataclass(frozen=True)
class Times:
    """A target of being so many times as good as BF16."""

    ratio: float


_WEIGHT_ONLY = {"prefill": Times(0.85), "step64": Times(1)}
_OF_EXPERTS = {"single": Times(1), "step64": Times(1.3)}
# By shape and scheme. None measures a load that has no target.
TARGETS: dict[tuple[str, str], dict[str, float | Times | None]] = {
    (DENSE, BASELINE): {"single": None, "prefill": None, "step64": None},
    (DENSE, "fp8"): {"single": 250, "prefill": 56_000, "step64": None, WEIGHTS: 10},
    (DENSE, "wint8"): {"single": 250, **_WEIGHT_ONLY},
    (DENSE, "wint4"): {"single": 290, **_WEIGHT_ONLY, WEIGHTS: 6.5},
    (DENSE, "fp8+kv"): {"batch": 8000, POOL: Times(2)},
    (SPARSE, BASELINE): {"single": None, "step64": None},
    **{(SPARSE, scheme): {**_OF_EXPERTS} for scheme in ("fp8", "wint8", "wint4")},
    (DENSE, "nvfp4"): {"single": None, **_WEIGHT_ONLY},
    **{(DENSE, scheme): dict.fromkeys(("single", "prefill", "step64")) for scheme in ("w8a8", "block_wise_fp8")},
}


def flags_of(scheme: str) -> list[str]:
    weights, _, kv = scheme.partition("+")
    return [f"--quantization={weights}"] * (weights != BASELINE) + ["--kv-cache-dtype=fp8"] * bool(kv)


def compile_kernels(rows: list[tuple[str, str]], flags: list[str], timeout_s: float) -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        models = {shape: write_shape(shape, folder, num_hidden_layers=2) for shape in {shape for shape, _ in rows}}
        commands = [[*PDCTL, "warmup", f"--model={models[shape]}", *flags_of(name), *flags] for shape, name in rows]
        for child in [start_child(command, stdout=subprocess.DEVNULL) for command in commands]:
            try:
                child.wait(max(0, began + timeout_s - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()  # What it has compiled stays cached.
                child.wait()
    print(f"{'compiled after, s':24}{time.monotonic() - began:12.1f}", flush=True)


def measure_row(shape: str, scheme: str, flags: list[str], repeats: int, timeout_s: float, figures: Figures) -> None:
    deadline = time.monotonic() + timeout_s
    with serve(shape, [*flags_of(scheme), *flags], timeout_s) as cluster:
        tokens = cluster.process.expect(r"the KV pool holds ([\d,]+) tokens")[1].replace(",", "")
        figures[POOL] = int(tokens) / cluster.node("mixed")["kv_pool_bytes"] * 1e9
        if found := re.search(r"the weights take ([\d.]+) GB", cluster.process.log):
            figures[WEIGHTS] = float(found[1])
        watchdog = threading.Timer(deadline - time.monotonic(), cluster.process.kill)
        watchdog.start()
        try:
            loads = [name for name in TARGETS[shape, scheme] if name not in (WEIGHTS, POOL)]
            figures |= measure(over_http(Target(cluster.url), shape), loads, repeats)
        finally:
            watchdog.cancel()


def judge(name: str, figure: float | None, baseline: float | None, target: float | Times | None) -> str:
    if figure is None:
        return "not measured"
    smaller = name in _SMALLER_IS_BETTER
    words = worded(figure)
    ratio = baseline and (baseline / figure if smaller else figure / baseline)
    if ratio:
        words += f", {ratio:.2f} times as good as BF16"
    if isinstance(target, Times):
        verdict = "no baseline" if not ratio else "met" if round(ratio, 6) >= target.ratio else "MISSED"
        return f"{words}; target {target.ratio:g} times: {verdict}"
    if target is None:
        return words
    return f"{words}; target {target:,g}: {'met' if (figure <= target if smaller else figure >= target) else 'MISSED'}"


def report(results: dict[tuple[str, str], Figures]) -> None:
    for (shape, scheme), figures in results.items():
        targets = TARGETS[shape, scheme]
        baseline = results.get((shape, BASELINE), {}) if scheme != BASELINE else {}
        for name in {**targets, **figures}:
            verdict = judge(name, figures.get(name), baseline.get(name), targets.get(name))
            print(f"{shape:15}{scheme:16}{name:23}{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    schemes = list(dict.fromkeys(scheme for _, scheme in TARGETS))
    parser.add_argument("--shapes", nargs="+", choices=(DENSE, SPARSE), default=(DENSE, SPARSE))
    parser.add_argument("--schemes", nargs="+", choices=schemes, default=schemes)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=150, help="seconds for compiling, and for each row")
    parser.add_argument("--total", type=float, default=570, help="seconds for all; the last rows may be left out")
    options, flags = parser.parse_known_args()
    results = {row: Figures() for row in TARGETS if row[0] in options.shapes and row[1] in options.schemes}
    if not results:
        parser.error("none of these schemes is measured on these shapes")
    deadline = time.monotonic() + options.total
    compile_kernels(list(results), flags, min(options.timeout, options.total))
    for (shape, scheme), figures in results.items():
        if (left_s := min(options.timeout, deadline - time.monotonic())) <= 0:
            break
        print(f"\n{scheme}", flush=True)
        try:
            measure_row(shape, scheme, flags, options.repeats, left_s, figures)
        except (Exception, SystemExit) as error:
            print(f"failed, or took over {left_s:.0f} s: {str(error)[-500:]}", flush=True)
    print()
    report(results)


if __name__ == "__main__":
    main()
