"""Captures the decoder as CUDA graphs, with gaps for the calls whose launch differs from step to step."""

from collections.abc import Callable

import torch

from pdserve.common.runtime.gc import no_collection
from pdserve.engine.models.decoder import Tensor


class PiecewiseGraph:
    """Recordings that share `memory` may be replayed in any order, and each overwrites the others' results."""

    def __init__(self, memory: tuple[int, int]) -> None:
        self._memory = memory
        self._calls: list[Callable[[], None]] = []

    def capture(self, work: Callable[[], Tensor]) -> None:
        with no_collection():  # One may free the graphs of an earlier backend, which spoils a capture.
            self._begin()
            self._result = work()
            self._end()

    def leave_out(self, call: Callable[[], None]) -> None:
        """Within `capture`: each replay makes this call here. Its tensors must not be the recording's own."""
        self._end()
        self._calls.append(call)
        self._begin()

    def replay(self) -> Tensor:
        for call in self._calls:
            call()
        return self._result

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool=self._memory, capture_error_mode="thread_local")  # NCCL has threads of its own.

    def _end(self) -> None:
        self._graph.capture_end()
        self._calls.append(self._graph.replay)
