"""Captures a forward pass as CUDA graphs, with gaps for the calls whose launches differ from step to step."""

from collections.abc import Callable

import torch

from pdserve.common.runtime.gc import no_collection
from pdserve.engine.layers.ops import Tensor


class PiecewiseGraph:
    """Graphs that share a memory pool may be replayed in any order, and each overwrites the others' results."""

    def __init__(self, memory_pool: tuple[int, int]) -> None:
        self._memory_pool = memory_pool
        self._calls: list[Callable[[], object]] = []

    def capture(self, forward: Callable[[], Tensor]) -> None:
        # A garbage collection may free the graphs of an earlier backend, which would spoil the capture.
        with no_collection():
            self._begin()
            self._result = forward()
            self._end()

    def leave_out(self, call: Callable[[], Tensor]) -> Tensor:
        """Makes a call outside the capture, both now and at this point of each replay.

        The tensors that the call reads and returns must stay where they are, and not be in the graphs' memory pool.
        """
        self._end()
        self._calls.append(call)
        result = call()
        self._begin()
        return result

    def replay(self) -> Tensor:
        for call in self._calls:
            call()
        return self._result

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL has threads of its own, whose calls must not count as errors of the capture.
        self._graph.capture_begin(pool=self._memory_pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._calls.append(self._graph.replay)
