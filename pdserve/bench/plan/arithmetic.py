"""Estimates a load without simulating it. The estimates are optimistic, because they are used to rule layouts out."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pdserve.bench.goodput import ATTAINMENT, Slo, allowed_misses
from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival
from pdserve.bench.report.wording import figure
from pdserve.common.profile import Profile
from pdserve.common.steptime import Work


@dataclass(frozen=True)
class Arithmetic:
    mean_input_len: float
    mean_output_len: float
    node_per_s: float  # The requests a second that one node could serve in full steps, if latency did not matter.
    decode_per_s: float  # The requests a second that one node could decode within the ITL target, given their KV.
    long_answer_s: float  # How long an answer of the 90th percentile takes on a busy node.
    unservable: str  # Which requests miss the SLO even on an idle node, and why. It is empty if none do.
    is_hopeless: bool  # Whether too many requests are unservable for any layout to meet the SLO.

    @property
    def obstacle(self) -> str | None:
        """Why no number of nodes meets the SLO, or None if some may."""
        return self.unservable if self.is_hopeless else None

    def decode_limit_per_s(self, decode_nodes: int) -> float:
        """The rate above which so many nodes could not decode even the requests that must meet the SLO."""
        return decode_nodes * self.decode_per_s / ATTAINMENT


def work_out(requests: Sequence[Arrival], profile: Profile, slo: Slo) -> Arithmetic:
    counter = profile.counter
    # The cost of a token in the step size that is most efficient.
    token_s = min(time_s / tokens for tokens, time_s in zip(profile.curve_tokens, profile.curve_s, strict=True))
    prefills_s = [
        (request.input_len - cached) * token_s + counter.pairs(cached, request.input_len - cached) * profile.pair_s
        for request, cached in zip(requests, _cached_tokens(requests), strict=True)
    ]
    decode_steps = fmean(request.output_len - 1 for request in requests)
    # An answer's decodes read as many keys as a chunk of those tokens has pairs, if it starts half a token later.
    answer_keys = fmean(counter.pairs(request.input_len + 0.5, request.output_len - 1) for request in requests)
    context_keys = round(answer_keys / decode_steps) if decode_steps else 1

    def step_s(batch: int) -> float:
        keys = batch * (context_keys + counter.state_keys)
        return profile.step_s(Work(tokens=batch, keys=keys, pairs=0, sequences=batch))

    # Shared prefixes take room only once, so in a load that has them only a state is sure to be a sequence's own.
    has_shared_prefixes = any(request.hash_ids for request in requests)
    own_keys = counter.state_size + (0 if has_shared_prefixes else context_keys)
    max_batch_by_kv = profile.kv_tokens / own_keys if own_keys else math.inf
    max_batch = int(min(profile.max_num_seqs, max_batch_by_kv))
    batch = max((size for size in range(1, max_batch + 1) if step_s(size) <= slo.itl_s), default=1)
    decode_s = decode_steps * step_s(batch) / batch
    long_answer_len = sorted(request.output_len for request in requests)[len(requests) * 9 // 10]
    max_len = profile.longest_sequence(profile.block_size)
    causes = Counter(
        _why_unservable(request, prefill_s, profile, slo, max_len)
        for request, prefill_s in zip(requests, prefills_s, strict=True)
    )
    del causes[None]
    shares = " and ".join(f"{count / len(requests):.1%} {cause}" for cause, count in causes.items())
    return Arithmetic(
        mean_input_len=fmean(request.input_len for request in requests),
        mean_output_len=decode_steps + 1,
        node_per_s=1 / (fmean(prefills_s) + decode_s),
        decode_per_s=1 / decode_s if decode_s else math.inf,
        long_answer_s=long_answer_len * step_s(batch),
        unservable=f"of the requests, {shares}" if shares else "",
        is_hopeless=causes.total() > allowed_misses(len(requests)),
    )


def _cached_tokens(requests: Sequence[Arrival]) -> list[int]:
    """The tokens of each prompt that a cache of unlimited size would hold."""
    seen: set[int] = set()
    cached = []
    for request in requests:
        hits = sum(hash_id in seen for hash_id in request.hash_ids)
        cached.append(min(hits * TOKENS_PER_HASH, request.input_len - 1))
        seen.update(request.hash_ids)
    return cached


def _why_unservable(request: Arrival, prefill_s: float, profile: Profile, slo: Slo, max_len: int) -> str | None:
    floor_s = profile.curve_s[0]
    if request.input_len + request.output_len > max_len:
        return f"are longer than the {max_len:,} tokens that a node takes"
    if max(prefill_s, floor_s) > slo.ttft_s:
        return "take an idle node longer than --slo-ttft-ms to prefill"
    keys = profile.counter.keys(request.input_len - 1, 1)
    lone_decode_s = profile.step_s(Work(tokens=1, keys=keys, pairs=0, sequences=1))
    if request.output_len > 1 and lone_decode_s > slo.itl_s:
        detail = f"the shortest step takes {figure(1000 * floor_s)} ms" if floor_s > slo.itl_s else "even alone"
        return f"decode more slowly than --slo-itl-ms ({detail})"
    return None
