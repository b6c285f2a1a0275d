"""Compares the simulator's predictions with a live cluster's figures, on the same requests.

    python -m benchmarks.simulator --trace FILE --rates 12,30 [--mixed 1] [--gap-ms 30] [flags of pdctl up]
    python -m benchmarks.simulator --trace FILE --rates 9,14 --seconds 30 --prefill 1 --decode 3 --backend sim \\
        --slowdown 5

The nodes have the Qwen3-8B shape with random weights, so the profile must be of that shape on this hardware.
"""

import argparse
import dataclasses
import math
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvloop
from msgspec.structs import replace

from benchmarks.shapes import VOCAB, write_shape
from pdserve.bench.goodput import Slo
from pdserve.bench.load.client import drive
from pdserve.bench.load.requests import Load, synthetic
from pdserve.bench.load.summary import summarize
from pdserve.bench.load.target import Target
from pdserve.bench.load.traces import Arrival, read_trace
from pdserve.bench.load.workload import Traced
from pdserve.bench.sim import Scenario, simulate
from pdserve.bench.sim.host import Host
from pdserve.common.profile import DEFAULT_PROFILE, Profile, format_profile, read_profile
from pdserve.common.settings import Role
from tests.support.cluster import up

FIGURES = ("output tok/s", "median TTFT, ms", "median TPOT, ms")


def measured(url: str, arrivals: list[Arrival], seed: int) -> tuple[float, float, float]:
    summary = summarize(uvloop.run(drive(Target(url), list(Load(arrivals, VOCAB, seed)))))
    if summary.failed:
        raise SystemExit(f"{summary.failed} requests failed: {summary.errors}")
    return summary.output_tokens_per_s, summary.ttft_ms.p50, summary.tpot_ms.p50


def predicted(scenario: Scenario, arrivals: list[Arrival]) -> tuple[float, float, float]:
    served = simulate(scenario, arrivals).requests
    duration_s = max(request.last_s for request in served) - arrivals[0].at_s
    return (
        sum(request.output_len for request in served) / duration_s,
        1000 * statistics.median(request.ttft_s for request in served),
        1000 * statistics.median(request.tpot_s for request in served if request.output_len > 1),
    )


def slowed(profile: Profile, factor: float) -> Profile:
    terms = {name: getattr(profile, name) * factor for name in ("key_s", "pair_s", "sequence_s")}
    return replace(profile, curve_s=[time_s * factor for time_s in profile.curve_s], **terms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trace", action="append", required=True)
    parser.add_argument("--rates", action="append", required=True, help="requests a second, for each trace")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--gap-ms", type=float)
    parser.add_argument("--profile", default=DEFAULT_PROFILE)
    parser.add_argument("--slowdown", type=float, default=1, help="slows the profile, so that a small host keeps up")
    parser.add_argument("--backend", default="cuda")
    for role in Role:
        parser.add_argument(f"--{role}", type=int, default=0)
    options, flags = parser.parse_known_args()
    if len(options.trace) != len(options.rates):
        parser.error("each --trace needs its --rates")
    loads = [
        (path, Traced(read_trace(path)).arrivals(float(rate), options.seconds))
        for path, rates in zip(options.trace, options.rates, strict=True)
        for rate in rates.split(",")
    ]
    counts = {role: getattr(options, role) for role in Role}
    if not any(counts.values()):
        counts[Role.MIXED] = 1
    flags += [f"--{role}={count}" for role, count in counts.items()]
    flags += [f"--backend={options.backend}", "--load-format=dummy"]
    if options.gap_ms:
        flags += ["--slo-ttft-ms=1000", f"--slo-itl-ms={options.gap_ms}"]
        # These minimums keep the planner from moving any node.
        flags += [f"--min-{role}={count}" for role, count in counts.items()]
    slo = Slo(1, options.gap_ms / 1000) if options.gap_ms else Slo()
    scenario = Scenario(slowed(read_profile(options.profile), options.slowdown), counts, slo)
    if options.backend == "sim":
        # The sim backend's blocks are nearly empty, its steps have no noise, and all its processes share this host.
        host = Host(shared_cores=len(os.sched_getaffinity(0)))
        scenario = dataclasses.replace(scenario, link_bytes_per_s=math.inf, noise=0.0, host=host)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        profile = Path(folder, "profile.json")
        profile.write_bytes(format_profile(scenario.profile))
        flags += [f"--model={write_shape('qwen3-8b', folder)}", f"--sim-profile={profile}"]
        cluster = stack.enter_context(up(folder, *flags, timeout_s=1200))
        uvloop.run(drive(Target(cluster.url), synthetic(8, 1024, 8, vocab_size=VOCAB, seed=0)))
        print(f"{'':44}{'measured':>10}{'simulated':>10}")
        for seed, (path, arrivals) in enumerate(loads, 1):
            print(f"{Path(path).name}, {len(arrivals)} requests in {options.seconds:g} s")
            pairs = zip(FIGURES, measured(cluster.url, arrivals, seed), predicted(scenario, arrivals), strict=True)
            for name, real, simulated in pairs:
                print(f"  {name:42}{real:10,.1f}{simulated:10,.1f}{simulated / real - 1:+8.1%}", flush=True)


if __name__ == "__main__":
    main()
