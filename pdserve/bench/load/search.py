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

_FEWEST_REQUESTS = 10  # in a trial; fewer cannot show a share of 90%
_HIGHEST_RATE = 5000.0  # more than one generator can send
_REST_S = 1.0  # for the server to notice that the last trial's connections are closed


@dataclass(frozen=True)
class Trials:
    """How each trial is run. Only requests that are due in the `duration_s` after the warm-up count."""

    target: Target
    workload: Workload
    slo: Slo
    warmup_s: float
    duration_s: float
    vocab_size: int
    seed: int

    @property
    def span_s(self) -> float:
        # The load goes on while counted requests are in flight, or the last of them would have the server alone.
        return self.warmup_s + 2 * self.duration_s

    def counts(self, due_s: float) -> bool:
        return self.warmup_s <= due_s < self.warmup_s + self.duration_s


def find_goodput(trials: Trials, guess: float | None) -> Search:
    target = uvloop.run(resolve(trials.target))
    trials = replace(trials, target=target)
    floor = _FEWEST_REQUESTS / trials.duration_s
    ceiling = min(_HIGHEST_RATE, MAX_REQUESTS / trials.span_s)
    print(
        f"Finding the goodput of {printable(str(target.model))} at {target.endpoint} (seed {trials.seed}), in about"
        f" {5 if guess else 10} trials of up to {trials.warmup_s + trials.duration_s:g} s",
        file=sys.stderr,
    )
    done: list[Trial] = []

    def passes(rate: float) -> bool:
        arrivals = trials.workload.arrivals(rate, trials.span_s)
        if not any(trials.counts(arrival.at_s) for arrival in arrivals):
            return True  # A trace can be silent for a whole trial, which says only that a higher rate is needed.
        if done:
            time.sleep(_REST_S)
        else:
            announce_overlong(target, arrivals)
        # Each trial has prompts of its own, or the prefix cache would answer them.
        done.append(_try(trials, rate, arrivals, trials.seed + len(done)))
        print(f"Trial {len(done)}: {describe_trial(done[-1])}", file=sys.stderr)
        return done[-1].passed

    interrupted = False
    try:
        highest(passes, guess or 1.0, spread=RESOLUTION ** (8 if guess else 48), floor=floor, ceiling=ceiling)
    except KeyboardInterrupt:
        interrupted = True
    return Search(target.endpoint, target.model, trials.seed, trials.slo, interrupted, done, target.simulated)


def _try(trials: Trials, rate: float, arrivals: list[Arrival], seed: int) -> Trial:
    num_counted = sum(trials.counts(arrival.at_s) for arrival in arrivals)
    counted: list[Outcome] = []
    misses = 0
    waited_s = 0.0

    def has_failed() -> bool:
        return misses > allowed_misses(num_counted) or waited_s > allowed_wait_s(num_counted, trials.slo)

    def is_decided(outcome: Outcome) -> bool:
        nonlocal misses, waited_s
        if trials.counts(outcome.due_s):
            counted.append(outcome)
            misses += not meets(outcome, trials.slo)
            waited_s += ttft_s(outcome) if outcome.error is None else 0
        return has_failed() or len(counted) == num_counted

    last_counted = sum(arrival.at_s < trials.warmup_s for arrival in arrivals) + num_counted
    send(trials.target, Load(arrivals, trials.vocab_size, seed), is_decided, expected=last_counted)
    report = Report.of(trials.target, seed, num_counted, counted, trials.slo)
    return Trial(
        request_rate=rate,
        offered_per_s=num_counted / trials.duration_s,
        attained=not has_failed(),
        on_time=report.summary.sent_late <= allowed_misses(num_counted),
        report=report,
        fell_behind=has_failed() and misses <= allowed_misses(num_counted),
    )
