"""Random weights. Each tensor is drawn whole from its name and the seed, so every way of sharding is one model."""

import zlib
from collections.abc import Iterable

from pdserve.engine.models.checkpoint import Part, Tensors
from pdserve.engine.models.decoder import Tensor


class DummyWeights:
    def __init__(self, seed: int, tensors: Tensors, *, sparse: bool) -> None:
        self._seed = seed
        self._tensors = tensors
        # Random attention averages a sequence into one vector, which would send all its tokens to the same experts.
        # A loud embedding keeps them apart, and without a bias the router spreads them evenly, as training does.
        self._stds = {"embed_tokens.weight": 4.0, "e_score_correction_bias": 0.0} if sparse else {}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], part: Part = (), *, wide: bool = False) -> Tensor:
        mean = 1.0 if name.endswith(("norm.weight", "norm.0.weight")) else 0.0
        std = next((std for ending, std in self._stds.items() if name.endswith(ending)), 0.02)
        whole = self._tensors.normal(shape, mean, std, zlib.crc32(name.encode(), self._seed))
        return self._tensors.adopt(whole[part] if part else whole, wide=wide)

    def skip(self, names: Iterable[str]) -> None:
        pass

    def finish(self, unused_prefixes: tuple[str, ...]) -> str:
        return f"dummy-{self._tensors.framework}-{self._seed}"
