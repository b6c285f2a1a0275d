"""A decoder layer: a norm and a mixer, and then a norm and an MLP or a mixture of experts.

A mixer is the part of a layer that combines a token with those before it, such as attention. A new kind needs:

- a file in this folder with a `MixerSpec`, as `grouped_attention.py` is;
- a kernel for each backend, listed in `backends/mixer_kernels.py`;
- a family in `models/families/` whose `read_mixers` returns it.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, cast

from pdserve.engine.cache.groups import LayerCache
from pdserve.engine.layers.ops import Linear, Ops, Tensor
from pdserve.engine.layers.weights import NormTarget, WeightMap, Weights, whole_tensor
from pdserve.engine.models.shard import Shard

# A mixer and an MLP each apply the norm before them, so that a backend can fuse it with their first projection.
MIXER_NORM = NormTarget("mixer_norm")
MLP_NORM = NormTarget("mlp_norm")
_MIXER_OUTPUT_NORM = NormTarget("mixer_output_norm")
_MLP_OUTPUT_NORM = NormTarget("mlp_output_norm")

_NORM_MODULES = {MIXER_NORM: "input_layernorm", MLP_NORM: "post_attention_layernorm"}
_NORM_MODULES_WITH_OUTPUT_NORMS = {
    MIXER_NORM: "input_layernorm",
    _MIXER_OUTPUT_NORM: "post_attention_layernorm",
    MLP_NORM: "pre_feedforward_layernorm",
    _MLP_OUTPUT_NORM: "post_feedforward_layernorm",
}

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
    output_norms: bool = False  # Whether the outputs of the mixer and of the MLP are normed before they are added.

    def weights(self, shard: Shard) -> list[WeightMap]:
        norms = _NORM_MODULES_WITH_OUTPUT_NORMS if self.output_norms else _NORM_MODULES
        maps = [
            *(whole_tensor(f"{module}.weight", (self.hidden_size,), norm) for norm, module in norms.items()),
            *self.mixer.weights(shard),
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
        if self.spec.output_norms:
            ops = cast(Ops, _WithoutFusedAdds(ops))
        x, residual = self.spec.mixer.forward(ops, self, x, residual, sampled_only=sampled_only)
        x = self._norm_output(ops, x, _MIXER_OUTPUT_NORM)
        x, residual = self.spec.mlp.forward(ops, self.weights, x, residual)
        return self._norm_output(ops, x, _MLP_OUTPUT_NORM), residual

    def _norm_output(self, ops: Ops, x: Tensor, norm: NormTarget) -> Tensor:
        if self.spec.output_norms:
            x, _ = ops.add_norm(x, None, self.weights[norm.name])
        return x


class _WithoutFusedAdds:
    """A backend's operations, but no output is added to the residual before it has been normed."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear_onto(self, x: Tensor, linear: Linear, residual: Tensor) -> HiddenState:
        return self._ops.linear(x, linear), residual
