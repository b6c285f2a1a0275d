"""The two metrics that change with every token. The library's own types take a lock for each change, and the two
together would be a tenth of the router's work."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

GAP_SECONDS = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0, 2.5, 5.0, 10.0)

_BOUNDS = [*map(floatToGoString, GAP_SECONDS), "+Inf"]


class TokenCounts:
    __slots__ = ("gaps", "gaps_s", "without_gap")

    def __init__(self) -> None:
        self.without_gap = 0  # first tokens, and those after a pause
        self.gaps = [0] * len(_BOUNDS)
        self.gaps_s = 0.0

    def add_after(self, gap_s: float) -> None:
        self.gaps[bisect_left(GAP_SECONDS, gap_s)] += 1
        self.gaps_s += gap_s


class TokenMetrics(Collector):
    def __init__(self) -> None:
        self.by_model: defaultdict[str, TokenCounts] = defaultdict(TokenCounts)

    def collect(self) -> Iterator[Metric]:
        gaps = HistogramMetricFamily("vllm:inter_token_latency_seconds", "Between two tokens.", labels=["model_name"])
        tokens = CounterMetricFamily("vllm:generation_tokens", "Tokens generated.", labels=["model_name"])
        for model, counts in self.by_model.items():
            gaps.add_metric([model], list(zip(_BOUNDS, accumulate(counts.gaps), strict=True)), counts.gaps_s)
            tokens.add_metric([model], counts.without_gap + sum(counts.gaps))
        yield from (gaps, tokens)
