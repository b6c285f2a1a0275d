"""What can be said of a load without simulating it. It errs towards hope, since it is used to rule things out."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pdserve.bench.goodput import ATTAINMENT, Slo, allowed_misses
from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival
from pdserve.bench.report.wording import figure
from pdserve.common.profile import Profile
from pdserve.common.steptime import Work, chunk_pairs


@dataclass(frozen=True)
class Arithmetic:
    input_len: float  # the mean
    output_len: float
    node_per_s: float  # the requests that one node could serve in full steps, with no thought for latency
    decode_per_s: float  # those whose answers one node could write within the gap, given their KV
    answer_s: float  # how long a long answer takes on a busy node
    unservable: str  # which requests miss the SLO even on an idle node, and why; or empty
    is_hopeless: bool  # whether those are too many

    @property
    def obstacle(self) -> str | None:
        """Why no number of nodes meets the SLO."""
        return self.unservable if self.is_hopeless else None

    def decode_limit_per_s(self, decode_nodes: int) -> float:
        """Above this, those nodes could not keep up even with only the requests that must meet the SLO."""
        return decode_nodes * self.decode_per_s / ATTAINMENT


def work_out(requests: Sequence[Arrival], profile: Profile, slo: Slo) -> Arithmetic:
    token_s = min(time_s / tokens for tokens, time_s in zip(profile.curve_tokens, profile.curve_s, strict=True))
    prefills_s = [
        (request.input_len - cached) * token_s + chunk_pairs(cached, request.input_len - cached) * profile.pair_s
        for request, cached in zip(requests, _cached_tokens(requests), strict=True)
    ]
    steps = fmean(request.output_len - 1 for request in requests)
    keys = fmean((request.output_len - 1) * (request.input_len + request.output_len / 2) for request in requests)
    context = round(keys / steps) if steps else 1

    def step_s(batch: int) -> float:
        return profile.step_s(Work(batch, batch * context, 0, batch))

    # Shared prefixes take room only once.
    room = math.inf if any(request.hash_ids for request in requests) else profile.kv_tokens / context
    largest = int(min(profile.max_num_seqs, room))
    batch = max((size for size in range(1, largest + 1) if step_s(size) <= slo.itl_s), default=1)
    decode_s = steps * step_s(batch) / batch
    long_answer = sorted(request.output_len for request in requests)[len(requests) * 9 // 10]
    causes = Counter(_why_unservable(*each, profile, slo) for each in zip(requests, prefills_s, strict=True))
    del causes[None]
    shares = " and ".join(f"{count / len(requests):.1%} {cause}" for cause, count in causes.items())
    return Arithmetic(
        input_len=fmean(request.input_len for request in requests),
        output_len=steps + 1,
        node_per_s=1 / (fmean(prefills_s) + decode_s),
        decode_per_s=1 / decode_s if decode_s else math.inf,
        answer_s=long_answer * step_s(batch),
        unservable=shares and f"of the requests, {shares}",
        is_hopeless=causes.total() > allowed_misses(len(requests)),
    )


def _cached_tokens(requests: Sequence[Arrival]) -> list[int]:
    """For each, what a cache that forgot nothing would hold."""
    seen: set[int] = set()
    cached = []
    for request in requests:
        hits = sum(hash_id in seen for hash_id in request.hash_ids)
        cached.append(min(hits * TOKENS_PER_HASH, request.input_len - 1))
        seen.update(request.hash_ids)
    return cached


def _why_unservable(request: Arrival, prefill_s: float, profile: Profile, slo: Slo) -> str | None:
    longest = min(profile.max_model_len, profile.kv_tokens)
    floor_s = profile.curve_s[0]
    if request.input_len + request.output_len > longest:
        return f"are longer than the {longest:,} tokens that a node takes"
    if max(prefill_s, floor_s) > slo.ttft_s:
        return "take an idle node longer than --slo-ttft-ms to prefill"
    if request.output_len > 1 and profile.step_s(Work(1, request.input_len, 0, 1)) > slo.itl_s:
        alone = f"the shortest step takes {figure(1000 * floor_s)} ms" if floor_s > slo.itl_s else "even alone"
        return f"decode more slowly than --slo-itl-ms ({alone})"
    return None
