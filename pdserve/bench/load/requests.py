"""Makes the requests of a run: when each is due, its random prompt and the length of its answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from pdserve.bench.load.traces import TOKENS_PER_HASH, Arrival

# Each use of the seed draws from its own random stream, so that one prompt does not depend on the others.
_TIMES_STREAM = 0
_OWN_TOKENS_STREAM = 1
_SHARED_TOKENS_STREAM = 2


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
            prompt += self._random_tokens(_SHARED_TOKENS_STREAM, hash_id, TOKENS_PER_HASH)
        del prompt[arrival.input_len :]
        position = index % len(self)  # A negative index must give the same prompt as the positive one.
        prompt += self._random_tokens(_OWN_TOKENS_STREAM, position, arrival.input_len - len(prompt))
        return Request(at_s=arrival.at_s, prompt=prompt, max_tokens=arrival.output_len)

    def _random_tokens(self, stream: int, key: int, count: int) -> list[int]:
        rng = np.random.default_rng([self.seed, stream, key])
        tokens: list[int] = rng.integers(0, self.vocab_size, count).tolist()
        return tokens


def poisson_arrivals(count: int, input_len: int, output_len: int, *, seed: int, rate: float) -> list[Arrival]:
    """Returns Poisson arrivals at `rate` a second, of which the first is at 0. An infinite rate puts all at 0."""
    rng = np.random.default_rng([seed, _TIMES_STREAM])
    times_s = rng.exponential(1 / rate, count).cumsum()
    return [Arrival(float(at_s - times_s[0]), input_len, output_len) for at_s in times_s]


def synthetic(
    count: int, input_len: int, output_len: int, *, vocab_size: int, seed: int, rate: float = math.inf
) -> list[Request]:
    arrivals = poisson_arrivals(count, input_len, output_len, seed=seed, rate=rate)
    return list(Load(arrivals, vocab_size, seed))


def from_trace(
    trace: Sequence[Arrival], *, vocab_size: int, seed: int, duration_s: float | None = None, speed: float = 1.0
) -> Load:
    """Returns the first `duration_s` of a trace, by the trace's own clock, replayed `speed` times as fast."""
    kept = (arrival for arrival in trace if duration_s is None or arrival.at_s < duration_s)
    return Load([arrival._replace(at_s=arrival.at_s / speed) for arrival in kept], vocab_size, seed)
