"""Workloads, which make arrivals of a given shape at any rate that a search for goodput asks for."""

import math
from dataclasses import dataclass
from pathlib import Path

from pdserve.bench.load.overlay import overlay, rate_per_s
from pdserve.bench.load.requests import poisson_arrivals
from pdserve.bench.load.traces import Arrival, read_trace
from pdserve.common.errors import UserError

MAX_REQUESTS = 5_000_000


@dataclass(frozen=True)
class Traced:
    trace: list[Arrival]

    def arrivals(self, rate: float, duration_s: float) -> list[Arrival]:
        _check_size(rate, duration_s)
        return overlay(self.trace, copies=rate / rate_per_s(self.trace), duration_s=duration_s)


@dataclass(frozen=True)
class Poisson:
    input_len: int
    output_len: int
    seed: int

    def arrivals(self, rate: float, duration_s: float) -> list[Arrival]:
        _check_size(rate, duration_s)
        # The number of arrivals in the time is random, so more than the mean are drawn and the surplus is dropped.
        count = math.ceil(1.2 * rate * duration_s) + 200
        drawn = poisson_arrivals(count, self.input_len, self.output_len, seed=self.seed, rate=rate)
        return [arrival for arrival in drawn if arrival.at_s < duration_s]


Workload = Traced | Poisson


def read_up_to(path: Path, max_input_len: int | None) -> list[Arrival]:
    """Reads a trace, and leaves out its prompts of more than `max_input_len` tokens."""
    kept = [arrival for arrival in read_trace(path) if arrival.input_len <= (max_input_len or math.inf)]
    if not kept:
        raise UserError(f"every prompt in {path} is longer than --max-input-len {max_input_len}")
    return [arrival._replace(at_s=arrival.at_s - kept[0].at_s) for arrival in kept]


def _check_size(rate: float, duration_s: float) -> None:
    if rate * duration_s > MAX_REQUESTS:
        raise UserError(
            f"{rate:g} requests a second for {duration_s:g} s are more than {MAX_REQUESTS:,} requests; "
            "lower --request-rate or --duration"
        )
