"""What the cuda backend asks of a mixer kernel, beyond what every backend does."""

from dataclasses import dataclass, field
from typing import Protocol

import torch

from pdserve.engine.backends.cuda.inputs import Batch, Inputs
from pdserve.engine.backends.mixer_kernels import KernelContext, MixerKernel
from pdserve.engine.layers.ops import Tensor


@dataclass(frozen=True, kw_only=True)
class CudaKernelContext(KernelContext):
    dtype: torch.dtype
    inputs: Inputs  # A kernel adds its own vectors to `inputs.buffer` when it is made.
    _workspaces: dict[object, Tensor] = field(default_factory=dict)

    def workspace(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a buffer that all kernels share if they ask for the same, so it keeps nothing beyond one layer."""
        key = (name, shape, dtype)
        if key not in self._workspaces:
            self._workspaces[key] = torch.zeros(shape, dtype=dtype, device="cuda")
        return self._workspaces[key]


class CudaMixerKernel(MixerKernel, Protocol):
    """Nothing in a kernel may wait for the GPU, and planning decodes must take no longer for long contexts."""

    def use_pool(self, pool: Tensor) -> None:
        """`pool` is uint8 [block, shard, layer, byte]."""

    def plan(self, batch: Batch) -> None:
        """Fills the kernel's staged vectors, which the runner then uploads."""

    def store(self, layer: int, projected: Tensor) -> Tensor:
        """This is always captured in CUDA graphs, so its launches may depend only on the number of rows.

        They may also depend on whether the batch has chunks. A piecewise graph is captured with an empty batch whose
        `max_decodes` is 0.
        """

    def run(self, layer: int, queries: Tensor) -> Tensor:
        """A batch of decodes alone is captured, so its launches may depend only on `Batch.max_decodes`.

        With chunks, this is called between two graphs. So `queries` and the result must be the kernel's own buffers,
        and the result may have spare rows.
        """

    def warm_up(self, batch: Batch) -> None:
        """Runs the planned batch's chunks in every way that it can, so that nothing compiles while a request waits."""

    def plan_drafts(self, table_offsets: list[int], min_lengths: list[int]) -> None:
        """Plans decodes whose exact lengths only the GPU knows. The staged vectors are still in use on the host."""

    def set_draft_positions(self, positions: Tensor) -> None:
        """Takes the position of each of those decodes, on the device."""
