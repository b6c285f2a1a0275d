"""Simulated goodput of the planner and of fixed layouts, with 50 GB/s links. docs/design/planner.md gives the method.

    python -m benchmarks.goodput --traces FOLDER [--nodes 3 6 12] [--rows 8b-30-conv ...] [--trials FILE] [--all]

The folder holds the Azure code and conversation traces and the Mooncake conversation trace, under their published
names. It takes about an hour on one core. `--trials` keeps finished runs, so that a sweep can go on later.
"""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

from pdserve.bench.goodput import RESOLUTION, Slo, highest
from pdserve.bench.load.traces import Arrival
from pdserve.bench.load.workload import Traced, read_up_to
from pdserve.bench.sim import Scenario, simulate
from pdserve.common.profile import Profile, read_profile
from pdserve.common.settings import Role
from pdserve.common.steptime import Work, chunk_pairs

WARM_UP_S = 15.0
PHASE_S = 120.0
FILES = {
    "code": "AzureLLMInferenceTrace_code.csv",
    "conv": "AzureLLMInferenceTrace_conv.csv",
    "mooncake": "mooncake_conversation_trace.jsonl",
}
PROFILES = {"8b": "h100-qwen3-8b", "70b": "assumed-70b"}
FIXED_BUDGETS = (128, 192, 256, 384, 512, 768, 1024)


@dataclass(frozen=True)
class Row:
    model: str
    gap_ms: int
    load: str
    guess: float  # of the goodput on 12 nodes

    @property
    def name(self) -> str:
        return f"{self.model}-{self.gap_ms}-{self.load}"


ROWS = [
    Row("8b", 30, "alternating", 210),
    Row("70b", 30, "alternating", 72.1),
    Row("8b", 30, "conv", 262),
    Row("8b", 30, "code", 210),
    Row("8b", 15, "alternating", 194),
    Row("8b", 15, "conv", 228),
    Row("8b", 15, "code", 206),
    Row("8b", 30, "mooncake", 28.5),
]


@cache
def trace(folder: Path, name: str) -> list[Arrival]:
    return read_up_to(folder / FILES[name], 32_768)


def request_s(profile: Profile, arrivals: list[Arrival]) -> tuple[float, float]:
    """The mean GPU time of a request's prompt and of its answer, with no share in a step's fixed cost."""
    token_s = profile.step_s(Work(profile.max_step_tokens, 0, 0, 1)) / profile.max_step_tokens
    prompt_s = sum(a.input_len * token_s + chunk_pairs(0, a.input_len) * profile.pair_s for a in arrivals)
    answer_s = sum(a.output_len * (token_s + (a.input_len + a.output_len / 2) * profile.key_s) for a in arrivals)
    return prompt_s / len(arrivals), answer_s / len(arrivals)


class Sweep:
    def __init__(self, row: Row, nodes: int, folder: Path, trials: Path | None) -> None:
        self._nodes = nodes
        self.row = row
        self._folder = folder
        self._trials = trials
        self._profile = read_profile(PROFILES[row.model])
        self._slo = Slo(5.0 if row.load == "mooncake" else 1.0, row.gap_ms / 1000)
        self._phases = ["code", "conv", "code"] if row.load == "alternating" else [row.load]
        self._known = dict(map(json.loads, trials.read_text().splitlines())) if trials and trials.exists() else {}

    def phase_rates(self, rate: float) -> list[float]:
        """With this mean, and equal GPU work a second in each."""
        shares = [1 / sum(request_s(self._profile, trace(self._folder, name))) for name in self._phases]
        return [rate * share * len(shares) / sum(shares) for share in shares]

    def arrivals(self, rate: float) -> list[Arrival]:
        arrivals = []
        for index, (name, phase_rate) in enumerate(zip(self._phases, self.phase_rates(rate), strict=True)):
            begin_s = (WARM_UP_S + index * PHASE_S) * (index > 0)
            end_s = WARM_UP_S + (index + 1) * PHASE_S
            arrivals += [a for a in Traced(trace(self._folder, name)).arrivals(phase_rate, end_s) if a.at_s >= begin_s]
        return arrivals

    def scenario(self, layout: str) -> Scenario:
        kind, _, number = layout.partition(" ")
        prefill = int(number or self._nodes // 2)
        split = {Role.PREFILL: prefill, Role.DECODE: self._nodes - prefill}
        mixed = Scenario(self._profile, {Role.MIXED: self._nodes}, self._slo)
        strict = replace(mixed, counts=split, remote_prefill_min_tokens=0)
        return {
            "mixed": mixed,
            "budget": replace(mixed, size_chunks=False, max_step_tokens=int(number or 0)),
            "overflow": replace(mixed, counts=split),
            "strict": strict,
            "planner": replace(mixed, planner=True),
            "strict-planner": replace(strict, planner=True),
        }[kind]

    def trial(self, layout: str, rate: float) -> dict[str, float]:
        key = f"{self.row.name} {self._nodes} {layout} {rate:.2f}"
        if key not in self._known:
            if self._is_ruled_out(self.scenario(layout), rate):
                return {"attains": False}
            groups = [sorted(set(self._phases)).index(name) for name in self._phases]
            result = simulate(
                self.scenario(layout),
                self.arrivals(rate),
                group_of=lambda a: groups[int((a.at_s - WARM_UP_S) // PHASE_S)] if a.at_s >= WARM_UP_S else None,
                stop_early=True,
            )
            self._known[key] = {"attains": result.attains}
            if result.attains:
                self._known[key] |= {"attainment": result.attainment, "longest": result.longest_tenth_attainment}
            if self._trials:
                with self._trials.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]

    def best(self, layouts: list[str], guess: float) -> tuple[float, str]:
        """A layout is searched only if it passes at 2% above the best so far."""
        best_rate = 0.0
        best_layout = layouts[0]
        for layout in layouts:
            passes: Callable[[float], bool] = lambda rate, layout=layout: bool(self.trial(layout, rate)["attains"])  # noqa: E731
            if not best_rate:
                best_rate = highest(passes, guess, spread=1.04, floor=guess / 8)
                best_layout = layout
            elif passes(above := best_rate * RESOLUTION):
                best_rate = highest(passes, above, spread=RESOLUTION, floor=above)
                best_layout = layout
        return best_rate, best_layout

    def splits(self) -> list[str]:
        """The likeliest first."""
        prompt_s, answer_s = request_s(self._profile, trace(self._folder, self._phases[len(self._phases) // 2]))
        likely = self._nodes * (prompt_s / (prompt_s + answer_s)) ** 2
        return [f"overflow {n}" for n in sorted(range(1, self._nodes), key=lambda prefill: abs(prefill - likely))]

    def columns(self) -> dict[str, tuple[float, str]]:
        """The planner, and the best fixed layout if the planner has less than 0.97 of its goodput."""
        planner = self.best(["planner"], self.row.guess * self._nodes / 12)
        # Near the limit, chance decides single trials. The planner gets the trial that the fixed layouts get.
        while self.trial("planner", clearly_more := planner[0] * RESOLUTION**2)["attains"]:
            planner = self.best(["planner"], clearly_more)
        better = [layout for layout in [*self.splits(), "mixed"] if self.trial(layout, clearly_more)["attains"]]
        fixed = self.best(better, clearly_more) if better else (0.0, "none attains at 1.04 times the planner's rate")
        return {"planner": planner, "better fixed layout": fixed}

    def further_columns(self, guess: float) -> dict[str, tuple[float, str]]:
        found = {"all mixed": self.best(["mixed"], guess), "split with overflow": self.best(self.splits(), guess)}
        budgets = [n for n in FIXED_BUDGETS if self._profile.step_s(Work(n, 0, 0, 1)) < self._slo.itl_s]
        budgets.sort(key=lambda n: abs(self._profile.step_s(Work(n, 0, 0, 1)) / self._slo.itl_s - 0.6))
        found["all mixed, fixed budget"] = self.best([f"budget {n}" for n in budgets], guess * 0.88)
        order = sorted(range(1, self._nodes), key=lambda prefill: -self._ceiling(self.scenario(f"strict {prefill}")))
        first = min(guess, 0.8 * self._ceiling(self.scenario(f"strict {order[0]}")))
        found["strict split"] = self.best([f"strict {prefill}" for prefill in order], first)
        if len(self._phases) > 1:
            found["strict planner"] = self.best(["strict-planner"], guess * 0.87)
        return found

    def _is_ruled_out(self, scenario: Scenario, rate: float) -> bool:
        return not scenario.planner and self.row.load != "mooncake" and rate > self._ceiling(scenario)

    def _ceiling(self, scenario: Scenario) -> float:
        """The rate at which one role's nodes would need 110% of their time, which no run of this length attains."""
        ceiling = math.inf
        prefill = scenario.counts.get(Role.PREFILL, 0)
        room = 1 - self._profile.curve_s[0] / self._slo.itl_s  # of a step, after the weights are read
        for name, share in zip(self._phases, self.phase_rates(1), strict=True):
            arrivals = trace(self._folder, name)
            keys = sum(a.output_len * (a.input_len + a.output_len / 2) for a in arrivals) / len(arrivals)
            ceiling = min(ceiling, (self._nodes - prefill) * room / (share * keys * self._profile.key_s))
            if scenario.remote_prefill_min_tokens == 0:
                ceiling = min(ceiling, prefill / (share * request_s(self._profile, arrivals)[0]))
        return 1.1 * ceiling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", type=Path, required=True)
    rows = {row.name: row for row in ROWS}
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--trials", type=Path)
    parser.add_argument("--nodes", nargs="+", type=int, default=[3, 6, 12])
    parser.add_argument("--all", action="store_true", help="also find the goodput of each kind of fixed layout")
    options = parser.parse_args()
    for nodes, name in product(options.nodes, options.rows):
        sweep = Sweep(rows[name], nodes, options.traces, options.trials)
        print(f"{name} on {nodes} nodes, simulated; requests a second, and the longest tenth of prompts' attainment")
        found = sweep.columns()
        if options.all:
            found |= sweep.further_columns(guess=found["planner"][0])
        for column, (rate, layout) in found.items():
            longest = f"{sweep.trial(layout, rate)['longest']:.0%}" if rate else ""
            print(f"  {column:26}{rate:8.1f}{longest:>6}  {layout}", flush=True)


if __name__ == "__main__":
    main()
