"""Finds the goodput of a live server, by trials at different rates."""

import sys
import time
from dataclasses import dataclass, replace

import uvloop

from pdserve.bench.goodput import RESOLUTION, Slo, allowed_misses, allowed_wait_s, highest
from pdserve.bench.load.attainment import meets, ttft_s
from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.requests import Load
from pdserve.bench.load.results import Report, Search, Trial
from pdserve.bench.load.run import announce_overlong, send
from pdserve.bench.load.target import Target, resolve
from pdserve.bench.load.traces import Arrival
from pdserve.bench.load.workload import MAX_REQUESTS, Workload
from pdserve.bench.report.text import describe_trial
from pdserve.bench.report.wording import printable

_MIN_TRIAL_REQUESTS = 10  # Fewer requests cannot show an attainment of 90%.
_MAX_RATE = 5000.0  # This is more than one load generator can send.
_REST_S = 1.0  # The pause between trials lets the server notice that the last trial's connections are closed.


@dataclass(frozen=True)
class TrialConfig:
    """How each trial is run. Only the requests that are due in the `duration_s` after the warm-up are measured."""

    target: Target
    workload: Workload
    slo: Slo
    warmup_s: float
    duration_s: float
    vocab_size: int
    seed: int

    @property
    def span_s(self) -> float:
        """How long the load lasts. It outlasts the measured requests, or the last would have the server alone."""
        return self.warmup_s + 2 * self.duration_s

    def is_measured(self, due_s: float) -> bool:
        return self.warmup_s <= due_s < self.warmup_s + self.duration_s


def find_goodput(config: TrialConfig, guess: float | None) -> Search:
    target = uvloop.run(resolve(config.target))
    config = replace(config, target=target)
    print(
        f"Finding the goodput of {printable(str(target.model))} at {target.endpoint} (seed {config.seed}), in about"
        f" {5 if guess else 10} trials of up to {config.warmup_s + config.duration_s:g} s",
        file=sys.stderr,
    )
    trials: list[Trial] = []

    def passes(rate: float) -> bool:
        arrivals = config.workload.arrivals(rate, config.span_s)
        if not any(config.is_measured(arrival.at_s) for arrival in arrivals):
            return True  # A trace can have no request in a whole trial, which says only that a higher rate is needed.
        if trials:
            time.sleep(_REST_S)
        else:
            announce_overlong(target, arrivals)
        # Each trial has its own seed, or its prompts would hit the prefix cache.
        trial = _run_trial(config, rate, arrivals, seed=config.seed + len(trials))
        trials.append(trial)
        print(f"Trial {len(trials)}: {describe_trial(trial)}", file=sys.stderr)
        return trial.passed

    interrupted = False
    try:
        highest(
            passes,
            guess or 1.0,
            spread=RESOLUTION ** (8 if guess else 48),  # Without a guess, the first step is much wider.
            floor=_MIN_TRIAL_REQUESTS / config.duration_s,
            ceiling=min(_MAX_RATE, MAX_REQUESTS / config.span_s),
        )
    except KeyboardInterrupt:
        interrupted = True
    return Search(
        endpoint=target.endpoint,
        model=target.model,
        seed=config.seed,
        slo=config.slo,
        interrupted=interrupted,
        trials=trials,
        simulated=target.simulated,
    )


def _run_trial(config: TrialConfig, rate: float, arrivals: list[Arrival], *, seed: int) -> Trial:
    """Sends the load until every measured request has ended, or until the trial can no longer pass."""
    num_warmup = sum(arrival.at_s < config.warmup_s for arrival in arrivals)
    num_measured = sum(config.is_measured(arrival.at_s) for arrival in arrivals)
    max_misses = allowed_misses(num_measured)
    max_total_ttft_s = allowed_wait_s(num_measured, config.slo)
    measured: list[Outcome] = []
    num_misses = 0
    total_ttft_s = 0.0

    def has_failed() -> bool:
        return num_misses > max_misses or total_ttft_s > max_total_ttft_s

    def record(outcome: Outcome) -> bool:
        """Returns True once the trial's result is known."""
        nonlocal num_misses, total_ttft_s
        if config.is_measured(outcome.due_s):
            measured.append(outcome)
            if not meets(outcome, config.slo):
                num_misses += 1
            if outcome.error is None:
                total_ttft_s += ttft_s(outcome)
        return has_failed() or len(measured) == num_measured

    load = Load(arrivals, config.vocab_size, seed)
    send(config.target, load, on_outcome=record, expected=num_warmup + num_measured)
    report = Report.of(config.target, seed=seed, requests=num_measured, outcomes=measured, slo=config.slo)
    return Trial(
        request_rate=rate,
        offered_per_s=num_measured / config.duration_s,
        met_slo=not has_failed(),
        generator_kept_up=report.summary.sent_late <= max_misses,
        report=report,
        server_fell_behind=has_failed() and num_misses <= max_misses,
    )
