"""How a checkpoint's tensors become a layer's parameters. Layers list these maps, and one loader follows them."""

from dataclasses import dataclass, replace
from typing import Any

from pdserve.engine.layers.routing import MoEConfig
from pdserve.engine.models.shard import Shard

# Loaded parameters, by the names of their targets. Each is in the form that the backend's operations take.
Weights = dict[str, Any]

WHOLE = slice(None)


@dataclass(frozen=True)
class Target:
    """A parameter of a layer. Its class says what the loader makes of the tensors that are mapped to it."""

    name: str


@dataclass(frozen=True)
class TensorTarget(Target):
    """A tensor that is used as it is stored. If several are mapped to it, they are joined along their first axis."""

    wide: bool = False  # Whether it is kept in FP32.


@dataclass(frozen=True)
class DequantizedTarget(TensorTarget):
    """An [out, in] matrix that is used as a plain tensor, however a checkpoint has quantized it."""


@dataclass(frozen=True)
class NormTarget(Target):
    """The weight of a norm. In a model with zero-centered norms, it is 1 more than what the checkpoint stores."""


@dataclass(frozen=True)
class LinearTarget(Target):
    """One linear layer, whose output is that of its [out, in] matrices side by side. Its vectors are their biases.

    Several of the matrices may be different rows of one stored matrix.
    """

    quantizable: bool = True  # Whether `--quantization` applies. A checkpoint may store it quantized in any case.
    # The name of another linear layer with the same input. If neither is quantized, they load as that one alone, with
    # this one's outputs last. If this one is `quantizable`, they do so too if both are quantized.
    joins: str | None = None


@dataclass(frozen=True)
class RouterTarget(Target):
    """The router of a mixture of experts, from its matrix and then its bias, if it has one. Both are read in FP32."""

    config: MoEConfig
    local_experts: range


@dataclass(frozen=True)
class ExpertsTarget(Target):
    """A layer's experts, from the gate, up and down matrices of one expert after another."""


@dataclass(frozen=True)
class KVScalesTarget(Target):
    """What keys and values are divided by in an FP8 cache. Its map names a module, as the scales have many names."""


@dataclass(frozen=True)
class WeightMap:
    """Says which part of one tensor of the checkpoint a rank reads, and which parameter that part goes into."""

    name: str  # As Hugging Face checkpoints have it.
    shape: tuple[int, ...]  # Of the whole tensor.
    target: Target
    rows: slice
    columns: slice
    # The new order of the rows. It applies to each run of that many rows, such as those of one head.
    permutation: tuple[int, ...] | None = None
    is_local: bool = True  # False if only other ranks read the tensor.

    def under(self, prefix: str) -> "WeightMap":
        return replace(self, name=f"{prefix}.{self.name}")


def whole_tensor(
    name: str, shape: tuple[int, ...], target: Target, *, permutation: tuple[int, ...] | None = None
) -> WeightMap:
    """Maps a tensor that every rank has in full."""
    return WeightMap(name, shape, target, rows=WHOLE, columns=WHOLE, permutation=permutation)


def column_parallel(
    module: str,
    target: LinearTarget,
    *,
    shape: tuple[int, int],
    rows: slice,
    has_bias: bool,
    permutation: tuple[int, ...] | None = None,
) -> list[WeightMap]:
    """Maps a linear layer of which a rank computes only the outputs `rows`."""
    matrix = WeightMap(f"{module}.weight", shape, target, rows=rows, columns=WHOLE, permutation=permutation)
    if not has_bias:
        return [matrix]
    return [matrix, replace(matrix, name=f"{module}.bias", shape=shape[:1])]


def row_parallel(
    module: str, target: LinearTarget, *, shape: tuple[int, int], shard: Shard, has_bias: bool
) -> list[WeightMap]:
    """Maps a linear layer whose inputs are divided among the ranks."""
    matrix = WeightMap(f"{module}.weight", shape, target, rows=WHOLE, columns=shard.part(shape[1]))
    if not has_bias:
        return [matrix]
    # The ranks' outputs are added up, so only one of them may have the bias.
    bias = WeightMap(f"{module}.bias", shape[:1], target, rows=WHOLE, columns=WHOLE, is_local=shard.rank == 0)
    return [matrix, bias]
