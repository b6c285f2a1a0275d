"""Moves integers between the host and the GPU without waiting for the GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pdserve.common.arithmetic import round_up
from pdserve.engine.backends.cuda.edits import upload
from pdserve.engine.layers.ops import Tensor

Integers = Sequence[int] | NDArray[np.integer[Any]]

# Every vector starts at a multiple of 16 bytes, since Triton compiles again for a pointer that is aligned otherwise.
_ALIGNMENT_WORDS = 4


class StagedVector:
    """An int32 vector in pinned memory, with a copy at a fixed address on the device, where CUDA graphs find it."""

    host: NDArray[np.int32]
    device: Tensor

    def __init__(self, size: int) -> None:
        self.size = round_up(size, _ALIGNMENT_WORDS)

    def put(self, values: Integers, *, pad_to: int = 0, padding: int = 0) -> None:
        self.host[: len(values)] = values
        if pad_to > len(values):
            self.host[len(values) : pad_to] = padding


class StagingBuffer:
    """Holds all of a step's staged vectors, so that one copy takes them to the device."""

    def __init__(self) -> None:
        self._vectors: list[StagedVector] = []

    def add(self, size: int) -> StagedVector:
        """The vector can be used once `allocate` has been called."""
        self._vectors.append(StagedVector(size))
        return self._vectors[-1]

    def allocate(self) -> None:
        sizes = [vector.size for vector in self._vectors]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=True)
        self._device = torch.zeros(sum(sizes), dtype=torch.int32, device="cuda")
        for vector, host, device in zip(self._vectors, self._host.split(sizes), self._device.split(sizes), strict=True):
            vector.host = host.numpy()
            vector.device = device

    def upload(self) -> None:
        """Queues the copy. The vectors must not be written again until the GPU has done it."""
        self._device.copy_(self._host, non_blocking=True)


def upload_arrays(*arrays: Integers, like: Tensor) -> list[Tensor]:
    """Returns new int32 tensors of the same shapes, on the device of `like`. They are sent in one copy."""
    shaped = [np.asarray(array, np.int32) for array in arrays]
    padded = [np.append(array, np.zeros(-array.size % _ALIGNMENT_WORDS, np.int32)) for array in shaped]
    tensors = upload(padded, like).split([len(array) for array in padded])
    return [tensor[: array.size].view(array.shape) for tensor, array in zip(tensors, shaped, strict=True)]


def download(tensor: Tensor) -> Tensor:
    """Returns a copy on the host, which is complete once the GPU has done all that is queued."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
