"""Measures how many requests meet the SLO on real processes, with `sim` nodes and default settings.

    python -m benchmarks.slo [--loads long-prompts ...] [--fixed always|never]

Each load gets a new cluster of one prefill, one decode and one mixed node, with autoscale up to four. Requests count
from its 15th second on. Where fewer than 95% meet the SLO, every fixed layout of three nodes is run beside it, which
tells the host's own stalls from the policy's misses.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from pdserve.bench.goodput import Slo
from pdserve.bench.load.attainment import judge
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.requests import Load
from pdserve.bench.load.run import send
from pdserve.bench.load.target import Target
from pdserve.bench.load.traces import Arrival
from pdserve.bench.load.workload import Poisson
from tests.support.cluster import pdctl, up

WARM_UP_S = 15.0
GOAL = 0.95
TTFT_MS = 1000
VOCAB = 40_000
FIXED_LAYOUTS = (
    "--prefill=0 --decode=0 --mixed=3",
    "--prefill=1 --decode=2",
    "--prefill=2 --decode=1",
    "--prefill=2 --decode=1 --remote-prefill-min-tokens=0",
)


class Phase(NamedTuple):
    seconds: float
    rate: float
    input_len: int
    output_len: int


@dataclass(frozen=True)
class Case:
    itl_ms: int
    phases: list[Phase]

    def arrivals(self) -> list[Arrival]:
        arrivals: list[Arrival] = []
        began_s = 0.0
        for seed, phase in enumerate(self.phases):
            drawn = Poisson(phase.input_len, phase.output_len, seed).arrivals(phase.rate, phase.seconds)
            arrivals += [arrival._replace(at_s=began_s + arrival.at_s) for arrival in drawn]
            began_s += phase.seconds
        return arrivals


CASES = {
    "long-prompts": Case(30, [Phase(58, 12, 4000, 50)]),
    "longest-prompts": Case(50, [Phase(50, 8, 7500, 20)]),
    "short": Case(40, [Phase(50, 20, 500, 30)]),
    "retrieval": Case(25, [Phase(50, 8, 2000, 120)]),
    "chat": Case(20, [Phase(50, 5, 1000, 250)]),
    "long-answers": Case(20, [Phase(50, 2, 200, 800)]),
    "shifting": Case(30, [Phase(35, 10, 4000, 50), Phase(35, 2, 200, 800), Phase(30, 10, 4000, 50)]),
}


def run(case: Case, layout: str | None) -> float:
    """Prints a row, and returns the attainment. If `layout` is None, the planner chooses the roles."""
    flags = ["--backend=sim", f"--slo-ttft-ms={TTFT_MS}", f"--slo-itl-ms={case.itl_ms}", "--max-nodes=4"]
    flags += (layout or "--mixed=1").split()
    with tempfile.TemporaryDirectory() as folder, up(folder, *flags) as cluster:
        command = "scale --pin" if layout else "autoscale on --min=1 --max=4"
        pdctl(*command.split(), f"--url={cluster.url}").check_returncode()
        load = Load(case.arrivals(), VOCAB, seed=0)
        outcomes: list[Outcome] = []
        send(Target(cluster.url), load, outcomes.append, expected=len(load))
        roles = Counter(node["role"] for node in cluster.nodes().values())
        events = [event["message"] for event in cluster.admin.call("events")["events"] if event["kind"] == "slo"]
    counted = [outcome for outcome in outcomes if outcome.due_s >= WARM_UP_S]
    shares = judge(counted, Slo.from_ms(TTFT_MS, case.itl_ms))
    ending = " ".join(f"{role}={count}" for role, count in sorted(roles.items(), reverse=True))
    print(
        f"  {shares.attainment:6.1%} of {len(counted):4} (TTFT {shares.ttft_attainment:6.1%}, "
        f"ITL {shares.itl_attainment:6.1%})  {layout or f'defaults, ending at {ending}'}",
        *(f"    {event}" for event in events),
        sep="\n",
        flush=True,
    )
    return shares.attainment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--fixed", choices=("always", "never"), help="whether to run the fixed layouts")
    options = parser.parse_args()
    for name in options.loads:
        print(f"{name}, with an ITL target of {CASES[name].itl_ms} ms", flush=True)
        attainment = run(CASES[name], layout=None)
        if options.fixed == "always" or (attainment < GOAL and options.fixed is None):
            for layout in FIXED_LAYOUTS:
                run(CASES[name], layout)


if __name__ == "__main__":
    main()
