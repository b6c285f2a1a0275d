"""A decoder layer: a norm and a mixer, and then a norm and an MLP or a mixture of experts.

A mixer is the part of a layer that combines a token with those before it, such as attention. A new kind needs:

- a file in this folder with a `MixerSpec`, as `grouped_attention.py` is;
- a kernel for each backend, listed in `backends/mixer_kernels.py`;
- a family in `models/families/` whose `read_mixers` returns it.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from pdserve.engine.cache.groups import LayerCache
from pdserve.engine.layers.ops import Ops, Tensor
from pdserve.engine.layers.weights import TensorTarget, WeightMap, Weights, whole_tensor
from pdserve.engine.models.shard import Shard

# A mixer and an MLP each apply the norm before them, so that a backend can fuse it with their first projection.
MIXER_NORM = TensorTarget("mixer_norm")
MLP_NORM = TensorTarget("mlp_norm")

# The hidden state is passed on as two terms of a sum, which the next norm adds up. The second may be absent.
HiddenState = tuple[Tensor, Tensor | None]


class MixerSpec(Protocol):
    """A frozen dataclass that describes the mixer of the whole model. A `Shard` selects one rank's part of it."""

    kind: ClassVar[str]  # Each backend's kernel for it is registered under this name.

    @property
    def num_weights(self) -> int:
        """The number of values in its matrices."""

    @property
    def multiplies_per_pair(self) -> int:
        """The multiplications for each query-key pair."""

    def describe(self) -> dict[str, Any]:
        """Returns everything that decides its result, given the weights. The model's identity is hashed from it."""

    def divided_sizes(self, shard: Shard) -> dict[str, int]:
        """Returns the sizes that the ranks divide equally, each under the words by which an error names it."""

    def cache(self, shard: Shard) -> LayerCache | None:
        """Returns what it stores of each token, or None if it stores nothing."""

    def weights(self, shard: Shard) -> list[WeightMap]:
        """Returns its tensors, under names that are relative to the layer."""

    def fill_cache(self, ops: Ops, layer: "Layer", x: Tensor, residual: Tensor | None) -> None:
        """Does only as much of `forward` as it takes to write the step's tokens to the cache."""

    def forward(
        self, ops: Ops, layer: "Layer", x: Tensor, residual: Tensor | None, *, sampled_only: bool
    ) -> HiddenState:
        """With `sampled_only`, it caches every token but returns only the rows that `Ops.sampled_rows` keeps."""


class FeedForwardSpec(Protocol):
    """An MLP or a mixture of experts. Its methods are like those of `MixerSpec`."""

    @property
    def num_weights(self) -> int: ...

    @property
    def num_active_weights(self) -> int:
        """The number of values in the matrices that one token is multiplied with."""

    def divided_sizes(self, shard: Shard) -> dict[str, int]: ...

    def weights(self, shard: Shard) -> list[WeightMap]: ...

    def forward(self, ops: Ops, weights: Weights, x: Tensor, residual: Tensor | None) -> HiddenState: ...


@dataclass(frozen=True)
class LayerSpec:
    prefix: str  # How the names of its tensors begin, such as "model.layers.0".
    hidden_size: int
    mixer: MixerSpec
    mlp: FeedForwardSpec

    def weights(self, shard: Shard) -> list[WeightMap]:
        maps = [
            whole_tensor("input_layernorm.weight", (self.hidden_size,), MIXER_NORM),
            *self.mixer.weights(shard),
            whole_tensor("post_attention_layernorm.weight", (self.hidden_size,), MLP_NORM),
            *self.mlp.weights(shard),
        ]
        return [weight_map.under(self.prefix) for weight_map in maps]


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """One rank's part of a layer, with its weights loaded."""

    index: int  # Its place in `ModelSpec.running_layers`.
    spec: LayerSpec
    weights: Weights

    def fill_cache(self, ops: Ops, x: Tensor, residual: Tensor | None) -> None:
        self.spec.mixer.fill_cache(ops, self, x, residual)

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None, *, sampled_only: bool = False) -> HiddenState:
        x, residual = self.spec.mixer.forward(ops, self, x, residual, sampled_only=sampled_only)
        return self.spec.mlp.forward(ops, self.weights, x, residual)
