"""Counter-based sampling in plain NumPy. It defines what the `cuda` backend's kernel computes.

The token is the argmax of logit / temperature + Gumbel noise, and the noise depends only on the seed, the position
and the token's id. There is no generator state, so a sequence gives the same text on any node and in any batch.
"""

import numpy as np
from numpy.typing import NDArray

from pdserve.common.sampling import MIN_TEMPERATURE, Sampling

_MASK_64 = (1 << 64) - 1
_MASK_32 = (1 << 32) - 1


def noise_key(seed: int, position: int) -> int:
    """Returns the 64 bits from which the noise at a position follows. The constants are those of SplitMix64."""
    state = _mix64(seed) + (position + 1) * 0x9E3779B97F4A7C15
    return _mix64(state & _MASK_64)


def gumbel_noise(key: int, tokens: NDArray[np.uint32]) -> NDArray[np.float32]:
    bits = _mix32(tokens ^ np.uint32(key & _MASK_32))
    bits = _mix32(bits + np.uint32(key >> 32))
    # This keeps 23 bits. With 24, the uniform value could round to 1 in FP32, and the noise to infinity.
    uniform = ((bits >> 9).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    return -np.log(-np.log(uniform))


def scores(logits: NDArray[np.float32], sampling: Sampling, position: int) -> NDArray[np.float32]:
    """Returns the scores whose argmax is the token at `position`.

    Top-p is applied last. Tokens with equal logits are either all kept or all cut.
    """
    if sampling.temperature < MIN_TEMPERATURE:
        return logits
    scaled = (logits - logits.max()) / np.float32(sampling.temperature)
    if sampling.min_p > 0:
        scaled[scaled < np.log(sampling.min_p)] = -np.inf
    if 0 < sampling.top_k < len(scaled):
        kth_largest = np.partition(scaled, -sampling.top_k)[-sampling.top_k]
        scaled[scaled < kth_largest] = -np.inf
    if sampling.top_p < 1:
        descending = -np.sort(-scaled)
        mass = np.cumsum(np.exp(descending), dtype=np.float64)
        last_kept = min(np.searchsorted(mass, sampling.top_p * mass[-1]), len(mass) - 1)
        scaled[scaled < descending[last_kept]] = -np.inf
    noise = gumbel_noise(noise_key(sampling.seed, position), np.arange(len(scaled), dtype=np.uint32))
    return np.asarray(scaled + noise)


def _mix64(x: int) -> int:
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return x ^ (x >> 31)


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The constants are those of MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ (x >> 16), np.uint32)
