"""Random weights. Each tensor is drawn whole from its name and the seed, so every sharding gives the same model."""

import zlib
from collections.abc import Iterable

from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.checkpoint import Part, Tensors

_DEFAULT_STD = 0.02
# Random attention averages a sequence into one vector, which would send all of its tokens to the same experts. A large
# embedding keeps the tokens apart, and a router without a bias then spreads them evenly, as a trained one does.
_STDS_WITH_EXPERTS = {"embed_tokens.weight": 4.0, "e_score_correction_bias": 0.0}


class DummyWeights:
    def __init__(self, seed: int, tensors: Tensors, *, has_experts: bool) -> None:
        self._seed = seed
        self._tensors = tensors
        self._stds_by_suffix = _STDS_WITH_EXPERTS if has_experts else {}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        mean = 1.0 if name.endswith(("norm.weight", "norm.0.weight")) else 0.0
        std = next((std for suffix, std in self._stds_by_suffix.items() if name.endswith(suffix)), _DEFAULT_STD)
        whole = self._tensors.normal(shape, mean=mean, std=std, seed=zlib.crc32(name.encode(), self._seed))
        return self._tensors.adopt(whole[part] if part else whole, wide=wide)

    def skip(self, names: Iterable[str]) -> None:
        pass

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        return f"dummy-{self._tensors.framework}-{self._seed}"
