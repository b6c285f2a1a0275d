"""The seam between mixers and backends: each backend supplies one kernel for each kind of mixer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from pdserve.common.lazy_registry import LazyRegistry
from pdserve.engine.cache.groups import BlockLayout
from pdserve.engine.layers.layer import Layer, MixerSpec
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.shard import Shard


@dataclass(frozen=True, kw_only=True)
class KernelContext:
    """What a kernel needs to know besides its mixer and its layers."""

    shard: Shard
    layout: BlockLayout
    block_size: int
    max_model_len: int
    norm_eps: float
    fp8_kv: bool


class MixerKernel(Protocol):
    """Runs all the layers that have one and the same `MixerSpec`. Layers are named by their index."""

    def use_pool(self, pool: Any) -> None:
        """Takes the backend's form of the pool. `BlockLayout` says which bytes are a layer's to lay out."""

    def plan(self, batch: Any) -> None:
        """Prepares a step on the host, once for all layers, from the backend's form of the step.

        It also wipes the unused slots of the partial blocks that are about to be lent.
        """

    def store(self, layer: int, projected: Tensor) -> Tensor:
        """Writes the step's tokens to the layer's cache, and returns what `run` takes."""

    def run(self, layer: int, queries: Tensor) -> Tensor:
        """Combines each of the step's tokens with those before it, and returns [token, width]."""


# A name is that of a backend, a dot, and a `MixerSpec.kind`. A kernel is made from a mixer, its layers and a context.
MIXER_KERNELS = LazyRegistry[Callable[[Any, list[Layer], Any], Any]](
    what="mixer kernel",
    entry_point_group="pdserve.mixer_kernels",
    built_in={
        "paddle.grouped_attention": "pdserve.engine.backends.paddle.grouped_attention:GroupedAttentionKernel",
        "cuda.grouped_attention": "pdserve.engine.backends.cuda.grouped_attention:GroupedAttentionKernel",
        "paddle.gated_delta": "pdserve.engine.backends.paddle.gated_delta:GatedDeltaKernel",
        "cuda.gated_delta": "pdserve.engine.backends.cuda.gated_delta.kernel:GatedDeltaKernel",
        "paddle.latent_attention": "pdserve.engine.backends.paddle.latent_attention:LatentAttentionKernel",
        "cuda.latent_attention": "pdserve.engine.backends.cuda.latent_attention.kernel:LatentAttentionKernel",
    },
)

Kernel = TypeVar("Kernel", bound=MixerKernel)


def kernel_name(backend: str, mixer: MixerSpec) -> str:
    return f"{backend}.{mixer.kind}"


class MixerKernels(Generic[Kernel]):
    """The kernels of one model on one backend."""

    def __init__(self, backend: str, layers: list[Layer], context: KernelContext) -> None:
        layers_by_mixer: dict[MixerSpec, list[Layer]] = {}
        for layer in layers:
            layers_by_mixer.setdefault(layer.spec.mixer, []).append(layer)
        kernels: dict[MixerSpec, Kernel] = {}
        for mixer, its_layers in layers_by_mixer.items():
            kernel_class = MIXER_KERNELS.load(kernel_name(backend, mixer))
            kernels[mixer] = kernel_class(mixer, its_layers, context)
        self.distinct = list(kernels.values())
        self.by_layer = [kernels[layer.spec.mixer] for layer in layers]

    def use_pool(self, pool: Any) -> None:
        for kernel in self.distinct:
            kernel.use_pool(pool)

    def plan(self, batch: Any) -> None:
        for kernel in self.distinct:
            kernel.plan(batch)
