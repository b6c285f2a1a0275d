"""The two metrics that change with every token.

The library's own types take a lock for each change, which for these two would be a tenth of the router's work.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

ITL_BUCKETS_S = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0, 2.5, 5.0, 10.0)

_BUCKET_LABELS = [*map(floatToGoString, ITL_BUCKETS_S), "+Inf"]


class TokenCounts:
    __slots__ = ("itl_buckets", "itl_sum_s", "without_itl")

    def __init__(self) -> None:
        self.without_itl = 0  # First tokens, and those after a pause, have no ITL.
        self.itl_buckets = [0] * len(_BUCKET_LABELS)
        self.itl_sum_s = 0.0

    def add_itl(self, itl_s: float) -> None:
        self.itl_buckets[bisect_left(ITL_BUCKETS_S, itl_s)] += 1
        self.itl_sum_s += itl_s


class TokenMetrics(Collector):
    def __init__(self) -> None:
        self.by_model: defaultdict[str, TokenCounts] = defaultdict(TokenCounts)

    def collect(self) -> Iterator[Metric]:
        itl = HistogramMetricFamily("vllm:inter_token_latency_seconds", "Between two tokens.", labels=["model_name"])
        tokens = CounterMetricFamily("vllm:generation_tokens", "Tokens generated.", labels=["model_name"])
        for model, counts in self.by_model.items():
            buckets = list(zip(_BUCKET_LABELS, accumulate(counts.itl_buckets), strict=True))
            itl.add_metric([model], buckets, counts.itl_sum_s)
            tokens.add_metric([model], counts.without_itl + sum(counts.itl_buckets))
        yield from (itl, tokens)
