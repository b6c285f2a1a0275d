"""Makes the requests of a run: when each is due, its random prompt and the length of its answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival

# Each use of the seed draws from a stream of its own, so that one prompt does not depend on the others.
_TIMES, _OWN_TOKENS, _SHARED_TOKENS = range(3)


@dataclass(frozen=True, slots=True)
class Request:
    at_s: float
    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Load(Sequence[Request]):
    """Requests whose prompts are made on demand, since an hour of a trace can hold 150 million tokens."""

    arrivals: Sequence[Arrival]
    vocab_size: int
    seed: int

    def __len__(self) -> int:
        return len(self.arrivals)

    @overload
    def __getitem__(self, index: int) -> Request: ...
    @overload
    def __getitem__(self, index: slice) -> list[Request]: ...
    def __getitem__(self, index: int | slice) -> Request | list[Request]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        arrival = self.arrivals[index]
        prompt: list[int] = []
        for hash_id in arrival.hash_ids:
            prompt += self._tokens(_SHARED_TOKENS, hash_id, TOKENS_PER_HASH)
        del prompt[arrival.input_len :]
        prompt += self._tokens(_OWN_TOKENS, index % len(self), arrival.input_len - len(prompt))
        return Request(arrival.at_s, prompt, arrival.output_len)

    def _tokens(self, stream: int, key: int, count: int) -> list[int]:
        tokens: list[int] = np.random.default_rng([self.seed, stream, key]).integers(0, self.vocab_size, count).tolist()
        return tokens


def poisson_arrivals(count: int, input_len: int, output_len: int, *, seed: int, rate: float) -> list[Arrival]:
    """Arrivals of one shape at a mean of `rate` a second, the first at 0. An infinite rate puts all at 0."""
    times_s = np.random.default_rng([seed, _TIMES]).exponential(1 / rate, count).cumsum()
    return [Arrival(float(at_s - times_s[0]), input_len, output_len) for at_s in times_s]


def synthetic(
    count: int, input_len: int, output_len: int, *, vocab_size: int, seed: int, rate: float = math.inf
) -> list[Request]:
    return list(Load(poisson_arrivals(count, input_len, output_len, seed=seed, rate=rate), vocab_size, seed))


def from_trace(
    trace: Sequence[Arrival], *, vocab_size: int, seed: int, duration_s: float | None = None, speed: float = 1.0
) -> Load:
    """The first `duration_s` of a trace, by the trace's own clock, replayed `speed` times as fast."""
    kept = (arrival for arrival in trace if duration_s is None or arrival.at_s < duration_s)
    return Load([arrival._replace(at_s=arrival.at_s / speed) for arrival in kept], vocab_size, seed)
