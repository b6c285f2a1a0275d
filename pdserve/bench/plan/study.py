"""The question that `pdctl plan` is asked, and the simulations that answer parts of it. These run in workers."""

import math
from contextlib import suppress
from dataclasses import dataclass

from pdserve.bench.goodput import Slo, highest
from pdserve.bench.load.overlay import length_s
from pdserve.bench.load.workload import Traced, Workload
from pdserve.bench.plan.arithmetic import Arithmetic
from pdserve.bench.plan.layout import Kind, Layout
from pdserve.bench.sim import Result, Scenario, simulate
from pdserve.common.counts import Counts
from pdserve.common.errors import UserError
from pdserve.common.profile import Profile

# The simulator takes about 0.4 ms a request. A trace has bursts to sample, which Poisson times have not.
_SIZING_REQUESTS = 30_000
_GOODPUT_REQUESTS = 8_000
_POISSON_REQUESTS = 3_000
_GOODPUT_TOKENS = 32e6  # Very long prompts cost the simulator by their length.
_MOST_REQUESTS = 60_000  # for loads whose requests are so small that even the shortest window holds too many
_WARMUP_S = 15.0  # for the planner to find its split
_SHORTEST_S = 40.0
_LONGEST_S = 7200.0
# An overload of x makes a queue of x times the window, so in a window of 20 targets, 5% too much misses.
_TTFTS_IN_WINDOW = 20


class _Silence(Exception):
    """A trial had no request to count, so it says nothing of the layout."""


@dataclass(frozen=True)
class Measure:
    """A simulation of one layout at one rate that met the SLO."""

    layout: Layout
    rate_per_s: float
    duration_s: float
    requests: int
    attainment: float
    longest_tenth_attainment: float
    ttft_percentiles_ms: list[float]  # the 1st to the 99th; infinite for requests that no node takes
    tpot_p50_ms: float
    roles: list[tuple[float, Counts]]
    decisions: list[tuple[float, str]]

    def ttft_ms(self, percentile: int) -> float:
        return self.ttft_percentiles_ms[percentile - 1]


@dataclass(frozen=True)
class Study:
    workload: Workload
    rate_per_s: float  # the load to be served
    profile: Profile
    slo: Slo
    arithmetic: Arithmetic
    link_bytes_per_s: float
    remote_prefill_min_tokens: int
    duration_s: float | None = None

    @property
    def warmup_s(self) -> float:
        """Nodes are as full as they will get only once answers end as fast as they begin."""
        return max(_WARMUP_S, self.arithmetic.answer_s)

    def serve(self, layout: Layout) -> Measure | None:
        """None if the layout misses the SLO under the load."""
        try:
            return self._try(layout, self.rate_per_s, _SIZING_REQUESTS)
        except _Silence:
            raise UserError("no request of the load falls in the time that counts; raise --duration") from None

    def goodput(self, layout: Layout, guess: float, spread: float) -> Measure | None:
        """None if it misses the SLO even at a hundredth of what its nodes could compute."""
        measures: dict[float, Measure | None] = {}
        requests = min(_GOODPUT_REQUESTS, round(_GOODPUT_TOKENS / self.arithmetic.input_len))

        def passes(rate: float) -> bool:
            with suppress(_Silence):
                measures[rate] = self._try(layout, rate, requests)
            return measures.get(rate) is not None

        capacity = layout.nodes * self.arithmetic.node_per_s
        return measures.get(highest(passes, guess, spread=spread, floor=capacity / 100, ceiling=4 * capacity))

    def _try(self, layout: Layout, rate: float, requests: int) -> Measure | None:
        share = rate / layout.scale
        duration_s = self.duration_s or self._window_s(share, requests)
        start_s = min(self.warmup_s, max(self.arithmetic.answer_s, _MOST_REQUESTS / 4 / share))
        end_s = start_s + duration_s
        # The load goes on for a while, or the last answers that count would have the nodes to themselves.
        arrivals = self.workload.arrivals(share, end_s + self.arithmetic.answer_s / 2)
        if not any(start_s <= arrival.at_s < end_s for arrival in arrivals):
            raise _Silence
        scenario = Scenario(
            self.profile,
            layout.simulated_counts,
            self.slo,
            planner=layout.kind is Kind.PLANNER,
            link_bytes_per_s=self.link_bytes_per_s,
            remote_prefill_min_tokens=self.remote_prefill_min_tokens,
        )
        result = simulate(
            scenario, arrivals, group_of=lambda arrival: 0 if start_s <= arrival.at_s < end_s else None, stop_early=True
        )
        return _measure(layout, rate, duration_s, result) if result.attains else None

    def _window_s(self, rate: float, requests: int) -> float:
        if isinstance(self.workload, Traced):
            trace = self.workload.trace
            ample_s = min(min(requests, len(trace)) / rate, length_s(trace))
        else:
            ample_s = _POISSON_REQUESTS / rate
        least_s = max(min(_SHORTEST_S, _MOST_REQUESTS / rate), 2 * self.arithmetic.answer_s, 100 / rate)
        return max(least_s, min(max(ample_s, _TTFTS_IN_WINDOW * self.slo.ttft_s), _LONGEST_S, _MOST_REQUESTS / rate))


def _measure(layout: Layout, rate: float, duration_s: float, result: Result) -> Measure:
    requests = result.requests
    ttfts_s = sorted(request.ttft_s for request in requests)
    tpots_s = sorted(request.tpot_s for request in requests if request.output_len > 1 and request.last_s < math.inf)
    return Measure(
        layout,
        rate,
        duration_s,
        len(requests),
        result.attainment,
        result.longest_tenth_attainment,
        [1000 * ttfts_s[math.ceil(len(ttfts_s) * percentile / 100) - 1] for percentile in range(1, 100)],
        1000 * tpots_s[len(tpots_s) // 2] if tpots_s else math.nan,
        result.roles,
        [(at_s, decision.reason) for at_s, decision in result.decisions],
    )
