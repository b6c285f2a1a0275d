"""Measures the policies' CPU time, the planner's switches under a steady load, and autoscale against fixed nodes.

python -m benchmarks.policy --trace AzureLLMInferenceTrace_conv.csv [--steady-rate R]
python -m benchmarks.policy --trace AzureLLMInferenceTrace_code.csv --autoscale
"""

import argparse
import random
import statistics
import time
from dataclasses import replace
from itertools import product

from pdserve.bench.goodput import Slo
from pdserve.bench.load.traces import Arrival, read_trace
from pdserve.bench.load.workload import Traced
from pdserve.bench.sim import Scenario, simulate
from pdserve.common.profile import read_profile
from pdserve.common.prompt import Prompt, short_hash
from pdserve.common.registry.records import Assignment, Fingerprint, Member
from pdserve.common.settings import Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.nodes.placement import Job, Placer
from pdserve.router.nodes.view import NodeView

NODES = 1000
BLOCKS = 24_000
BLOCK_SIZE = 16
SETTLING_S = 60
WATCHED_S = 600


def time_placement() -> None:
    """Every node's cache is full, and holds a system prompt of 512 tokens. One also holds most of each later turn."""
    rng = random.Random(0)
    nodes = []
    system = rng.choices(range(50_000), k=512)
    fingerprint = Fingerprint("w", "c", "bfloat16", BLOCK_SIZE)

    def hashes(tokens: list[int]) -> list[int]:
        return [short_hash(block_hash) for block_hash in Prompt(tokens).block_hashes(BLOCK_SIZE)]

    for number in range(NODES):
        member = Member(f"n{number}", "", "", None, 0, "cuda", [], "", "", "", "", fingerprint, 40_960, BLOCKS, 1)
        report = pb.Report(state="ready", running=rng.randrange(100), backlog_tokens=rng.randrange(4000))
        report.step_floor_s = 0.007
        report.step_token_s = 25e-6
        report.prompt_token_s = 30e-6
        report.cached.extend([*hashes(system), *memoryview(rng.randbytes(8 * BLOCKS)).cast("Q")])
        node = NodeView(member, Assignment(Role.PREFILL if number % 3 == 0 else Role.DECODE))
        node.take_report(report, now=0)
        node.report.ClearField("cached")  # The view has its own set of these hashes, so this saves memory.
        nodes.append(node)
    node_index = NodeIndex(nodes)
    placer = Placer(remote_prefill_min_tokens=16, rng=rng, itl_target_s=0.03, ttft_target_s=1)
    for name, length in product(("a new prompt", "after the system prompt", "a later turn"), (1024, 4096)):
        times_s = []
        for _ in range(300):
            tokens = ([] if name == "a new prompt" else system) + rng.choices(range(50_000), k=length)
            del tokens[length:]
            if name == "a later turn":
                rng.choice(nodes).cached.update(hashes(tokens[:-200]))
            began = time.thread_time()
            assert placer.place(Job(Prompt(tokens), max_len=length + 500), node_index, now=0)
            times_s.append(time.thread_time() - began)
        median_ms = 1000 * statistics.median(times_s)
        p99_ms = 1000 * statistics.quantiles(times_s, n=100)[-1]
        print(f"placement among {NODES:,} nodes, {length:,} tokens, {name}: {median_ms:.2f} ms, p99 {p99_ms:.2f}")


def compare_autoscale(trace: list[Arrival], slo: Slo) -> None:
    fixed = Scenario(read_profile("assumed-70b"), {Role.MIXED: 4}, slo)
    scaled = replace(fixed, counts={Role.MIXED: 1}, planner=True, total=range(1, 9))
    for name, scenario in (("4 fixed nodes", fixed), ("autoscale from 1 to 8", scaled)):
        result = simulate(scenario, trace)
        print(f"{name}: {result.attainment:.1%} within the SLO, for {result.node_seconds:,.0f} node-seconds")


def count_switches(trace: list[Arrival], rate: float, slo: Slo) -> None:
    arrivals = Traced(trace).arrivals(rate, SETTLING_S + WATCHED_S)
    result = simulate(Scenario(read_profile(), {Role.MIXED: 12}, slo, planner=True), arrivals)
    switches = sum(at_s >= SETTLING_S for at_s in result.switches_s)
    print(f"{switches} switches in the {WATCHED_S} s after the first {SETTLING_S}; attainment {result.attainment:.1%}")
    _, last_decision = result.decisions[-1]
    print(last_decision.reason)


def time_simulator(trace: list[Arrival], slo: Slo) -> None:
    profile = read_profile()
    for counts in ({Role.MIXED: 1}, {Role.PREFILL: 4, Role.DECODE: 8}):
        began = time.process_time()
        simulate(Scenario(profile, counts, slo), trace)
        spent_s = time.process_time() - began
        nodes = sum(counts.values())
        print(f"{len(trace):,} requests over {trace[-1].at_s / 60:.0f} minutes, on {nodes} nodes: {spent_s:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", required=True)
    parser.add_argument("--steady-rate", type=float, help="count the planner's switches at this many requests a second")
    parser.add_argument("--autoscale", action="store_true", help="compare it with fixed nodes, for the assumed 70B")
    options = parser.parse_args()
    trace = read_trace(options.trace)
    slo = Slo(ttft_s=1, itl_s=0.03)
    if options.autoscale:
        compare_autoscale(trace, slo)
    elif options.steady_rate:
        count_switches(trace, options.steady_rate, slo)
    else:
        time_simulator(trace, slo)
        time_placement()


if __name__ == "__main__":
    main()
