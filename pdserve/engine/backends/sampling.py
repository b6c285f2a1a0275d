"""Counter-based sampling, as plain NumPy. It defines what the `cuda` backend's kernel computes.

The token is the argmax of logit / temperature + Gumbel noise, and the noise depends only on the seed, the position
and the token's id. There is no generator state, so a sequence gives the same text on any node and in any batch.
"""

import numpy as np
from numpy.typing import NDArray

from pdserve.common.sampling import MIN_TEMPERATURE, Sampling

_MASK = (1 << 64) - 1


def _mix64(x: int) -> int:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def noise_key(seed: int, position: int) -> int:
    """64 bits; the constants are SplitMix64's."""
    return _mix64(_mix64(seed) + (position + 1) * 0x9E3779B97F4A7C15 & _MASK)


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The constants are those of MurmurHash3's finalizer."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16, np.uint32)


def gumbel_noise(key: int, tokens: NDArray[np.uint32]) -> NDArray[np.float32]:
    bits = _mix32(_mix32(tokens ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    # With 24 bits the uniform could round to 1 in FP32, and the noise to infinity.
    uniform = ((bits >> 9).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    return -np.log(-np.log(uniform))


def scores(logits: NDArray[np.float32], sampling: Sampling, position: int) -> NDArray[np.float32]:
    """What the token at `position` is the argmax of. Top-p comes last, and equal logits stay or go together."""
    if sampling.temperature < MIN_TEMPERATURE:
        return logits
    scaled = (logits - logits.max()) / np.float32(sampling.temperature)
    if sampling.min_p > 0:
        scaled[scaled < np.log(sampling.min_p)] = -np.inf
    if 0 < sampling.top_k < len(scaled):
        scaled[scaled < np.partition(scaled, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        descending = -np.sort(-scaled)
        mass = np.cumsum(np.exp(descending), dtype=np.float64)
        scaled[scaled < descending[min(np.searchsorted(mass, sampling.top_p * mass[-1]), len(mass) - 1)]] = -np.inf
    noise = gumbel_noise(noise_key(sampling.seed, position), np.arange(len(scaled), dtype=np.uint32))
    return np.asarray(scaled + noise)
