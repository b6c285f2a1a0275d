"""Simulated goodput of the planner and of fixed layouts, with 50 GB/s links. docs/design/planner.md gives the method.

    python -m benchmarks.goodput --traces FOLDER [--nodes 3 6 12] [--rows 8b-30-conv ...] [--trials FILE] [--all]

The folder holds the Azure code and conversation traces and the Mooncake conversation trace, under their published
names. It takes a few hours on one core. `--trials` keeps finished runs, so that a sweep can go on later.
"""

import argparse
import json
import math
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from pdserve.bench.goodput import RESOLUTION, Slo, highest
from pdserve.bench.load.traces import Arrival
from pdserve.bench.load.workload import Traced, read_up_to
from pdserve.bench.sim import Scenario, simulate
from pdserve.common.profile import Profile, read_profile
from pdserve.common.settings import Role
from pdserve.common.steptime import Work, chunk_pairs

WARM_UP_S = 15.0
PHASE_S = 120.0
CLEARLY_MORE = RESOLUTION**2  # Two steps of the search.
FILES = {
    "code": "AzureLLMInferenceTrace_code.csv",
    "conv": "AzureLLMInferenceTrace_conv.csv",
    "mooncake": "mooncake_conversation_trace.jsonl",
}
PROFILES = {"8b": "h100-qwen3-8b", "70b": "assumed-70b"}
FIXED_BUDGETS = (128, 192, 256, 384, 512, 768, 1024)  # Tokens a step, for nodes that do not size their chunks.


@dataclass(frozen=True)
class Row:
    model: str
    itl_ms: int
    load: str
    guess: float  # The goodput on 12 nodes that a search starts from.

    @property
    def name(self) -> str:
        return f"{self.model}-{self.itl_ms}-{self.load}"


ROWS = [
    Row("8b", 30, "alternating", 246),
    Row("70b", 30, "alternating", 101),
    Row("8b", 30, "conv", 283),
    Row("8b", 30, "code", 242),
    Row("8b", 15, "alternating", 206),
    Row("8b", 15, "conv", 228),
    Row("8b", 15, "code", 228),
    Row("8b", 30, "mooncake", 33.3),
]


class Goodput(NamedTuple):
    rate: float
    layout: str


class RequestCost(NamedTuple):
    """The mean GPU time of a request, without any share of a step's fixed cost."""

    prompt_s: float
    answer_s: float


@cache
def trace(folder: Path, name: str) -> list[Arrival]:
    return read_up_to(folder / FILES[name], 32_768)


def request_cost(profile: Profile, arrivals: list[Arrival]) -> RequestCost:
    token_s = lone_chunk_s(profile, profile.max_step_tokens) / profile.max_step_tokens
    prompt_s = fmean(
        arrival.input_len * token_s + chunk_pairs(0, arrival.input_len) * profile.pair_s for arrival in arrivals
    )
    answer_s = fmean(arrival.output_len * token_s + decode_keys(arrival) * profile.key_s for arrival in arrivals)
    return RequestCost(prompt_s, answer_s)


def lone_chunk_s(profile: Profile, tokens: int) -> float:
    return profile.step_s(Work(tokens=tokens, keys=0, pairs=0, sequences=1))


def decode_keys(arrival: Arrival) -> float:
    """The keys that all the steps of an answer read."""
    return arrival.output_len * (arrival.input_len + arrival.output_len / 2)


class Sweep:
    """The trials of one row on one number of nodes. A layout is a kind and a number, such as "overflow 4"."""

    def __init__(self, row: Row, nodes: int, folder: Path, trials: Path | None) -> None:
        self._nodes = nodes
        self.row = row
        self._folder = folder
        self._trials = trials
        self._profile = read_profile(PROFILES[row.model])
        self._slo = Slo(5.0 if row.load == "mooncake" else 1.0, row.itl_ms / 1000)
        self._phases = ["code", "conv", "code"] if row.load == "alternating" else [row.load]
        self._known: dict[str, dict[str, float]] = {}
        if trials and trials.exists():
            self._known.update(json.loads(line) for line in trials.read_text().splitlines())

    def phase_rates(self, rate: float) -> list[float]:
        """The rate of each phase, so that their mean is `rate` and each has the same GPU work a second."""
        shares = [1 / sum(request_cost(self._profile, trace(self._folder, name))) for name in self._phases]
        return [rate * share * len(shares) / sum(shares) for share in shares]

    def arrivals(self, rate: float) -> list[Arrival]:
        arrivals = []
        for index, (name, phase_rate) in enumerate(zip(self._phases, self.phase_rates(rate), strict=True)):
            begin_s = WARM_UP_S + index * PHASE_S if index else 0
            end_s = WARM_UP_S + (index + 1) * PHASE_S
            from_start = Traced(trace(self._folder, name)).arrivals(phase_rate, end_s)
            arrivals += [arrival for arrival in from_start if arrival.at_s >= begin_s]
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
            result = simulate(self.scenario(layout), self.arrivals(rate), group_of=self._group_of, stop_early=True)
            self._known[key] = {"attains": result.attains}
            if result.attains:
                self._known[key] |= {"attainment": result.attainment, "longest": result.longest_tenth_attainment}
            if self._trials:
                with self._trials.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]

    def attains(self, layout: str, rate: float) -> bool:
        return bool(self.trial(layout, rate)["attains"])

    def best(self, layouts: list[str], guess: float) -> Goodput:
        """A further layout is searched only if it passes at 2% above the best so far."""
        best = Goodput(0.0, layouts[0])
        for layout in layouts:
            passes = partial(self.attains, layout)
            next_rate = best.rate * RESOLUTION
            if not best.rate:
                best = Goodput(highest(passes, guess, spread=1.04, floor=guess / 8), layout)
            elif passes(next_rate):
                best = Goodput(highest(passes, next_rate, spread=RESOLUTION, floor=next_rate), layout)
        return best

    def splits(self) -> list[str]:
        """All splits, with those that are likely to be best first."""
        middle_phase = self._phases[len(self._phases) // 2]
        cost = request_cost(self._profile, trace(self._folder, middle_phase))
        likely_prefill = self._nodes * (cost.prompt_s / (cost.prompt_s + cost.answer_s)) ** 2
        prefill_counts = sorted(range(1, self._nodes), key=lambda prefill: abs(prefill - likely_prefill))
        return [f"overflow {prefill}" for prefill in prefill_counts]

    def columns(self) -> dict[str, Goodput]:
        """The planner, and the best fixed layout if the planner has less than 0.97 of its goodput."""
        planner = self.best(["planner"], self.row.guess * self._nodes / 12)
        # Near the limit, chance decides single trials. So the planner also gets the trial that the fixed layouts get.
        while self.attains("planner", planner.rate * CLEARLY_MORE):
            planner = self.best(["planner"], planner.rate * CLEARLY_MORE)
        higher_rate = planner.rate * CLEARLY_MORE
        better = [layout for layout in [*self.splits(), "mixed"] if self.attains(layout, higher_rate)]
        fixed = (
            self.best(better, higher_rate) if better else Goodput(0.0, "none attains at 1.04 times the planner's rate")
        )
        return {"planner": planner, "better fixed layout": fixed}

    def further_columns(self, guess: float) -> dict[str, Goodput]:
        """The goodput of each kind of fixed layout. Within a kind, the likely best is tried first."""
        found = {"all mixed": self.best(["mixed"], guess), "split with overflow": self.best(self.splits(), guess)}
        budgets = [tokens for tokens in FIXED_BUDGETS if lone_chunk_s(self._profile, tokens) < self._slo.itl_s]
        budgets.sort(key=lambda tokens: abs(lone_chunk_s(self._profile, tokens) / self._slo.itl_s - 0.6))
        found["all mixed, fixed budget"] = self.best([f"budget {tokens}" for tokens in budgets], guess * 0.88)
        strict_splits = [f"strict {prefill}" for prefill in range(1, self._nodes)]
        strict_splits.sort(key=lambda layout: -self._ceiling(self.scenario(layout)))
        strict_guess = min(guess, 0.8 * self._ceiling(self.scenario(strict_splits[0])))
        found["strict split"] = self.best(strict_splits, strict_guess)
        if len(self._phases) > 1:
            found["strict planner"] = self.best(["strict-planner"], guess * 0.87)
        return found

    def _group_of(self, arrival: Arrival) -> int | None:
        """The requests of each trace must attain the SLO by themselves. Those of the warm-up do not count."""
        if arrival.at_s < WARM_UP_S:
            return None
        phase = self._phases[int((arrival.at_s - WARM_UP_S) // PHASE_S)]
        return sorted(set(self._phases)).index(phase)

    def _is_ruled_out(self, scenario: Scenario, rate: float) -> bool:
        return not scenario.planner and self.row.load != "mooncake" and rate > self._ceiling(scenario)

    def _ceiling(self, scenario: Scenario) -> float:
        """The rate at which one role's nodes would need 110% of their time, which no run of this length attains."""
        ceiling = math.inf
        prefill = scenario.counts.get(Role.PREFILL, 0)
        room = 1 - self._profile.curve_s[0] / self._slo.itl_s  # The share of a step left after reading the weights.
        for name, share in zip(self._phases, self.phase_rates(1), strict=True):
            arrivals = trace(self._folder, name)
            keys = fmean(map(decode_keys, arrivals))
            ceiling = min(ceiling, (self._nodes - prefill) * room / (share * keys * self._profile.key_s))
            if scenario.remote_prefill_min_tokens == 0:
                ceiling = min(ceiling, prefill / (share * request_cost(self._profile, arrivals).prompt_s))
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
            found |= sweep.further_columns(guess=found["planner"].rate)
        for column, (rate, layout) in found.items():
            longest = f"{sweep.trial(layout, rate)['longest']:.0%}" if rate else ""
            print(f"  {column:26}{rate:8.1f}{longest:>6}  {layout}", flush=True)


if __name__ == "__main__":
    main()
