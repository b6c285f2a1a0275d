"""The question that `pdctl plan` is asked, and the simulated trials that answer it. The trials run in workers."""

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

# The simulator's time grows with the requests, so a trial aims at this many: for the fewest nodes and for goodput with
# a trace, and for either with Poisson times. A trace needs more, because it has bursts to sample.
_SIZING_REQUESTS = 30_000
_GOODPUT_REQUESTS = 8_000
_POISSON_REQUESTS = 3_000
# Very long prompts cost the simulator time by their length, so a trial for goodput aims at no more prompt tokens.
_GOODPUT_TOKENS = 32e6
# This limit shortens even the shortest window, for loads of very many small requests.
_MAX_REQUESTS = 60_000
_MIN_REQUESTS = 100
# The planner needs this long to find its split.
_WARMUP_S = 15.0
_MIN_WINDOW_S = 40.0
_MAX_WINDOW_S = 7200.0
# An overload of x builds a queue of x times the window. In a window of 20 TTFT targets, 5% too much is therefore seen.
_TTFTS_IN_WINDOW = 20


class _EmptyWindow(Exception):
    """A trial had no request to count, so it says nothing of the layout."""


@dataclass(frozen=True)
class Measure:
    """A simulation of one layout at one rate that met the SLO."""

    layout: Layout
    rate_per_s: float  # The mean rate of the load, which a stretch of a trace can fall short of or exceed.
    duration_s: float  # The length of the window that counted.
    requests: int  # Those that arrived in the window.
    attainment: float
    longest_tenth_attainment: float
    ttft_percentiles_ms: list[float]  # The 1st to the 99th. A request that no node takes has an infinite TTFT.
    tpot_p50_ms: float
    roles: list[tuple[float, Counts]]
    decisions: list[tuple[float, str]]

    @property
    def offered_per_s(self) -> float:
        """The rate that the layout was shown to serve. `pdctl bench` counts its goodput in the same way."""
        return self.requests / self.duration_s * self.layout.scale

    @property
    def ttft_p50_ms(self) -> float:
        return self.ttft_percentiles_ms[50 - 1]

    @property
    def ttft_p90_ms(self) -> float:
        return self.ttft_percentiles_ms[90 - 1]


@dataclass(frozen=True)
class Study:
    workload: Workload
    rate_per_s: float  # The load to be served.
    profile: Profile
    slo: Slo
    arithmetic: Arithmetic
    link_bytes_per_s: float
    remote_prefill_min_tokens: int
    duration_s: float | None = None

    @property
    def warmup_s(self) -> float:
        """The warm-up lasts at least as long as a long answer, since batches grow until the first answers end."""
        return max(_WARMUP_S, self.arithmetic.long_answer_s)

    def serve(self, layout: Layout) -> Measure | None:
        """Simulates the layout under the study's load. Returns None if it misses the SLO."""
        try:
            return self._trial(layout, self.rate_per_s, _SIZING_REQUESTS)
        except _EmptyWindow:
            raise UserError("no request of the load falls in the time that counts; raise --duration") from None

    def goodput(self, layout: Layout, guess: float, spread: float) -> Measure | None:
        """Returns the best trial, or None if even a hundredth of what the nodes could compute misses the SLO."""
        measures: dict[float, Measure | None] = {}
        requests = min(_GOODPUT_REQUESTS, round(_GOODPUT_TOKENS / self.arithmetic.mean_input_len))

        def passes(rate: float) -> bool:
            with suppress(_EmptyWindow):
                measures[rate] = self._trial(layout, rate, requests)
            return measures.get(rate) is not None

        capacity = layout.nodes * self.arithmetic.node_per_s
        best_rate = highest(passes, guess, spread=spread, floor=capacity / 100, ceiling=4 * capacity)
        return measures.get(best_rate)

    def _trial(self, layout: Layout, rate: float, requests: int) -> Measure | None:
        simulated_rate = rate / layout.scale
        duration_s = self.duration_s or self._window_s(simulated_rate, requests)
        # At very high rates the warm-up is cut short, to a quarter of the limit on requests.
        start_s = min(self.warmup_s, max(self.arithmetic.long_answer_s, _MAX_REQUESTS / 4 / simulated_rate))
        end_s = start_s + duration_s
        # The load goes on for a while, or the last answers that count would have the nodes to themselves.
        arrivals = self.workload.arrivals(simulated_rate, end_s + self.arithmetic.long_answer_s / 2)
        if not any(start_s <= arrival.at_s < end_s for arrival in arrivals):
            raise _EmptyWindow
        scenario = Scenario(
            profile=self.profile,
            counts=layout.simulated_counts,
            slo=self.slo,
            planner=layout.kind is Kind.PLANNER,
            link_bytes_per_s=self.link_bytes_per_s,
            remote_prefill_min_tokens=self.remote_prefill_min_tokens,
        )
        result = simulate(
            scenario, arrivals, group_of=lambda arrival: 0 if start_s <= arrival.at_s < end_s else None, stop_early=True
        )
        return _measure(layout, rate, duration_s, result) if result.attains else None

    def _window_s(self, rate: float, requests: int) -> float:
        """How long a trial counts arrivals, if it aims at `requests` of a trace."""
        if isinstance(self.workload, Traced):
            trace = self.workload.trace
            wanted_s = min(min(requests, len(trace)) / rate, length_s(trace))
        else:
            wanted_s = _POISSON_REQUESTS / rate
        wanted_s = max(wanted_s, _TTFTS_IN_WINDOW * self.slo.ttft_s)
        max_s = min(_MAX_WINDOW_S, _MAX_REQUESTS / rate)
        min_s = max(min(_MIN_WINDOW_S, max_s), 2 * self.arithmetic.long_answer_s, _MIN_REQUESTS / rate)
        return max(min_s, min(wanted_s, max_s))


def _measure(layout: Layout, rate: float, duration_s: float, result: Result) -> Measure:
    requests = result.requests
    ttfts_s = sorted(request.ttft_s for request in requests)
    tpots_s = sorted(request.tpot_s for request in requests if request.output_len > 1 and request.last_s < math.inf)
    ranks = [math.ceil(len(ttfts_s) * percentile / 100) for percentile in range(1, 100)]
    return Measure(
        layout=layout,
        rate_per_s=rate,
        duration_s=duration_s,
        requests=len(requests),
        attainment=result.attainment,
        longest_tenth_attainment=result.longest_tenth_attainment,
        ttft_percentiles_ms=[1000 * ttfts_s[rank - 1] for rank in ranks],
        tpot_p50_ms=1000 * tpots_s[len(tpots_s) // 2] if tpots_s else math.nan,
        roles=result.roles,
        decisions=[(at_s, decision.reason) for at_s, decision in result.decisions],
    )
