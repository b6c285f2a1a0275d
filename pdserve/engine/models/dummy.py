"""Random weights. Each tensor is drawn whole from its name and the seed, so every sharding gives the same model."""

import zlib
from collections.abc import Iterable

from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.checkpoint import Part, Tensors

# The mean and the standard deviation of a tensor, by how its name ends.
_DEFAULT = (0.0, 0.02)
_NORM = (1.0, 0.02)
_DISTRIBUTIONS = {
    # As in a trained model, some heads of a recurrent layer forget within a few tokens, and others within hundreds.
    "A_log": (1.0, 1.0),
    "dt_bias": (-4.5, 1.0),
    "conv1d.weight": (0.0, 0.3),
    "sinks": (1.0, 1.0),
}
# Random attention averages a sequence into one vector, which would send all of its tokens to the same experts. A large
# embedding keeps the tokens apart, and a router without a bias then spreads them evenly, as a trained one does.
_WITH_EXPERTS = {"embed_tokens.weight": (0.0, 4.0), "e_score_correction_bias": (0.0, 0.0), "router.bias": (0.0, 0.0)}


class DummyWeights:
    def __init__(self, seed: int, tensors: Tensors, *, has_experts: bool) -> None:
        self._seed = seed
        self._tensors = tensors
        self._distributions = _DISTRIBUTIONS | _WITH_EXPERTS if has_experts else _DISTRIBUTIONS

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        default = _NORM if "norm" in name else _DEFAULT
        mean, std = next((found for suffix, found in self._distributions.items() if name.endswith(suffix)), default)
        whole = self._tensors.normal(shape, mean=mean, std=std, seed=zlib.crc32(name.encode(), self._seed))
        return self._tensors.adopt(whole[part] if part else whole, wide=wide)

    def skip(self, names: Iterable[str]) -> None:
        pass

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        return f"dummy-{self._tensors.framework}-{self._seed}"
